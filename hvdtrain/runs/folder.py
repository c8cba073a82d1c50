"""The files of a run. docs/run-folder.md describes the format."""

import functools
import itertools
import operator
import os
import re
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from hvdtrain.errors import InputError
from hvdtrain.files import read_json, write_json
from hvdtrain.redaction import redacted
from hvdtrain.retries import retrying
from hvdtrain.runs.metrics import Metrics
from hvdtrain.runs.migrations.format_number import FORMAT, require_known_format
from hvdtrain.runs.migrations.manifests import migrated
from hvdtrain.runs.ownership.written import LIST, is_ours, write_listed_json
from hvdtrain.runs.result import Result
from hvdtrain.runs.starts import Start, read_entry


def _has_format(record_file: Path, key: str) -> bool:
    record = read_json(record_file)
    return isinstance(record, dict) and isinstance(record.get("format"), int) and key in record


def is_sweep(folder: Path) -> bool:
    return _has_format(folder / "sweep.json", "tasks")


def checkpoint_steps(folder: Path) -> list[int]:
    names = retrying(
        lambda: [entry.name for entry in folder.iterdir()] if folder.is_dir() else [], f"listing {folder}"
    )
    return sorted(int(name.removeprefix("step-")) for name in names if re.fullmatch(r"step-\d{8,}", name))


def second_name(path: Path) -> Path:
    """Returns the name that we use if the user has the first: `train.log` becomes `train.hvdtrain.log`."""
    return path.with_name(f"{path.stem}.hvdtrain{path.suffix}")


def name_in_use(path: Path) -> Path:
    return second_name(path) if os.path.lexists(second_name(path)) else path


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def existing(cls, path: str | Path) -> Self:
        """Returns the run at `path`, and refuses a folder that holds none.

        For a script with several fits it returns the latest. `fit-1` inside the folder names the first.
        """
        folder = cls(Path(path).absolute())
        if folder.path.name == "fit-1" and not folder.path.exists():
            folder = cls(folder.path.parent)
        else:
            folder = folder.fits()[-1]
        if not folder.is_run():
            raise InputError(f"{path} is not a run folder: it has no run.json. Give a config's run_dir.")
        if not folder.has_record():
            warnings.warn(folder.damage_warning(), stacklevel=1)
        return folder

    def fit(self, number: int) -> Self:
        """Returns the folder of a script's fit, counted from 1."""
        return self if number == 1 else type(self)(self.path / f"fit-{number}")

    def fits(self) -> list[Self]:
        """Returns this folder, and those of the later fits that have started."""
        later = map(self.fit, itertools.count(2))
        return [self, *itertools.takewhile(lambda folder: folder.record_file.is_file(), later)]

    @property
    def record_file(self) -> Path:
        return self.path / "run.json"

    @property
    def config_file(self) -> Path:
        return self.path / "config.yaml"

    @property
    def metrics_file(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def result_file(self) -> Path:
        return self.path / "result.json"

    @property
    def first_fit(self) -> "RunFolder":
        """Returns the first fit's folder, which has the files that all fits of a script share."""
        is_later_fit = re.fullmatch(r"fit-\d+", self.path.name) and RunFolder(self.path.parent).is_run()
        return RunFolder(self.path.parent) if is_later_fit else self

    @property
    def fit_number(self) -> int:
        return 1 if self.first_fit == self else int(self.path.name.removeprefix("fit-"))

    @property
    def stop_file(self) -> Path:
        return self.first_fit.path / "STOP"

    @property
    def log_file(self) -> Path:
        return name_in_use(self.path / "train.log")

    @property
    def source(self) -> Path:
        return name_in_use(self.path / "source")

    @property
    def private(self) -> Path:
        """Returns the folder of the copies that a restart needs. It may hold secrets, so it is private."""
        return self.path / LIST / "private.d"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def tensorboard(self) -> Path:
        return self.path / "tensorboard"

    @property
    def metrics(self) -> Metrics:
        return Metrics(self.metrics_file)

    def attempts(self) -> list[dict[str, Any]]:
        """Returns the entries of `run.json`, one for each time that training started or resumed."""
        record = read_json(self.record_file)
        if not isinstance(record, dict) or not isinstance(record.get("format"), int):
            return []
        require_known_format(record["format"], self.path)
        entries = record.get("attempts")
        return entries if isinstance(entries, list) and all(map(read_entry, entries)) else []

    def history(self) -> list[Start]:
        return [attempt for entry in self.attempts() if (attempt := read_entry(entry))]

    def add_attempt(self, entry: dict[str, Any]) -> None:
        write_json(self.record_file, {"format": FORMAT, "attempts": [*redacted(self.attempts()), entry]})

    def has_record(self) -> bool:
        """Returns whether `run.json` is ours, and whole."""
        return bool(self.attempts())

    def is_run(self) -> bool:
        """Returns whether our run has started here. Its other files vouch for it if `run.json` cannot."""
        if self.has_record():
            return True
        if any(_has_format(file, "step") for file in self.checkpoints.glob("step-*/checkpoint.json")):
            return True
        return self.record_file.is_file() and is_ours(self.config_file)

    def damage_warning(self) -> str:
        return f"{self.record_file} is damaged or missing. Only the list of the run's earlier starts is lost."

    def config(self) -> dict[str, Any]:
        from hvdtrain.config.yaml_file import read_yaml  # `status` starts sooner without it.

        return read_yaml(self.config_file)

    def result(self) -> dict[str, Any] | None:
        """Returns the content of `result.json`, as users get it."""
        return read_json(self.result_file)

    def last_result(self) -> Result | None:
        """Returns how the last attempt ended, or None while one runs, or if it was killed."""
        values = self.result()
        if isinstance(values, dict) and "status" in values and "step" in values:
            return Result.from_json(values)
        return None

    def write_result(self, result: Result) -> None:
        write_listed_json(self.result_file, result.to_json())

    def has_rows(self) -> bool:
        return self.metrics_file.is_file() and self.metrics_file.stat().st_size > 0

    def checkpoint_steps(self) -> list[int]:
        return checkpoint_steps(self.checkpoints)

    def _in_newest_manifest(self, *keys: str) -> Any:
        """Returns a value of the newest manifest, or None. It needs no TensorFlow and verifies nothing."""
        step = max(self.checkpoint_steps(), default=0)
        content = read_json(self.checkpoints / f"step-{step:08}" / "checkpoint.json")
        try:
            return functools.reduce(operator.getitem, keys, migrated(content))
        except (KeyError, TypeError):
            return None

    def saved_metrics(self) -> dict[str, Any]:
        """Returns the last scores as of the newest checkpoint."""
        return self._in_newest_manifest("state", "metrics") or {}

    def saved_best(self) -> dict[str, Any] | None:
        """Returns the best step, its metric and its value, as of the newest checkpoint."""
        return self._in_newest_manifest("state", "best")


def shared_memory_folder(token: str) -> Path:
    """Returns the folder for files that live in memory and outlast the processes of one `launch`."""
    return Path("/dev/shm", f"hvdtrain-{token}")
