"""The files of a run. docs/run-folder.md describes the format."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from hvdtrain.config.yaml_file import read_yaml
from hvdtrain.errors import InputError
from hvdtrain.runs.result import Result
from hvdtrain.system.files import read_json, read_json_lines, to_json, write_json, write_text

FORMAT = 1


def require_known_format(found: Any, what: Path) -> None:
    if not isinstance(found, int) or found > FORMAT:
        raise InputError(
            f"{what} has format {found}, and this hvdtrain reads up to {FORMAT}. Upgrade hvdtrain."
        )


def checkpoint_steps(folder: Path) -> list[int]:
    names = [entry.name for entry in folder.iterdir()] if folder.is_dir() else []
    return sorted(int(name[5:]) for name in names if re.fullmatch(r"step-\d+", name))


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def existing(cls, path: str | Path) -> Self:
        folder = cls(Path(path).absolute())
        if not folder.is_run():
            raise InputError(f"{path} is not a run folder: it has no run.json. Give a config's run_dir.")
        return folder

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
    def stop_file(self) -> Path:
        return self.path / "STOP"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def tensorboard(self) -> Path:
        return self.path / "tensorboard"

    def _about(self) -> dict[str, Any] | None:
        about = read_json(self.path / "run.json")
        if about is not None:
            require_known_format(about.get("format"), self.path)
        return about

    def is_run(self) -> bool:
        return self._about() is not None

    def config(self) -> dict[str, Any]:
        return read_yaml(self.config_file)

    def result(self) -> dict[str, Any] | None:
        return read_json(self.result_file)

    def rows(self) -> list[dict[str, Any]]:
        return read_json_lines(self.metrics_file)

    def has_rows(self) -> bool:
        return self.metrics_file.is_file() and self.metrics_file.stat().st_size > 0

    def last_result(self) -> Result | None:
        """How the last attempt ended; None while one runs, or if it was killed."""
        values = self.result()
        if isinstance(values, dict) and "status" in values and "step" in values:
            return Result.from_json(values)
        return None

    def write_result(self, result: Result) -> None:
        write_json(self.result_file, result.to_json())

    def attempts(self) -> list[dict[str, Any]]:
        """One entry for each time that training started or resumed."""
        return (self._about() or {}).get("attempts", [])

    def add_attempt(self, attempt: dict[str, Any]) -> None:
        write_json(self.path / "run.json", {"format": FORMAT, "attempts": [*self.attempts(), attempt]})

    def checkpoint_steps(self) -> list[int]:
        return checkpoint_steps(self.checkpoints)

    def rewind_metrics(self, step: int) -> None:
        """Drop the rows of steps that will be run again, so that the history reads as one run."""
        write_text(
            self.metrics_file, "".join(to_json(row) + "\n" for row in self.rows() if row["step"] <= step)
        )
