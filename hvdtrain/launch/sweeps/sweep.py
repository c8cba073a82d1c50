"""The public `Sweep` class."""

import copy
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

from hvdtrain.config.settings import expand_home
from hvdtrain.config.snapshot import Snapshot
from hvdtrain.config.yaml_file import read_yaml
from hvdtrain.errors import InputError, Stopped
from hvdtrain.launch.hosts import is_this_host
from hvdtrain.launch.job_files import JobFiles
from hvdtrain.launch.schedulers.queued_jobs import require_no_queued_job
from hvdtrain.launch.sweeps.plan import list_tasks, outermost_trials, write_plan
from hvdtrain.launch.sweeps.recipe import Recipe
from hvdtrain.launch.sweeps.running import run_planned
from hvdtrain.launch.sweeps.slots import slots_for
from hvdtrain.launch.sweeps.sweep_settings import SweepConfig, takes_text
from hvdtrain.launch.sweeps.trial import Trial
from hvdtrain.launch.sweeps.trial_inputs import TrialInputs
from hvdtrain.launch.sweeps.trial_process import Starting
from hvdtrain.runs.ownership.folders import locked, take_sweep_folder
from hvdtrain.runs.search.study import quiet_optuna
from hvdtrain.runs.sweep_plan import SweepPlan
from hvdtrain.runs.sweep_summary import TaskSummary, summarise
from hvdtrain.runs.sweep_tables import write_summary
from hvdtrain.runs.trial_outcome import trial_outcome


def _with_own_overrides(values: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a copy of a sweep file's values with the overrides applied.

    The keys inside `grid`, `settings` and `search.space` contain dots, so they are not split further.
    """
    values = copy.deepcopy(values)
    for key, value in overrides.items():
        *parents, last = key.split(".", 2 if key.startswith("search.") else 1)
        section = values
        for parent in parents:
            section = section.setdefault(parent, {})
            if not isinstance(section, dict):
                raise InputError(f"{key}: {parent} has no keys inside it. Give it whole: {parent}=...")
        section[last] = value
    return values


class Sweep:
    """Variations of the config or script `base`, each run `repeat` times. It takes a sweep file's keys."""

    def __init__(self, base: str | Path, run_dir: str | Path, **settings: Any) -> None:
        self.config = SweepConfig.parse({"base": base, "run_dir": run_dir, **settings})
        self._folder = Path.cwd()
        self._common: dict[str, Any] = {}

    @classmethod
    def from_file(cls, path: str | Path, overrides: Mapping[str, Any] | None = None) -> Self:
        """Reads a sweep file.

        An override that names a key of the sweep sets that key. Any other override applies to every trial.
        """
        path = Path(path)
        folder = path.absolute().parent
        values = {"run_dir": f"runs/{path.stem}"} | read_yaml(path, takes_text)
        for key in ("base", "run_dir"):
            if isinstance(values.get(key), str):
                values[key] = os.path.normpath(folder / expand_home(values[key]))
        overrides = overrides or {}
        own = {
            key: value for key, value in overrides.items() if key.split(".")[0] in SweepConfig.model_fields
        }
        sweep = cls(**dict(SweepConfig.parse(_with_own_overrides(values, own), str(path))))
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
        """Adds a variation, as dotted keys and their values."""
        self.config.tasks.append({**overrides} if name is None else {"name": name, **overrides})

    def trials(self) -> list[Trial]:
        """Returns the sweep's trials. For a search, these are only the trials that have been drawn."""
        recipe = recipe_of(self)
        trials = [trial for task in list_tasks(recipe.config) for trial in recipe.trials_of(task)]
        return sorted(trials, key=lambda trial: trial.repeat)

    def prepare(self) -> list[Trial]:
        """Writes the plan, and returns the trials that are still to do."""
        prepare_trials(self)
        return [trial for trial in self.trials() if trial_outcome(trial.path).status != "finished"]

    def run(self, say: Callable[[str], None] = print) -> list[TaskSummary]:
        """Runs or resumes the trials that are not finished, and returns the summary.

        If the sweep is stopped, its trials save and it raises `Stopped`, or KeyboardInterrupt for Ctrl-C.
        """
        stopped_by = run_sweep(self, say)
        tasks = self.summary()
        if stopped_by:
            raise KeyboardInterrupt if stopped_by == "SIGINT" else Stopped
        return tasks

    def summary(self) -> list[TaskSummary]:
        """Returns a summary of each task, and also writes them to `summary.csv`."""
        tasks = summarise(Path(self.config.run_dir))
        write_summary(tasks, Path(self.config.run_dir))
        return tasks


def recipe_of(sweep: Sweep) -> Recipe:
    config = SweepConfig.parse(dict(sweep.config))  # Tasks may have been added since it was checked.
    return Recipe.of(config, sweep._folder, sweep._common)


def checked_trials(sweep: Sweep) -> list[Trial]:
    """Returns the sweep's trials, and for a search also some that stand for those to come."""
    if sweep.config.search:
        with quiet_optuna():  # A missing Optuna is reported now, and not later in a job.
            pass
    return outermost_trials(recipe_of(sweep)) + sweep.trials()


def prepare_trials(sweep: Sweep) -> Snapshot:
    """Writes the plan, and returns the code that the trials are to run."""
    inputs, recipe = TrialInputs(checked_trials(sweep)), recipe_of(sweep)
    write_plan(recipe, list_tasks(recipe.config), inputs.digest)
    return inputs.snapshot


def run_sweep(sweep: Sweep, say: Callable[[str], None]) -> str | None:
    """Runs or resumes the trials that are not finished. Returns the reason of a stop, or None."""
    checked_trials(sweep)
    root, slots = Path(sweep.config.run_dir), slots_for(sweep.config.devices, sweep.config.ranks)
    take_sweep_folder(root)
    files = JobFiles(root)
    if files.path.exists():  # It has been submitted, and a waiting trial would get other settings.
        require_no_queued_job(root)
    is_all_here = all(is_this_host(host) for slot in slots for host in slot.hosts)
    with locked(root), files.snapshot_meanwhile(prepare_trials(sweep)) as snapshot_file:
        starting = Starting(snapshot_file, None if is_all_here else [])
        _, stopped_by = run_planned(SweepPlan.read(root), root, slots, starting, say)
    return stopped_by
