"""A sweep's tasks and trials, and the folder that records them."""

import hashlib
import itertools
import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from hvdtrain.config.loading import apply_overrides, read_settings
from hvdtrain.config.section import AsList, Count, Section
from hvdtrain.config.settings import Config, Location
from hvdtrain.config.yaml_file import to_yaml
from hvdtrain.errors import InputError
from hvdtrain.runs.folder import FORMAT
from hvdtrain.runs.sources import keep_sources
from hvdtrain.system.files import write_json, write_text

Device = int | Literal["cpu"]


class SweepConfig(Section):
    base: Location
    run_dir: Location
    grid: dict[str, Annotated[list[Any], AsList, Field(min_length=1)]] = Field(default_factory=dict)
    tasks: list[dict[str, Any]] = Field(default_factory=list)
    repeat: Count = 1
    devices: Annotated[list[Device], AsList] = Field(default_factory=list)
    ranks: Count = 1

    @model_validator(mode="after")
    def _whole_slots(self) -> Self:
        if len(self.devices) % self.ranks:
            raise ValueError(f"{len(self.devices)} devices cannot be dealt out {self.ranks} to a trial")
        return self

    @property
    def slots(self) -> list[list[Any]]:
        """The devices of each trial that runs at one time. None stands for whatever the machine has."""
        devices: list[Any] = [*self.devices] or [None] * self.ranks
        return [list(devices[start : start + self.ranks]) for start in range(0, len(devices), self.ranks)]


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


def _tasks(config: SweepConfig) -> dict[str, dict[str, Any]]:
    """Each task's overrides under its name: every listed task at every point of the grid."""
    points = [
        dict(zip(config.grid, values, strict=True)) for values in itertools.product(*config.grid.values())
    ]
    tasks = {}
    for listed, point in itertools.product(config.tasks or [{}], points):
        overrides = {key: value for key, value in listed.items() if key != "name"}
        words = [str(listed["name"])] if "name" in listed else [_word(*item) for item in overrides.items()]
        name = " ".join(words + [_word(*item) for item in point.items()]) or "base"
        if name in tasks:
            raise InputError(f'Two tasks are both "{name}". Remove one, or use `repeat`.')
        tasks[name] = overrides | point
    return tasks


def _word(key: str, value: Any) -> str:
    return (
        f"{key}={value if isinstance(value, str) else json.dumps(value, separators=(',', ':'), default=str)}"
    )


def _folder_name(task: str) -> str:
    """Safe on any file system, and the same however the sweep is extended."""
    readable = re.sub(r"[^A-Za-z0-9._]+", "-", task).strip("-.")[:60]
    return f"{readable or 'task'}-{hashlib.sha256(task.encode()).hexdigest()[:6]}"


def plan_trials(config: SweepConfig, folder: Path, common: dict[str, Any]) -> list[Trial]:
    """Every trial, with its config checked. Paths in tasks are relative to `folder`."""
    base, trials = apply_overrides(read_settings(Path(config.base)), common, Path.cwd()), []
    for repeat, (name, overrides) in itertools.product(range(config.repeat), _tasks(config).items()):
        path = Path(config.run_dir, _folder_name(name), f"repeat-{repeat}")
        settings = apply_overrides(base, overrides, folder) | {"run_dir": str(path)}
        seed = Config.parse(settings, f'Task "{name}"').seed + repeat
        trials.append(Trial(name, repeat, path, settings | {"seed": seed}))
    return trials


def write_plan(config: SweepConfig, trials: list[Trial]) -> None:
    root = Path(config.run_dir)
    tasks: dict[str, list[str]] = {}
    for trial in trials:
        trial.path.mkdir(parents=True, exist_ok=True)
        text = to_yaml(trial.settings)
        # An unchanged file keeps its date, which tells whether a result is older than its settings.
        if not trial.config_file.exists() or trial.config_file.read_text(encoding="utf-8") != text:
            write_text(trial.config_file, text)
        tasks.setdefault(trial.task, []).append(str(trial.path.relative_to(root)))
        if trial.repeat == 0:
            keep_sources(trial.settings, root / "source")
    if Path(config.base) != root / "source" / "base.yaml":
        (root / "source").mkdir(exist_ok=True)
        shutil.copyfile(config.base, root / "source" / "base.yaml")
    write_text(root / "source" / "sweep.yaml", to_yaml(config.model_dump()))
    write_json(root / "sweep.json", {"format": FORMAT, "tasks": tasks})
