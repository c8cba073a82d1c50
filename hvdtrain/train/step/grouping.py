"""Noticing values that depend on which samples share a pass, and so on the number of ranks."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from hvdtrain.data.feeding.feed import Feed
from hvdtrain.data.feeding.loader import Loader
from hvdtrain.formats.selection import nest
from hvdtrain.train.step.forward import forward
from hvdtrain.train.step.step import Step
from hvdtrain.train.task import Task
from hvdtrain.upstream.keras_internals import all_layers

TRIAL_SAMPLES = 7
WHOLE = [slice(0, TRIAL_SAMPLES)]
PIECES = [slice(0, 3), slice(3, TRIAL_SAMPLES)]  # Uneven, so that a mean of means shows.
Grouping = Sequence[slice]


def differ(one: Any, other: Any, tolerance: float = 1e-3) -> bool:
    """Beyond rounding. Values that are not finite prove nothing."""
    one, other = (np.concatenate([np.ravel(leaf) for leaf in tf.nest.flatten(side)]) for side in (one, other))
    with np.errstate(all="ignore"):
        return bool((np.abs(one - other) > tolerance * np.abs(one) + 1e-7).any())


def warn_if_grouping_matters(
    subject: str, value_of: Callable[[Grouping], Any], tolerance: float = 1e-3
) -> None:
    """`value_of` computes as a run would, on trial samples in the given groups."""
    try:
        depends = differ(value_of(WHOLE), value_of(PIECES), tolerance)
    except Exception:  # Users' code need not run eagerly, or on these samples. The real step will tell.
        return
    if depends:
        warnings.warn(
            f"{subject} does not add up over samples, so its value depends on which of them share a pass: "
            "on the number of ranks and on micro_batch_size. It is taken for each micro-batch and then "
            "averaged. `exact: true` with a micro_batch_size keeps the groups the same on any ranks.",
            stacklevel=2,
        )


def may_depend_on_grouping(task: Task, step: Step) -> bool:
    """And can be tried: code that calls back into Python may be recording what it sees."""
    if any("PyFunc" in op for op in step.op_types):
        return False
    has_own_loss = not type(task).loss.__module__.startswith("hvdtrain.")
    has_own_layers = any(
        isinstance(layer, keras.layers.Lambda) or not type(layer).__module__.startswith("keras")
        for layer in all_layers(task.model)
    )
    return has_own_loss or has_own_layers or step.gradients.has_added_losses


def try_task_in_groups(task: Task, feed: Feed) -> None:
    """For what only the whole model can show: a task's own loss, and what the user's layers do."""
    rows = feed.example(TRIAL_SAMPLES)

    def loss_of(groups: Grouping, seed: int = 0) -> float:
        pieces = []
        for group in groups:
            batch = nest({key: tf.constant(values[group]) for key, values in rows.items()})
            result = forward(task, batch, tf.constant([seed, 0], tf.int64), False, TRIAL_SAMPLES)
            pieces.append(np.array(result.parts, np.float64))
        return sum(total / weight for total, weight in np.sum(pieces, axis=0) if weight)

    def repeatable_loss_of(groups: Grouping) -> float:
        loss = loss_of(groups)
        return np.nan if groups == WHOLE and loss != loss_of(groups, seed=1) else loss

    is_narrow = task.model.compute_dtype in ("float16", "bfloat16")
    subject = "The loss, as this model gives it,"
    warn_if_grouping_matters(subject, repeatable_loss_of, 5e-2 if is_narrow else 1e-3)


def try_more_padding(task: Task, loader: Loader) -> None:
    """How far a sample is padded depends on which others share its pass."""
    samples = np.arange(min(2, len(loader.dataset)))

    def loss_with(extra: int) -> list[float]:
        batch = nest({key: tf.constant(values) for key, values in loader.read(samples, extra).items()})
        result = forward(task, batch, tf.constant([0, 0], tf.int64), False, len(samples))
        return [float(total / weight) for total, weight in result.parts]

    is_narrow = task.model.compute_dtype in ("float16", "bfloat16")
    try:
        depends = differ(
            loss_with(0), loss_with(math.ceil(8 / loader.config.pad_multiple)), 5e-2 if is_narrow else 1e-5
        )
    except Exception:  # Users' code need not run eagerly, or on longer samples.
        return
    if depends:
        warnings.warn(
            "The loss changes with the amount of padding, so it depends on which samples share a pass: on "
            "the number of ranks and on micro_batch_size. Mask the padding, with Embedding(mask_zero=True) "
            "or a Masking layer. `exact: true` with a micro_batch_size keeps the passes the same on any "
            "ranks.",
            stacklevel=2,
        )
