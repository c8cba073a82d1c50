"""A sweep's tasks, and the folder that records them."""

import hashlib
import itertools
import json
import re
import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hvdtrain.config.search_settings import Point, holds, outermost_points
from hvdtrain.errors import InputError
from hvdtrain.files import read_json, write_json
from hvdtrain.launch.sweeps.recipe import Recipe, Variation, trial_names
from hvdtrain.launch.sweeps.sweep_copies import keep_settings
from hvdtrain.launch.sweeps.sweep_settings import SweepConfig
from hvdtrain.launch.sweeps.trial import Trial
from hvdtrain.redaction import HIDDEN, known_secrets, redacted, without_secrets
from hvdtrain.runs.folder import RunFolder, is_sweep
from hvdtrain.runs.migrations.sweep_plans import stored_task_folders
from hvdtrain.runs.ownership.folders import take_sweep_folder
from hvdtrain.runs.source_copies import keep_sources
from hvdtrain.runs.sweep_plan import SweepPlan, task_file
from hvdtrain.runs.trial_outcome import exit_file, has_failed_for_good


def _words(overrides: dict[str, Any], secrets: list[str]) -> list[str]:
    words = []
    for key, value in redacted(overrides, secrets=secrets).items():
        text = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), default=str)
        words.append(f"{key.removesuffix('=')}={text}")
    return words


def _folder_name(task: str) -> str:
    """Returns a folder name that is safe on any file system and does not change as the sweep grows."""
    readable = re.sub(r"[^A-Za-z0-9._]+", "-", task).strip("-.")[:60]
    return f"{readable or 'task'}-{hashlib.sha256(task.encode()).hexdigest()[:6]}"


def _named_overrides(config: SweepConfig) -> dict[str, dict[str, Any]]:
    """Returns the overrides of every listed task at every point of the grid, by task name.

    Tasks that differ only in a secret are numbered.
    """
    tasks = {}
    secrets = known_secrets()
    namesakes: Counter[str] = Counter()
    for listed in config.tasks or [{}]:
        overrides = {key: value for key, value in listed.items() if key != "name"}
        words = [without_secrets(str(listed["name"]), secrets)] if "name" in listed else []
        for values in itertools.product(*config.grid.values()):
            point = dict(zip(config.grid, values, strict=True))
            shown = [point] if "name" in listed else [overrides, point]
            name = " ".join(words + [word for part in shown for word in _words(part, secrets)]) or "base"
            namesakes[name] += 1
            if HIDDEN in name and namesakes[name] > 1:
                name += f" #{namesakes[name]}"
            if name in tasks:
                raise InputError(f'Two tasks are both "{name}". Remove one, or use `repeat`.')
            tasks[name] = overrides | point
    return tasks


def _listed_tasks(config: SweepConfig) -> list[Variation]:
    root, named = Path(config.run_dir), _named_overrides(config)
    folders = {name: root / _folder_name(name) for name in named}
    stored = stored_task_folders(root, folders) if is_sweep(root) else {}
    folders |= {name: folder for name, folder in stored.items() if folder not in folders.values()}
    return [Variation(name, overrides, folders[name]) for name, overrides in named.items()]


def point_file(task: Path) -> Path:
    """Returns the file of the values that a search drew for this task. Only its owner may read it."""
    return task / "point.json"


def drawn_task(path: Path, point: Point) -> Variation:
    number = path.name.removeprefix("trial-").lstrip("0")
    return Variation(" ".join([f"#{number}", *_words(point, known_secrets())]), point, path)


def _searched_folders(config: SweepConfig) -> list[Path]:
    count = config.search.trials if config.search else 0
    return [Path(config.run_dir, f"trial-{number:03}") for number in range(1, count + 1)]


def _point_that_stays(path: Path, config: SweepConfig) -> Point | None:
    """Returns the task's stored point, or None if a point has to be drawn.

    A point that lies outside the space is drawn anew, unless some training has been saved for it.
    """
    if (point := read_json(point_file(path))) is None or holds(config.space, point):
        return point
    return point if any(RunFolder(trial).checkpoint_steps() for trial in path.glob("repeat-*")) else None


def list_tasks(config: SweepConfig) -> list[Variation]:
    """Returns the sweep's tasks. For a search, these are only the tasks that have been drawn."""
    if config.search:
        points = {path: _point_that_stays(path, config) for path in _searched_folders(config)}
        return [drawn_task(path, point) for path, point in points.items() if point]
    tasks = _listed_tasks(config)
    if any("run_dir" in task.overrides for task in tasks):
        warnings.warn("A task's run_dir has no effect: trials run in the sweep's run_dir.", stacklevel=1)
    return tasks


def outermost_trials(recipe: Recipe) -> list[Trial]:
    """Returns trials at the edges of a search's space, which never run.

    They show faults in the search's settings, and which code and data it may need.
    """
    config = recipe.config
    points = outermost_points(config.search.space) if config.search else []
    tasks = [Variation(" ".join(_words(own, known_secrets())), own, Path(config.run_dir)) for own in points]
    return [recipe.trials_of(task)[0] for task in tasks]


def write_task(recipe: Recipe, task: Variation, digest_of: Callable[[Trial], str]) -> None:
    """Writes the files of the task and of its trials.

    `digest_of` sums up a trial's code and data. A trial that has failed gets another try.
    """
    for trial in recipe.trials_of(task):
        trial.write(digest_of(trial))
        if has_failed_for_good(trial.path):
            exit_file(trial.path).unlink()
    point = {key: value for key, value in task.overrides.items() if key in recipe.config.space}
    described = {"name": task.name, "point": redacted(point), "command": recipe.command_for(task)}
    write_json(task_file(task.path), json.loads(json.dumps(described, default=str)))


def sweep_plan(config: SweepConfig, tasks: list[Variation]) -> SweepPlan:
    folders = {path.name: path for path in _searched_folders(config)} or {own.name: own.path for own in tasks}
    trials = {name: [path / trial for trial in trial_names(config)] for name, path in folders.items()}
    root, is_search = Path(config.run_dir), bool(config.search)
    return SweepPlan(root, trials, is_search, config.space, config.folds, config.devices, config.ranks)


def write_plan(recipe: Recipe, tasks: list[Variation], digest_of: Callable[[Trial], str]) -> None:
    config = recipe.config
    source = take_sweep_folder(Path(config.run_dir))
    sweep_plan(config, tasks).write()  # It comes first, since it marks the rest as ours.
    if config.search:
        recipe.write()
    for path in set(_searched_folders(config)) - {task.path for task in tasks}:
        for file in (*path.glob("*/exit.json"), task_file(path), point_file(path)):
            file.unlink(missing_ok=True)
    for task in tasks:
        write_task(recipe, task, digest_of)
    for trial in outermost_trials(recipe) or [recipe.trials_of(task)[0] for task in tasks]:
        keep_sources(trial.settings, source)
    keep_settings(config, source)
