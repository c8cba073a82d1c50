"""Between a normalised target and its own units."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from hvdtrain.data.preparing.preparation import Preparation, Scale
from hvdtrain.data.selection import nest, role_of
from hvdtrain.engine.task import Task
from hvdtrain.errors import InputError
from hvdtrain.tasks.heads import LONE, by_name, loss_for, outputs_named_in, targets_by_name
from hvdtrain.tasks.stock import look_up, stock_name
from hvdtrain.tasks.supervised import Supervised

_REGRESSION_LOSSES = ("meansquarederror", "meanabsoluteerror", "huber", "logcosh")


def predicts_plain_numbers(task: Task) -> bool:
    """Its targets can then be normalised: the loss compares values, and nothing bounds the outputs."""
    if not isinstance(task, Supervised) or task.loss_setting is None:
        return False
    layers = task.model.layers if hasattr(task, "model") else []
    last = [layer for layer in layers if layer.name in getattr(task.model, "output_names", ())] or layers[-1:]
    for layer in last:
        is_bounded = isinstance(layer, keras.layers.ReLU | keras.layers.Softmax)
        if is_bounded or getattr(layer, "activation", None) not in (None, keras.activations.linear):
            return False
    losses = [loss_for(task.loss_setting, [name]) for name in outputs_named_in(task.loss_setting) or [LONE]]
    return all(stock_name(look_up(keras.losses, loss, "loss")) in _REGRESSION_LOSSES for loss in losses)


def target_scales(preparation: Preparation | None) -> dict[str, Scale | None]:
    """For every target, or for none if none is normalised."""
    if preparation is None:
        return {}
    scales = {key: preparation.scales.get(key) for key in preparation.raw if role_of(key) == "y"}
    return scales if any(scales.values()) else {}


def _restored(output: Any, scale: Scale | None) -> Any:
    if scale is None:
        return output
    if np.size(scale.mean) not in (1, output.shape[-1]):
        raise InputError(
            f"data.normalize: a target has {np.size(scale.mean)} channels, but the model gives "
            f"{tuple(output.shape[1:])}. Make them agree, or set normalize: [x]."
        )
    return scale.restored(output)


def in_own_units(outputs: Any, model: keras.Model, preparation: Preparation | None) -> Any:
    """For TensorFlow's tensors and Keras's symbolic ones."""
    if not (by_key := target_scales(preparation)):
        return outputs
    named = by_name(outputs, getattr(model, "output_names", ()))
    scales = targets_by_name(nest(by_key)["y"], list(named))
    restored = {name: _restored(output, scales.get(name)) for name, output in named.items()}
    if isinstance(outputs, Mapping):
        return restored
    return list(restored.values()) if isinstance(outputs, list | tuple) else restored[LONE]


def score_in_own_units(task: Task, preparation: Preparation | None) -> None:
    if isinstance(task, Supervised) and (scales := target_scales(preparation)):
        task.target_scales = scales
