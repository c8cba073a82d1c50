"""Finds out what a transform changes outside training, where one that only augments changes nothing."""

from contextlib import suppress
from copy import deepcopy
from typing import Any

import numpy as np

from hvdtrain.data.feeding.loader import Loader
from hvdtrain.data.feeding.roll_outs import RollOutLoader
from hvdtrain.data.feeding.transforming import Transform
from hvdtrain.formats.selection import role_of
from hvdtrain.formats.source import Rows
from hvdtrain.runs.checkpoints.manifest import Definition

TARGET_FACTS = "targets"  # A checkpoint's record of the data holds `target_facts` under this key.
_MOST_SAMPLES, _MOST_BYTES = 8, 64 << 20
_FACTORS = (1, 1000, -1000)  # The last two show a transform that only clips.


def _inputs_of(rows: Rows) -> Rows:
    return {key: values for key, values in rows.items() if role_of(key) not in ("y", "weight")}


def _scaled(values: np.ndarray, factor: int) -> np.ndarray:
    return values * np.array(factor).astype(values.dtype) if values.dtype.kind in "iuf" else values


def changes_inputs(transform: Any, rows: Rows) -> bool:
    """Returns whether the transform changes the inputs of these rows. Failing on them counts as a change."""
    count = len(next(iter(rows.values())))
    with suppress(Exception), np.errstate(all="ignore"):
        for factor in _FACTORS:
            inputs = {key: _scaled(values, factor) for key, values in _inputs_of(rows).items()}
            copies = {key: values.copy() for key, values in (rows | inputs).items()}
            for place, result in enumerate(Transform(transform, 0, False).here(copies, range(count))):
                np.testing.assert_equal(_inputs_of(result), {key: own[place] for key, own in inputs.items()})
        return False
    return True


def _some_samples(loader: Loader) -> np.ndarray:
    count = min(max(1, _MOST_BYTES // max(loader.dataset.gathered_bytes, 1)), _MOST_SAMPLES)
    return np.linspace(0, len(loader.dataset) - 1, count).astype(np.int64)


def _for_one_window(loader: Loader) -> Loader:
    return loader.single if isinstance(loader, RollOutLoader) else loader


def transform_changes_inputs(loader: Loader) -> bool:
    if loader.config.transform is None:
        return False
    loader = _for_one_window(loader)
    return changes_inputs(loader.config.transform, loader.read_stored(_some_samples(loader)))


def _largest_label(samples: list[np.ndarray]) -> int | None:
    values = np.concatenate([np.ravel(sample) for sample in samples])
    if values.dtype.kind not in "biuf":
        return None
    values = values[np.isfinite(values)].astype(np.float64)
    return int(values.max()) if values.size and not (values % 1).any() else None


def _is_one_hot(sample: np.ndarray) -> bool:
    is_numeric = sample.dtype.kind in "biuf" and sample.shape[-1:] > (1,)
    return is_numeric and bool((sample.sum(axis=-1) == 1).all())


def _is_same(stored: np.ndarray, given: np.ndarray) -> bool:
    """Returns whether a target has kept its values. A transform may cast it, or add an axis of 1."""
    stored, given = np.squeeze(stored), np.squeeze(given)
    return stored.shape == given.shape and np.allclose(stored, given, rtol=1e-6, atol=0, equal_nan=True)


def target_facts(loader: Loader) -> dict[str, Any]:
    """Returns facts about each target, from a few samples.

    They say whether the transform changes it, whether it is one-hot, and its largest value if all are whole.
    """
    loader = _for_one_window(loader)
    samples = _some_samples(loader)
    stored = loader.read_stored(samples)
    given = [dict(zip(stored, values, strict=True)) for values in zip(*stored.values(), strict=True)]
    if loader.config.transform is not None:
        try:
            given = Transform(loader.config.transform, 0, False).here(deepcopy(stored), range(len(samples)))
        except Exception:  # The run reports the error, with the sample, if it comes to need that sample.
            return {}
    return {
        key: {
            "is_transformed": key not in stored
            or not all(map(_is_same, stored[key], (own[key] for own in given))),
            "is_one_hot": all(_is_one_hot(np.asarray(own[key])) for own in given),
            "largest_label": _largest_label([own[key] for own in given]),
        }
        for key in given[0]
        if role_of(key) == "y"
    }


def record_transform(definition: Definition, loader: Loader) -> None:
    """Notes in the run's definition what the transform does to the inputs and to the targets."""
    if transform_changes_inputs(loader):
        definition.beside_model.append("data.transform")
    definition.data_schema[TARGET_FACTS] = target_facts(loader)
