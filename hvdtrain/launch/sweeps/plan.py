"""A sweep's tasks and trials, and the folder that records them."""

import hashlib
import itertools
import json
import re
import shutil
import warnings
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hvdtrain.config.loading import apply_overrides, read_settings
from hvdtrain.config.settings import Config, plain
from hvdtrain.config.yaml_file import read_yaml, to_yaml
from hvdtrain.errors import InputError
from hvdtrain.files import replacing, write_json, write_text
from hvdtrain.launch.sweeps.sweep_settings import SweepConfig
from hvdtrain.runs.folder import is_sweep
from hvdtrain.runs.migrations.format_number import FORMAT
from hvdtrain.runs.migrations.sweep_plans import stored_task_folders
from hvdtrain.runs.ownership.folders import take_sweep_folder
from hvdtrain.runs.ownership.named_files import file_id
from hvdtrain.runs.source_copies import keep_sources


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
    """Every listed task at every point of the grid."""
    tasks = []
    for listed in config.tasks or [{}]:
        overrides = {key: value for key, value in listed.items() if key != "name"}
        words = [str(listed["name"])] if "name" in listed else _words(overrides)
        for values in itertools.product(*config.grid.values()):
            point = dict(zip(config.grid, values, strict=True))
            tasks.append(Variation(" ".join(words + _words(point)) or "base", overrides | point))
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


def _write_settings(trial: Trial) -> None:
    """Unchanged settings keep their file's date, which tells whether a result is older than they are."""
    settings = plain(trial.settings)
    text = to_yaml(trial.settings)
    with suppress(InputError):
        if plain(read_yaml(trial.config_file)) == settings:
            return
    trial.path.mkdir(parents=True, exist_ok=True)
    write_text(trial.config_file, text)


def write_plan(config: SweepConfig, trials: list[Trial]) -> None:
    root = Path(config.run_dir)
    source = take_sweep_folder(root)
    tasks: dict[str, list[str]] = {}
    for trial in trials:
        tasks.setdefault(trial.task, []).append(str(trial.path.relative_to(root)))
    write_json(root / "sweep.json", {"format": FORMAT, "tasks": tasks})  # First: it marks the rest as ours.
    for trial in trials:
        _write_settings(trial)
        if trial.repeat == 0:
            keep_sources(trial.settings, source)
    source.mkdir(exist_ok=True)
    if file_id(config.base) != file_id(source / "base.yaml"):
        with replacing(source / "base.yaml") as draft:
            shutil.copyfile(config.base, draft)
    write_text(source / "sweep.yaml", to_yaml(config.model_dump()))
