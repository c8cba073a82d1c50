"""What became of a sweep's trials, read from its folder."""

import csv
import io
import statistics
from dataclasses import dataclass
from pathlib import Path

from hvdtrain.errors import InputError
from hvdtrain.files import inert_cell, read_json
from hvdtrain.redaction import without_secrets
from hvdtrain.runs.folder import is_sweep
from hvdtrain.runs.metrics import is_score
from hvdtrain.runs.migrations.format_number import require_known_format
from hvdtrain.runs.ownership.names import free_name
from hvdtrain.runs.ownership.written import write_listed
from hvdtrain.runs.trial_outcome import TrialOutcome, trial_outcome


def summary_file(root: Path) -> Path:
    return free_name(root / "summary.csv")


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
        if mean is None:
            return "-"
        return f"{mean:.4g}" if spread is None else f"{mean:.4g} ± {spread:.2g}"


def summarise(root: Path) -> list[TaskSummary]:
    plan = read_json(root / "sweep.json")
    if plan is None or not is_sweep(root):
        raise InputError(f"{root} is not a sweep folder: it has no sweep.json. Run the sweep first.")
    require_known_format(plan.get("format"), root)
    return [
        TaskSummary(without_secrets(name), [trial_outcome(root / path) for path in paths])
        for name, paths in plan["tasks"].items()
    ]


def _keys(tasks: list[TaskSummary]) -> list[str]:
    scores = (key for task in tasks for trial in task.finished for key in trial.values if is_score(key))
    return [*dict.fromkeys(scores), "seconds"]


def write_summary(tasks: list[TaskSummary], root: Path) -> None:
    keys = _keys(tasks)
    text = io.StringIO()
    writer = csv.writer(text)
    figures = (inert_cell(f"{key}_{figure}") for key in keys for figure in ("mean", "std"))
    writer.writerow(["task", "trials", "finished", "success_rate", *figures, "errors"])
    for task in tasks:
        numbers = [figure(key) for key in keys for figure in (task.mean, task.spread)]
        errors = "; ".join(dict.fromkeys(trial.cause for trial in task.trials if trial.status == "failed"))
        counts = (len(task.trials), len(task.finished), task.success_rate)
        writer.writerow([inert_cell(task.name), *counts, *numbers, inert_cell(errors)])
    write_listed(summary_file(root), text.getvalue())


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
