"""From the summed vector to new weights: divide, let hooks edit, clip, and apply if all is finite."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from hvdtrain.engine.compiled import Compiled
from hvdtrain.engine.gradients import Layout

GradientEdit = Callable[[list[tf.Tensor], list[Any]], list[tf.Tensor]]


def _unflatten(flat: tf.Tensor, weights: list[Any]) -> list[tf.Tensor]:
    pieces, start = [], 0
    for weight in weights:
        # Slices share the vector's memory where tf.split would copy.
        pieces.append(tf.reshape(tf.slice(flat, [start], [math.prod(weight.shape)]), weight.shape))
        start += math.prod(weight.shape)
    return pieces


def _fuse_adam(optimizer: keras.Optimizer) -> bool:
    """Use TensorFlow's one-kernel Adam: Keras's formula, faster than XLA's and with nothing to compile."""
    if type(optimizer) not in (keras.optimizers.Adam, keras.optimizers.AdamW) or optimizer.amsgrad:
        return False

    def update(gradients: list[tf.Tensor], weights: list[Any], rate: Any) -> None:
        numbers = (optimizer.iterations + 1, rate, optimizer.beta_1, optimizer.beta_2, optimizer.epsilon)
        settings = {}
        for dtype in {weight.dtype for weight in weights}:
            step, lr, beta1, beta2, epsilon = (
                keras.ops.convert_to_tensor(number, dtype) for number in numbers
            )
            settings[dtype] = {"lr": lr, "beta1": beta1, "beta2": beta2, "epsilon": epsilon}
            settings[dtype] |= {"beta1_power": beta1**step, "beta2_power": beta2**step}
        for gradient, weight in zip(gradients, weights, strict=True):
            index = optimizer._get_variable_index(weight)
            slots = {"var": weight, "m": optimizer._momentums[index], "v": optimizer._velocities[index]}
            handles = {name: slot.value.handle for name, slot in slots.items()}
            tf.raw_ops.ResourceApplyAdam(grad=gradient, **handles, **settings[weight.dtype])

    vars(optimizer)["_backend_update_step"] = update
    return True


def compile_update(
    layout: Layout, optimizer: keras.Optimizer, clip_norm: float | None, edits: Sequence[GradientEdit]
) -> Compiled:
    """From (summed vector, [rate, loss scale]) to the tail, the norm and whether the update applied."""

    def apply(gradient: tf.Tensor, rate: tf.Tensor) -> None:
        optimizer.learning_rate.assign(tf.cast(rate, optimizer.learning_rate.dtype))
        pieces = zip(_unflatten(gradient, layout.trained), layout.trained, strict=True)
        optimizer.apply([tf.cast(piece, weight.dtype) for piece, weight in pieces], layout.trained)

    is_cheap = _fuse_adam(optimizer) or type(optimizer) is keras.optimizers.SGD
    apply_optimizer = apply if is_cheap else tf.function(apply, jit_compile=True, autograph=False)

    def update(flat: tf.Tensor, controls: tf.Tensor) -> tf.Tensor:
        tail = flat[-layout.tail_size :]
        total, weight, samples = tail[0], tail[1], tail[2 * len(layout.names)]
        gradient = tf.slice(flat, [0], [layout.gradient_size]) * tf.math.divide_no_nan(
            1 / controls[1], weight
        )
        changes = flat[layout.gradient_size : -layout.tail_size] / samples
        for edit in edits:
            edited = edit(_unflatten(gradient, layout.trained), layout.trained)
            gradient = tf.concat([tf.reshape(piece, [-1]) for piece in edited], axis=0)
        norm = tf.sqrt(2 * tf.nn.l2_loss(gradient))
        if clip_norm:
            gradient *= clip_norm / tf.maximum(norm, clip_norm)

        def commit() -> None:
            for variable, change in zip(layout.assigned, _unflatten(changes, layout.assigned), strict=True):
                change = change if variable.value.dtype.is_floating else tf.round(change)
                variable.value.assign_add(tf.cast(change, variable.dtype), read_value=False)
            apply_optimizer(gradient, controls[0])

        # Every rank holds the same sums, so all skip or none does.
        is_finite = tf.math.is_finite(norm + total + tf.reduce_sum(changes))
        tf.cond(is_finite, commit, lambda: None)
        return tf.concat([tail, [norm, tf.cast(is_finite, layout.dtype)]], axis=0)

    return Compiled(update, [tf.TensorSpec([layout.size], layout.dtype), tf.TensorSpec([2], layout.dtype)])
