"""A run's history, boiled down in one pass to what a report shows."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from hvdtrain.runs.metrics import Row, is_score
from hvdtrain.runs.timing import PARTS

EXTRA_CURVES = {
    "lr": "learning rate",
    "grad_norm": "gradient norm",
    "samples_per_second": "samples per second",
}
_ROWS_AT_ONCE = 5000
_MOST_HELD_POINTS = 20_000
_MOST_SHOWN_POINTS = 600


class Points:
    """A curve. Neighbours are merged into their mean as it grows, so its size is bounded."""

    def __init__(self) -> None:
        self._sums = np.empty((0, 3))  # For each point: how many it stands for, their steps and their values.

    def add(self, steps: np.ndarray, values: np.ndarray) -> None:
        self._sums = np.vstack([self._sums, np.column_stack([np.ones(len(steps)), steps, values])])
        if len(self._sums) > _MOST_HELD_POINTS:
            self._sums = self._merged(_MOST_HELD_POINTS // 2)

    def _merged(self, groups: int) -> np.ndarray:
        """About `groups` points, which each stand for about as many rows."""
        counts = self._sums[:, 0]
        rows_before = np.cumsum(counts) - counts
        _, starts = np.unique(rows_before * groups // counts.sum(), return_index=True)
        return np.add.reduceat(self._sums, starts)

    def shown(self) -> tuple[np.ndarray, np.ndarray]:
        """Steps and values."""
        counts, steps, values = self._merged(_MOST_SHOWN_POINTS).T
        return steps / counts, values / counts


def _column(rows: list[Row], key: str) -> np.ndarray:
    """NaN where a row has no number under `key`."""
    values = [row.get(key) for row in rows]
    try:
        return np.array(values, float).reshape(len(rows))
    except (TypeError, ValueError):  # A hook may log text or lists.
        return np.array([value if isinstance(value, int | float) else math.nan for value in values], float)


@dataclass
class History:
    curves: dict[str, Points] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PARTS, 0.0))
    peak_memory: float = 0

    def add(self, rows: list[Row]) -> None:
        steps = _column(rows, "step")
        for key in dict.fromkeys(itertools.chain.from_iterable(rows)):
            if is_score(key) or key in EXTRA_CURVES:
                values = _column(rows, key)
                known = np.isfinite(values)
                if known.any():
                    self.curves.setdefault(key, Points()).add(steps[known], values[known])
        for part in PARTS:
            self.seconds[part] += float(np.nansum(_column(rows, f"{part}_seconds")))
        self.peak_memory = np.nanmax([self.peak_memory, *_column(rows, "peak_memory_bytes")])


def read_history(rows: Iterable[Row]) -> History:
    history = History()
    remaining = iter(rows)
    while batch := list(itertools.islice(remaining, _ROWS_AT_ONCE)):
        history.add(batch)
    return history
