"""Scores and results in words, for the console, `status` and notifications."""

from collections.abc import Mapping
from typing import Any

from hvdtrain.runs.metrics import is_score
from hvdtrain.runs.result import Result


def _pairs(values: Mapping[str, Any]) -> str:
    return "  ".join(f"{key} {_number(value)}" for key, value in values.items())


def _number(value: Any) -> str:
    if value is None:
        return "nan"
    return f"{value:.4g}" if isinstance(value, int | float) else str(value)


def scores_text(values: Mapping[str, Any], logged_steps: range | None = None) -> str:
    """Returns the scores as one line.

    `logged_steps` are the steps that the training scores cover, where a reader might assume an epoch.
    """
    scores = {key: value for key, value in values.items() if is_score(key)}
    training = {key: value for key, value in scores.items() if key.startswith("train_")}
    if not training or not logged_steps:
        return _pairs(scores)
    first, last = logged_steps[0], logged_steps[-1]
    label = f"step {last:,} alone" if first == last else f"mean of steps {first:,} to {last:,}"
    others = {key: value for key, value in scores.items() if key not in training}
    return f"{_pairs(training)} ({label})  {_pairs(others)}".rstrip()


def best_text(best: Mapping[str, Any]) -> str:
    return f"{best['metric']} {_number(best['value'])}, at step {best['step']:,}"


def result_text(result: Result, logged_steps: range | None) -> str:
    if result.status == "interrupted":
        return f"Stopped at step {result.step:,} by {result.reason}. Run the same command to resume."
    if result.status == "failed":
        return f"Failed at step {result.step:,}: {result.error}"
    reason = f" ({result.reason})" if result.reason else ""
    best = f". Best: {best_text(result.best)}." if result.best else ""
    return f"Finished at step {result.step:,}{reason}: {scores_text(result.metrics, logged_steps)}{best}"


def aligned_lines(rows: list[list[str]]) -> list[str]:
    """Returns a table's rows as lines, in which the cells of a column start at one place."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
