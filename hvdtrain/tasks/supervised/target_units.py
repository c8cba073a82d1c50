"""Between a normalised target and its own units."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from hvdtrain.data.preparing.preparation import Preparation, Scale
from hvdtrain.errors import InputError
from hvdtrain.formats.selection import nest, role_of
from hvdtrain.formats.source import Rows
from hvdtrain.tasks.supervised.heads import LONE, by_name, loss_for, outputs_named_in, targets_by_name
from hvdtrain.tasks.supervised.model_inputs import ID_DTYPES, has_embedding
from hvdtrain.tasks.supervised.stock import look_up, stock_name
from hvdtrain.tasks.supervised.supervised import Supervised
from hvdtrain.train.task import Task

_REGRESSION_LOSSES = ("meansquarederror", "meanabsoluteerror", "huber", "logcosh")
_RANDOM_TRIALS = 12
_BEYOND_BOUNDS = 2.0  # SELU goes down to -1.76.


def has_regression_loss(task: Task) -> bool:
    if not isinstance(task, Supervised) or task.loss_setting is None:
        return False
    losses = [loss_for(task.loss_setting, [name]) for name in outputs_named_in(task.loss_setting) or [LONE]]
    return all(stock_name(look_up(keras.losses, loss, "loss")) in _REGRESSION_LOSSES for loss in losses)


def can_give_any_number(task: Task, rows: Rows) -> bool:
    """Returns whether nothing bounds the model's outputs.

    It tries the model with extreme weights, which finds a bounding activation wherever it is.
    """
    weights = task.model.trainable_weights
    batch = nest({key: tf.constant(values) for key, values in rows.items()})
    rng = np.random.default_rng(0)
    trials = [
        [(last, tf.cast(tf.fill(last.shape, size), last.dtype))]
        for last in weights[-1:]
        for size in (-1e3, 1e3)
    ]
    small = [weight for weight in weights if len(weight.shape) == 1] or weights[-1:]
    trials += (
        [(own, rng.normal(0, 30, own.shape).astype(own.dtype)) for own in small]
        for _ in range(_RANDOM_TRIALS)
    )
    reached: Any = False
    for changes in trials:
        with keras.StatelessScope(changes):
            outputs = [tf.cast(output, tf.float64).numpy() for output in tf.nest.flatten(task.predict(batch))]
        reached |= np.array(
            [[(output < -_BEYOND_BOUNDS).any(), (output > _BEYOND_BOUNDS).any()] for output in outputs]
        )
        if reached.all():
            return True
    return False


def require_no_scaled_ids(task: Task, preparation: Preparation) -> None:
    if not isinstance(task, Supervised):
        return
    keys = tf.nest.flatten(nest({key: key for key in preparation.inputs})["x"])
    takes_ids = has_embedding(task.model)
    for key, are_ids in zip(keys, task.model_inputs.ids_by_input(), strict=False):
        has_id_dtype = key in preparation.raw and preparation.raw[key].dtype in ID_DTYPES
        may_be_ids = are_ids is None and takes_ids and has_id_dtype
        if key in preparation.scales and (are_ids or may_be_ids):
            raise InputError(
                f'data.normalize: true would scale "{key}", which holds ids for an Embedding. List what it '
                "should apply to instead, such as normalize: [x.numbers, y]."
            )


def target_scales(preparation: Preparation | None) -> dict[str, Scale | None]:
    """Returns the scale of every target, or an empty dict if no target is normalised."""
    if preparation is None:
        return {}
    scales = {key: preparation.scales.get(key) for key in preparation.raw if role_of(key) == "y"}
    return scales if any(scales.values()) else {}


def _restored(output: Any, scale: Scale | None) -> Any:
    if scale is None:
        return output
    if not scale.fits(output.shape):
        raise InputError(
            f"data.normalize: a target has {np.size(scale.mean)} channels, but the model gives "
            f"{tuple(output.shape[1:])}. Make them agree, or set normalize: [x]."
        )
    return scale.restored(output)


def in_own_units(outputs: Any, model: keras.Model, preparation: Preparation | None) -> Any:
    """Undoes the targets' normalisation in the outputs, which may be TensorFlow's or Keras's tensors."""
    if not (by_key := target_scales(preparation)):
        return outputs
    named = by_name(outputs, getattr(model, "output_names", ()))
    scales = targets_by_name(nest(by_key)["y"], list(named))
    restored = {name: _restored(output, scales.get(name)) for name, output in named.items()}
    if isinstance(outputs, Mapping):
        return restored
    return list(restored.values()) if isinstance(outputs, list | tuple) else restored[LONE]
