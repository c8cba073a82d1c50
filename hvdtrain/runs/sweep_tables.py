"""A sweep's summary as a table, for the console and in `summary.csv`. The best task comes first."""

import csv
import io
from collections import Counter
from pathlib import Path

from hvdtrain.files import inert_cell
from hvdtrain.runs.metrics import is_score
from hvdtrain.runs.ownership.names import free_name
from hvdtrain.runs.ownership.written import write_listed
from hvdtrain.runs.report.wording import aligned_lines
from hvdtrain.runs.sweep_summary import TaskSummary, common_judge, ranked, winner


def summary_file(root: Path) -> Path:
    return free_name(root / "summary.csv")


def _keys(tasks: list[TaskSummary]) -> list[str]:
    scores = (key for task in tasks for trial in task.finished for key in trial.values if is_score(key))
    return [*(["best", "best_step"] if common_judge(tasks) else []), *dict.fromkeys(scores), "seconds"]


def column_name(key: str, tasks: list[TaskSummary]) -> str:
    judge = common_judge(tasks)
    return {"best": f"best {judge[0]}", "best_step": "at step"}.get(key, key) if judge else key


def progress_of(task: TaskSummary) -> str:
    return "pruned" if task.is_pruned else f"{len(task.finished)}/{len(task.trials)}"


def write_summary(tasks: list[TaskSummary], root: Path) -> None:
    keys = _keys(tasks)
    text = io.StringIO()
    writer = csv.writer(text)
    figures = (inert_cell(f"{key}_{figure}") for key in keys for figure in ("mean", "std"))
    writer.writerow(["task", "trials", "finished", "success_rate", *figures, "errors", "pruned"])
    for task in ranked(tasks):
        numbers = [figure(key) for key in keys for figure in (task.mean, task.spread)]
        errors = "; ".join(dict.fromkeys(trial.cause for trial in task.trials if trial.status == "failed"))
        counts = (len(task.trials), len(task.finished), task.success_rate)
        writer.writerow([inert_cell(task.name), *counts, *numbers, inert_cell(errors), int(task.is_pruned)])
    write_listed(summary_file(root), text.getvalue())


def search_progress(tasks: list[TaskSummary]) -> str:
    def state(task: TaskSummary) -> str:
        states = {trial.status for trial in task.trials}
        if task.is_pruned or task.is_complete:
            return "pruned" if task.is_pruned else "complete"
        return next((own for own in ("running", "failed") if own in states), "to do")

    counts = Counter(map(state, tasks))
    order = ("complete", "pruned", "failed", "running", "to do")
    return f"{len(tasks)} trials: " + ", ".join(f"{counts[own]} {own}" for own in order if counts[own])


def summary_text(tasks: list[TaskSummary], is_search: bool) -> str:
    keys = _keys(tasks)
    shown = [task for task in ranked(tasks) if task.point or not is_search]
    table = [["task", "finished", *(column_name(key, tasks) for key in keys)]]
    table += [[task.name, progress_of(task), *map(task.mean_and_spread, keys)] for task in shown]
    lines = aligned_lines(table)
    for task in tasks:
        for trial in task.trials:
            if trial.status == "failed":
                lines.append(
                    f"failed: {task.name} ({trial.label}): {trial.cause}\n  see {trial.path}/stderr.log"
                )
    if is_search:
        lines.append(search_progress(tasks))
    if (best := winner(tasks)) and best.command:
        lines.append(f"To train the best one by itself:\n  {best.command}")
    return "\n".join(lines)
