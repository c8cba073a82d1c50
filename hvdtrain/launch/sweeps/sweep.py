"""The sweep as users hold it."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

from hvdtrain.config.settings import expand_home
from hvdtrain.config.snapshot import Snapshot
from hvdtrain.config.yaml_file import read_yaml
from hvdtrain.launch.job_files import JobFiles
from hvdtrain.launch.schedulers.queued_jobs import require_no_queued_job
from hvdtrain.launch.sweeps.plan import Trial, plan_trials, write_plan
from hvdtrain.launch.sweeps.pool import run_pool
from hvdtrain.launch.sweeps.sweep_settings import SweepConfig, takes_text
from hvdtrain.launch.sweeps.trial_inputs import TrialInputs
from hvdtrain.runs.lock import FolderLock
from hvdtrain.runs.ownership.folders import take_sweep_folder, writing_in
from hvdtrain.runs.sweep_summary import TaskSummary, summarise, write_summary
from hvdtrain.runs.trial_outcome import trial_outcome


class Sweep:
    """Variations of the config file `base`, each run `repeat` times. It takes a sweep file's keys."""

    def __init__(self, base: str | Path, run_dir: str | Path, **settings: Any) -> None:
        self.config = SweepConfig.parse({"base": base, "run_dir": run_dir, **settings})
        self._folder = Path.cwd()
        self._common: dict[str, Any] = {}

    @classmethod
    def from_file(cls, path: str | Path, overrides: Mapping[str, Any] | None = None) -> Self:
        """An override sets a key of the sweep if it is one, and otherwise a key of every trial."""
        path = Path(path)
        folder = path.absolute().parent
        values = {"run_dir": f"runs/{path.stem}"} | read_yaml(path, takes_text)
        for key in ("base", "run_dir"):
            if isinstance(values.get(key), str):
                values[key] = os.path.normpath(folder / expand_home(values[key]))
        overrides = overrides or {}
        own = {key: value for key, value in overrides.items() if key in SweepConfig.model_fields}
        sweep = cls(**dict(SweepConfig.parse(values | own, str(path))))
        sweep._folder = folder
        sweep._common = {key: value for key, value in overrides.items() if key not in own}
        return sweep

    @property
    def repeat(self) -> int:
        return self.config.repeat

    @repeat.setter
    def repeat(self, count: int) -> None:
        self.config = SweepConfig.parse(dict(self.config) | {"repeat": count})

    def add_task(self, overrides: Mapping[str, Any], name: str | None = None) -> None:
        """Add a variation, as dotted keys and their values."""
        self.config.tasks.append({**overrides} if name is None else {"name": name, **overrides})

    def trials(self) -> list[Trial]:
        config = SweepConfig.parse(dict(self.config))  # Tasks may have been added since it was checked.
        return plan_trials(config, self._folder, self._common)

    def prepare(self) -> list[Trial]:
        """Write the plan, and return the trials that are still to do."""
        return prepare_trials(self)[0]

    def run(self, say: Callable[[str], None] = print) -> list[TaskSummary]:
        """Run or resume the trials that are not finished, and return the summary."""
        total = len(self.trials())
        root = Path(self.config.run_dir)
        take_sweep_folder(root)
        files = JobFiles(root)
        if files.path.exists():  # It has been submitted, and a waiting trial would get other settings.
            require_no_queued_job(root)
        lock = FolderLock(root)
        with writing_in(root):
            lock.acquire()
        try:
            to_do, snapshot = prepare_trials(self)
            say(f"{len(to_do)} of {total} trials to run, {len(self.config.slots)} at a time, in {root}")
            with files.snapshot_meanwhile(snapshot) as snapshot_file:
                run_pool(to_do, self.config.slots, snapshot_file, say)
        finally:
            lock.release()
        return self.summary()

    def summary(self) -> list[TaskSummary]:
        """A row per task, also written to `summary.csv`."""
        tasks = summarise(Path(self.config.run_dir))
        write_summary(tasks, Path(self.config.run_dir))
        return tasks


def prepare_trials(sweep: Sweep) -> tuple[list[Trial], Snapshot]:
    """Writes the plan. Returns the trials that are still to do, and the code that they are to run."""
    trials = sweep.trials()
    inputs = TrialInputs(trials)
    write_plan(sweep.config, trials, inputs.digest)
    return [trial for trial in trials if trial_outcome(trial.path).status != "finished"], inputs.snapshot
