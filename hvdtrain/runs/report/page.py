"""`report.html`: one self-contained page for a run, several runs or a sweep."""

import os
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import jinja2

from hvdtrain.config.units import format_duration, format_size
from hvdtrain.config.yaml_file import to_yaml
from hvdtrain.errors import InputError
from hvdtrain.redaction import redacted, without_secrets
from hvdtrain.runs.folder import RunFolder, is_sweep
from hvdtrain.runs.metrics import is_score
from hvdtrain.runs.report.charts import (
    MOST_COMPARED,
    MUTED,
    PART_COLOURS,
    Curve,
    colour,
    colour_of_place,
    curves_chart,
    spread_chart,
)
from hvdtrain.runs.report.curves import EXTRA_CURVES, History, read_history
from hvdtrain.runs.report.recorded_secrets import secrets_of
from hvdtrain.runs.report.status import Status, run_status
from hvdtrain.runs.report.sweep_charts import progress_chart, setting_charts
from hvdtrain.runs.report.wording import best_text
from hvdtrain.runs.sweep_plan import SweepPlan
from hvdtrain.runs.sweep_summary import TaskSummary, common_judge, ranked, summarise, winner
from hvdtrain.runs.sweep_tables import column_name, progress_of, search_progress

_MOST_RUNS_IN_PAIRS = 3
_NEVER_LOGARITHMIC = ("lr", "samples_per_second")


def _title_of(path: Path) -> str:
    """Returns the folder's name, with its parent's if it has the name that `init` gives to every run."""
    return f"{path.absolute().parent.name}/run" if path.name == "run" else path.name


def _without_unset(values: dict[str, Any]) -> dict[str, Any]:
    nested = {key: _without_unset(item) if isinstance(item, dict) else item for key, item in values.items()}
    return {key: item for key, item in nested.items() if item not in (None, {}, [])}


def _config_text(folder: RunFolder) -> str:
    try:
        return to_yaml(_without_unset(redacted(folder.config(), secrets=secrets_of(folder))))
    except InputError as error:
        return without_secrets(str(error))


@dataclass(frozen=True)
class _ShownRun:
    name: str
    colour: str
    status: Status
    history: History
    restarts: list[int]
    advice: str | None
    config: str

    @classmethod
    def read(cls, name: str, folder: RunFolder, colour: str) -> Self:
        result = folder.last_result()
        status = run_status(folder)
        if folder.fit_number > 1:  # A script's incidents stand once, under its first fit.
            status = replace(status, incidents=[], kept_share=None)
        return cls(
            name,
            colour,
            status=status,
            history=read_history(folder.metrics),
            restarts=[attempt.step for attempt in folder.history()[1:]],
            advice=result.advice if result else None,
            config=_config_text(folder),
        )

    @property
    def seconds(self) -> float:
        return sum(self.history.seconds.values())

    @property
    def shares(self) -> dict[str, float]:
        if not self.seconds:
            return {}
        return {part: seconds / self.seconds for part, seconds in self.history.seconds.items()}

    def curve(self, key: str) -> Curve:
        steps, values = self.history.curves[key].shown()
        return Curve(steps, values, self.colour, self.restarts)


def _trial_runs(tasks: list[TaskSummary]) -> list[_ShownRun]:
    return [
        _ShownRun.read(f"{index + 1}. {trial.label}", trial.folder, colour_of_place(index))
        for index, task in enumerate(tasks)
        for trial in task.trials
        if trial.folder.is_run() and not trial.is_outdated
    ]


def _charts(runs: list[_ShownRun], scores: list[str]) -> dict[str, str]:
    """Draws a score's training and validation curves together, unless many runs would make that a tangle."""
    names = {key: key.removeprefix("train_") for key in scores if key.startswith("train_")}
    pairs = {key: f"valid_{name}" for key, name in names.items() if f"valid_{name}" in scores}
    pairs = pairs if len(runs) <= _MOST_RUNS_IN_PAIRS else {}
    charts = {}
    for key in [*scores, *EXTRA_CURVES]:
        curves = [run.curve(key) for run in runs if key in run.history.curves]
        title = EXTRA_CURVES.get(key, key)
        if key in pairs:
            valid = [run.curve(pairs[key]) for run in runs if pairs[key] in run.history.curves]
            curves = [*valid, *(replace(curve, is_faint=True) for curve in curves)]
            title = f"{pairs[key]} (dark) and {key} (light)"
        if curves and key not in pairs.values():
            charts[title] = curves_chart(curves, key not in _NEVER_LOGARITHMIC)
    return charts


@dataclass(frozen=True)
class _ShownSweep:
    tasks: list[TaskSummary]
    progress: str | None
    progress_charts: dict[str, str]
    setting_charts: dict[str, str]

    @classmethod
    def read(cls, root: Path) -> Self:
        plan, tasks = SweepPlan.read(root), summarise(root)
        settings = setting_charts(plan.space, tasks)
        if not plan.is_search:
            return cls(tasks, None, {}, settings)
        charts = {"progress": chart} if (chart := progress_chart(tasks)) else {}
        return cls([task for task in tasks if task.point], search_progress(tasks), charts, settings)


def runs_in(places: list[Path]) -> list[RunFolder]:
    """Returns the runs that a report on these folders covers."""
    runs = []
    for path in places:
        if is_sweep(path):
            runs += [trial.folder for task in summarise(path) for trial in task.trials]
        else:
            runs += RunFolder(path).fits()
    return runs


def _fits_in(path: Path) -> list[RunFolder]:
    latest = RunFolder.existing(path)
    return RunFolder(path).fits() if path.is_dir() else [latest]


def render_report(places: list[Path]) -> str:
    paths = [place.resolve() for place in places]
    sweeps = [_ShownSweep.read(path) for path in paths if is_sweep(path)]
    tasks = ranked([task for sweep in sweeps for task in sweep.tasks])
    runs = _trial_runs(tasks)
    parent = os.path.commonpath([path.parent for path in paths])
    singles = [folder for path in paths if not is_sweep(path) for folder in _fits_in(path)]
    for index, folder in enumerate(singles, len(tasks)):
        runs.append(_ShownRun.read(os.path.relpath(folder.path, parent), folder, colour(index)))

    scores = list(dict.fromkeys(key for run in runs for key in run.history.curves if is_score(key)))
    compared = [key for key in scores if any(task.values(key) for task in tasks)]
    compared = ["best", "best_step", *compared] if common_judge(tasks) else compared
    columns = {key: column_name(key, tasks) for key in compared}
    leading = tasks[:MOST_COMPARED]
    spreads = {
        name: spread_chart([task.values(key) for task in leading])
        for key, name in columns.items()
        if key != "best_step" and any(len(task.values(key)) > 1 for task in leading)
    }
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("hvdtrain.runs.report", "."), autoescape=True
    )
    environment.filters["without_secrets"] = lambda text, folder: without_secrets(text, secrets_of(folder))
    environment.filters |= {"duration": format_duration, "size": format_size, "colour": colour_of_place}
    environment.filters |= {"progress": progress_of, "best": best_text}
    return environment.get_template("page.html.j2").render(
        title=", ".join(map(_title_of, paths)),
        written=time.strftime("%Y-%m-%d %H:%M %Z"),
        runs=runs,
        tasks=tasks,
        scores=scores,
        charts=_charts(runs, scores),
        sweeps=sweeps,
        winner=winner(tasks),
        columns=columns,
        spreads=spreads,
        muted=MUTED,
        part_colours=PART_COLOURS,
    )
