"""Finds out whether a transform changes the inputs outside training. One that only augments does not."""

from contextlib import suppress
from typing import Any

import numpy as np

from hvdtrain.data.feeding.loader import Loader
from hvdtrain.data.feeding.transforming import Transform
from hvdtrain.formats.selection import role_of
from hvdtrain.formats.source import Rows

_MOST_SAMPLES, _MOST_BYTES = 8, 64 << 20
_FACTORS = (1, 1000, -1000)  # The last two show a transform that only clips.


def _inputs_of(rows: Rows) -> Rows:
    return {key: values for key, values in rows.items() if role_of(key) not in ("y", "weight")}


def _scaled(values: np.ndarray, factor: int) -> np.ndarray:
    return values * np.array(factor).astype(values.dtype) if values.dtype.kind in "iuf" else values


def changes_inputs(transform: Any, rows: Rows) -> bool:
    """A transform that fails on these rows counts as one that does."""
    count = len(next(iter(rows.values())))
    with suppress(Exception), np.errstate(all="ignore"):
        for factor in _FACTORS:
            inputs = {key: _scaled(values, factor) for key, values in _inputs_of(rows).items()}
            copies = {key: values.copy() for key, values in (rows | inputs).items()}
            for place, result in enumerate(Transform(transform, 0, False).here(copies, range(count))):
                np.testing.assert_equal(_inputs_of(result), {key: own[place] for key, own in inputs.items()})
        return False
    return True


def transform_changes_inputs(loader: Loader) -> bool:
    if loader.config.transform is None:
        return False
    count = min(max(1, _MOST_BYTES // max(loader.dataset.gathered_bytes, 1)), _MOST_SAMPLES)
    samples = np.linspace(0, len(loader.dataset) - 1, count).astype(np.int64)
    return changes_inputs(loader.config.transform, loader.read_stored(samples))
