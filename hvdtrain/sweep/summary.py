"""What became of a sweep's trials, read from its folder."""

import csv
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hvdtrain.errors import EXIT_FINISHED, EXIT_RESUMABLE, InputError
from hvdtrain.runs.folder import RunFolder, require_known_format
from hvdtrain.runs.lock import FolderLock
from hvdtrain.system.files import inert_cell, read_json, replacing


def is_sweep(path: Path) -> bool:
    return (path / "sweep.json").is_file()


def is_score(key: str) -> bool:
    return key.startswith(("train_", "valid_", "test_")) and not key.endswith(("_samples", "_folder"))


@dataclass
class TrialOutcome:
    folder: RunFolder
    status: str  # finished, failed, interrupted, running or pending
    cause: str
    values: dict[str, Any]


def _last_error(path: Path) -> str:
    """The message of a trial that failed before it could write a result."""
    log = path / "stderr.log"
    text = log.read_text(encoding="utf-8", errors="replace") if log.exists() else ""
    lines = (
        text.rpartition("error: ")[2].split("\n---")[0].splitlines()
        if "error: " in text
        else text.splitlines()[-1:]
    )
    return " ".join(line.strip() for line in lines)


def trial_outcome(path: Path) -> TrialOutcome:
    folder, ended = RunFolder(path), path / "exit.json"
    result = folder.result() or {}
    status, cause = result.get("status", "pending"), result.get("error", "")
    # The exit status speaks only if the trial wrote no result afterwards, as one run by hand would.
    if ended.exists() and not (result and folder.result_file.stat().st_mtime > ended.stat().st_mtime):
        code = read_json(ended)
        if code not in (EXIT_FINISHED, EXIT_RESUMABLE) and status != "failed":
            status, cause = "failed", _last_error(path) or f"exit status {code}"
    if FolderLock(path).holder() is not None:
        status = "running"
    return TrialOutcome(folder, status, cause, result.get("metrics", {}) | {"seconds": result.get("seconds")})


@dataclass
class TaskSummary:
    name: str
    trials: list[TrialOutcome]

    @property
    def finished(self) -> list[TrialOutcome]:
        return [trial for trial in self.trials if trial.status == "finished"]

    @property
    def success_rate(self) -> float:
        return len(self.finished) / len(self.trials)

    def values(self, key: str) -> list[float]:
        """A metric's last value, or "seconds", in each finished trial."""
        return [trial.values[key] for trial in self.finished if trial.values.get(key) is not None]

    def mean(self, key: str) -> float | None:
        return statistics.fmean(self.values(key)) if self.values(key) else None

    def spread(self, key: str) -> float | None:
        """The sample standard deviation."""
        return statistics.stdev(self.values(key)) if len(self.values(key)) > 1 else None

    def mean_and_spread(self, key: str) -> str:
        mean, spread = self.mean(key), self.spread(key)
        return ("-" if mean is None else f"{mean:.4g}") + ("" if spread is None else f" ± {spread:.2g}")


def summarise(root: Path) -> list[TaskSummary]:
    if (plan := read_json(root / "sweep.json")) is None:
        raise InputError(f"{root} is not a sweep folder: it has no sweep.json. Run the sweep first.")
    require_known_format(plan.get("format"), root)
    return [
        TaskSummary(name, [trial_outcome(root / path) for path in paths])
        for name, paths in plan["tasks"].items()
    ]


def _keys(tasks: list[TaskSummary]) -> list[str]:
    scores = (key for task in tasks for trial in task.finished for key in trial.values if is_score(key))
    return [*dict.fromkeys(scores), "seconds"]


def write_summary(tasks: list[TaskSummary], path: Path) -> None:
    keys = _keys(tasks)
    with replacing(path) as draft, draft.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        figures = (inert_cell(f"{key}_{figure}") for key in keys for figure in ("mean", "std"))
        writer.writerow(["task", "trials", "finished", "success_rate", *figures, "errors"])
        for task in tasks:
            numbers = [figure(key) for key in keys for figure in (task.mean, task.spread)]
            errors = "; ".join(
                dict.fromkeys(trial.cause for trial in task.trials if trial.status == "failed")
            )
            counts = (len(task.trials), len(task.finished), task.success_rate)
            writer.writerow([inert_cell(task.name), *counts, *numbers, inert_cell(errors)])


def summary_text(tasks: list[TaskSummary]) -> str:
    keys = _keys(tasks)
    table = [["task", "finished", *keys]]
    table += [
        [task.name, f"{len(task.finished)}/{len(task.trials)}", *map(task.mean_and_spread, keys)]
        for task in tasks
    ]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
    for task in tasks:
        for repeat, trial in enumerate(task.trials):
            if trial.status == "failed":
                lines.append(
                    f"failed: {task.name} (repeat {repeat}): {trial.cause}\n  see "
                    f"{trial.folder.path}/stderr.log"
                )
    return "\n".join(lines)
