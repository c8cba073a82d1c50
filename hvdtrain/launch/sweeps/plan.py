"""A sweep's tasks and trials, and the folder that records them."""

import hashlib
import itertools
import json
import re
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hvdtrain.config.loading import apply_overrides, read_settings
from hvdtrain.config.settings import Config
from hvdtrain.config.yaml_file import to_yaml
from hvdtrain.errors import InputError
from hvdtrain.files import write_json, write_private
from hvdtrain.launch.sweeps.sweep_copies import keep_settings
from hvdtrain.launch.sweeps.sweep_settings import SweepConfig
from hvdtrain.redaction import HIDDEN, known_secrets, redacted, without_secrets
from hvdtrain.runs.folder import is_sweep
from hvdtrain.runs.migrations.format_number import FORMAT
from hvdtrain.runs.migrations.sweep_plans import stored_task_folders
from hvdtrain.runs.ownership.folders import take_sweep_folder
from hvdtrain.runs.source_copies import keep_sources
from hvdtrain.runs.trial_outcome import plan_new_inputs, planned_inputs


@dataclass(frozen=True)
class Variation:
    name: str
    overrides: dict[str, Any]


@dataclass(frozen=True)
class Trial:
    task: str
    repeat: int
    path: Path
    settings: dict[str, Any]

    def __str__(self) -> str:
        return f"{self.task} (repeat {self.repeat})"

    @property
    def config_file(self) -> Path:
        return self.path / "trial.yaml"


def _words(overrides: dict[str, Any]) -> list[str]:
    words = []
    for key, value in overrides.items():
        text = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), default=str)
        words.append(f"{key}={text}")
    return words


def list_tasks(config: SweepConfig) -> list[Variation]:
    """Every listed task at every point of the grid. Those that differ only in a secret are numbered."""
    tasks = []
    secrets = known_secrets()
    namesakes: Counter[str] = Counter()
    for listed in config.tasks or [{}]:
        overrides = {key: value for key, value in listed.items() if key != "name"}
        words = [without_secrets(str(listed["name"]), secrets)] if "name" in listed else []
        for values in itertools.product(*config.grid.values()):
            point = dict(zip(config.grid, values, strict=True))
            shown = [point] if "name" in listed else [overrides, point]
            told = [word for part in shown for word in _words(redacted(part, secrets=secrets))]
            name = " ".join(words + told) or "base"
            namesakes[name] += 1
            if HIDDEN in name and namesakes[name] > 1:
                name += f" #{namesakes[name]}"
            tasks.append(Variation(name, overrides | point))
    return tasks


def _folder_name(task: str) -> str:
    """Safe on any file system, and the same however the sweep is extended."""
    readable = re.sub(r"[^A-Za-z0-9._]+", "-", task).strip("-.")[:60]
    return f"{readable or 'task'}-{hashlib.sha256(task.encode()).hexdigest()[:6]}"


def _task_folders(root: Path, tasks: list[Variation]) -> dict[str, Path]:
    folders: dict[str, Path] = {}
    for task in tasks:
        if task.name in folders:
            raise InputError(f'Two tasks are both "{task.name}". Remove one, or use `repeat`.')
        folders[task.name] = root / _folder_name(task.name)
    stored = stored_task_folders(root, folders) if is_sweep(root) else {}
    return folders | {name: folder for name, folder in stored.items() if folder not in folders.values()}


def plan_trials(config: SweepConfig, folder: Path, common: dict[str, Any]) -> list[Trial]:
    """Every trial, with its config checked. Paths in tasks are relative to `folder`."""
    base = apply_overrides(read_settings(Path(config.base)), common, Path.cwd())
    tasks = list_tasks(config)
    folders = _task_folders(Path(config.run_dir), tasks)
    if any("run_dir" in task.overrides for task in tasks):
        warnings.warn("A task's run_dir has no effect: trials run in the sweep's run_dir.", stacklevel=1)
    trials = []
    for task in tasks:
        settings = apply_overrides(base, task.overrides, folder) | {"run_dir": str(folders[task.name])}
        first_seed = Config.parse(settings, f'Task "{task.name}"').seed
        for repeat in range(config.repeat):
            path = folders[task.name] / f"repeat-{repeat}"
            own = {"run_dir": str(path), "seed": first_seed + repeat}
            trials.append(Trial(task.name, repeat, path, settings | own))
    return sorted(trials, key=lambda trial: trial.repeat)  # So that every task has a result early.


def _write_trial(trial: Trial, digest: str) -> None:
    """Only its owner may read `trial.yaml`, which the trial needs with any secrets that it has."""
    text, file = to_yaml(trial.settings).encode(), trial.config_file
    has_same_settings = file.is_file() and file.read_bytes() == text
    trial.path.mkdir(parents=True, exist_ok=True)
    if not has_same_settings or planned_inputs(trial.path) != digest:
        plan_new_inputs(trial.path, digest)  # First, or a kill would leave the old result standing.
    if not has_same_settings or file.stat().st_mode & 0o077:
        write_private(file, text)


def write_plan(config: SweepConfig, trials: list[Trial], digest_of: Callable[[Trial], str]) -> None:
    """`digest_of` sums up a trial's code and data."""
    root = Path(config.run_dir)
    source = take_sweep_folder(root)
    tasks: dict[str, list[str]] = {}
    for trial in trials:
        tasks.setdefault(trial.task, []).append(str(trial.path.relative_to(root)))
    write_json(root / "sweep.json", {"format": FORMAT, "tasks": tasks})  # First: it marks the rest as ours.
    for trial in trials:
        _write_trial(trial, digest_of(trial))
        if trial.repeat == 0:
            keep_sources(trial.settings, source)
    keep_settings(config, source)
