"""`report.html`: one self-contained page for a run, several runs or a sweep."""

import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from hvdtrain.config.units import format_duration, format_size
from hvdtrain.config.yaml_file import to_yaml
from hvdtrain.report.charts import PART_COLOURS, Curve, colour, curves_chart, spread_chart
from hvdtrain.report.status import run_status
from hvdtrain.runs.folder import RunFolder
from hvdtrain.runs.timing import PARTS
from hvdtrain.sweep.summary import TaskSummary, is_score, is_sweep, summarise

_EXTRA_CURVES = {
    "lr": "learning rate",
    "grad_norm": "gradient norm",
    "samples_per_second": "samples per second",
}


@dataclass
class _Shown:
    name: str
    folder: RunFolder
    colour: str

    def __post_init__(self) -> None:
        self.rows, self.status = self.folder.rows(), run_status(self.folder)
        self.result, self.config = self.folder.result() or {}, to_yaml(_given(self.folder.config()))
        self.restarts = [attempt["step"] for attempt in self.folder.attempts()[1:]]
        seconds = {part: sum(row.get(f"{part}_seconds", 0) for row in self.rows) for part in PARTS}
        self.seconds = sum(seconds.values())
        self.shares = {part: value / self.seconds for part, value in seconds.items()} if self.seconds else {}
        self.memory = max((row.get("peak_memory_bytes", 0) for row in self.rows), default=0)

    def curve(self, key: str) -> Curve:
        points = [(row["step"], row[key]) for row in self.rows if isinstance(row.get(key), int | float)]
        return Curve(points, self.colour, self.restarts)


def _given(values: dict[str, Any]) -> dict[str, Any]:
    """Without the keys that are not set."""
    nested = {key: _given(value) if isinstance(value, dict) else value for key, value in values.items()}
    return {key: value for key, value in nested.items() if value not in (None, {}, [])}


def _collect(paths: list[Path]) -> tuple[list[_Shown], list[TaskSummary]]:
    runs: list[_Shown] = []
    tasks: list[TaskSummary] = []
    for path in paths:
        for task in summarise(path) if is_sweep(path) else ():
            tasks.append(task)
            started = [(number, trial) for number, trial in enumerate(task.trials) if trial.folder.is_run()]
            runs += [
                _Shown(f"#{len(tasks)} repeat {number}", trial.folder, colour(len(tasks) - 1))
                for number, trial in started
            ]
    parent = os.path.commonpath([path.parent for path in paths])
    singles = [path for path in paths if not is_sweep(path)]
    runs += [
        _Shown(str(path.relative_to(parent)), RunFolder.existing(path), colour(number))
        for number, path in enumerate(singles, len(tasks))
    ]
    return runs, tasks


def render_report(places: list[Path]) -> str:
    paths = [place.resolve() for place in places]
    runs, tasks = _collect(paths)
    scores = list(dict.fromkeys(key for run in runs for row in run.rows for key in row if is_score(key)))
    charts = {}
    for key, title in ({key: key for key in scores} | _EXTRA_CURVES).items():
        if curves := [curve for run in runs if (curve := run.curve(key)).points]:
            charts[title] = curves_chart(curves, allow_log=key not in ("lr", "samples_per_second"))
    compared = [key for key in scores if any(task.values(key) for task in tasks)]
    environment = jinja2.Environment(loader=jinja2.PackageLoader("hvdtrain.report", "."), autoescape=True)
    environment.filters |= {"duration": format_duration, "size": format_size, "colour": colour}
    return environment.get_template("page.html.j2").render(
        title=", ".join(path.name for path in paths),
        written=time.strftime("%Y-%m-%d %H:%M %Z"),
        runs=runs,
        tasks=tasks,
        scores=scores,
        charts=charts,
        spreads={key: spread_chart([task.values(key) for task in tasks]) for key in compared},
        part_colours=PART_COLOURS,
    )
