"""Normalisation over the last axis: Keras's two layers, and the same written out."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from hvdtrain.kernels.library import OutputSpec, call, gradient_of, like
from hvdtrain.kernels.lookback import Lookback, both_orders, is_of_weights, number_in


def _normalised(x: tf.Tensor, gamma: Any, beta: Any, centres: bool, epsilon: float) -> tf.Tensor:
    width = x.shape[-1]
    gamma = np.ones(width, np.float32) if gamma is None else tf.cast(gamma, tf.float32)
    beta = np.zeros(width, np.float32) if beta is None else tf.cast(beta, tf.float32)
    return call("layer_norm", [x, gamma, beta], [like(x)], [centres], [epsilon])[0]


@gradient_of("layer_norm")
def _gradients(op: Any, d_y: tf.Tensor) -> list[tf.Tensor]:
    x, gamma = op.inputs[:2]
    outputs = [like(x, reuses=2), OutputSpec(gamma.shape), OutputSpec(gamma.shape)]
    return call(
        "layer_norm_gradient", [x, gamma, d_y], outputs, op.get_attr("integers"), op.get_attr("reals")
    )


def _suits(layer: keras.Layer, inputs: tf.Tensor) -> bool:
    axes = list(layer.axis) if isinstance(layer.axis, list | tuple) else [layer.axis]
    if not (inputs.shape.rank and axes in ([-1], [inputs.shape.rank - 1]) and inputs.shape[-1]):
        return False
    return layer.epsilon is not None and all(weight.shape == (inputs.shape[-1],) for weight in layer.weights)


def layer_norm_call(layer: keras.layers.LayerNormalization, inputs: tf.Tensor) -> Any:
    if layer.rms_scaling or not _suits(layer, inputs):
        return NotImplemented
    return tf.cast(_normalised(inputs, layer.gamma, layer.beta, True, layer.epsilon), layer.compute_dtype)


def rms_norm_call(layer: keras.layers.RMSNormalization, x: tf.Tensor) -> Any:
    return _normalised(x, layer.scale, None, False, layer.epsilon) if _suits(layer, x) else NotImplemented


def _averaged(back: Lookback, mean: tf.Tensor) -> tf.Tensor | None:
    """Returns the tensor of which `mean` is the mean over the last axis, or None."""
    # Before 3.16, Keras takes the mean of bfloat16 values in float32, and casts it back.
    if (narrowing := back.through(mean, "Cast")) and narrowing.inputs[0].dtype == tf.float32:
        wide = _averaged(back, narrowing.inputs[0])
        widening = None if wide is None else back.through(wide, "Cast")
        return widening.inputs[0] if widening and widening.inputs[0].dtype == mean.dtype else None
    if (op := back.through(mean, "Mean")) and op.get_attr("keep_dims") and op.inputs[0].shape.rank:
        axes = np.ravel(tf.get_static_value(op.inputs[1])).tolist()
        if axes in ([-1], [op.inputs[0].shape.rank - 1]):
            return op.inputs[0]
    return None


def _uncentred(back: Lookback, tensor: tf.Tensor) -> tuple[tf.Tensor, bool]:
    """Returns the tensor as it was before its mean was taken off, and whether that happened."""
    op = back.through(tensor, "Sub")
    return (op.inputs[0], True) if op and _averaged(back, op.inputs[1]) is op.inputs[0] else (tensor, False)


def _is_square_of(back: Lookback, squares: tf.Tensor, x: tf.Tensor, is_centred: bool) -> bool:
    op = back.through(squares, "Square", "Pow", "Mul", "SquaredDifference")
    if op and op.type == "SquaredDifference":
        # The variance's gradient through the mean is 0, so it makes no difference if that is stopped.
        stop = back.through(op.inputs[1], "StopGradient")
        return (
            is_centred
            and op.inputs[0] is x
            and _averaged(back, (stop.inputs[0] if stop else op.inputs[1])) is x
        )
    if not op or (op.type == "Pow" and number_in(op.inputs[1]) != 2):
        return False
    if op.type == "Mul" and op.inputs[0] is not op.inputs[1]:
        return False
    base, base_is_centred = _uncentred(back, op.inputs[0])
    return base is x and base_is_centred == is_centred


def written_norm(back: Lookback, op: tf.Operation) -> tf.Tensor | None:
    """Matches `x * rsqrt(mean(x ** 2) + epsilon)` or `x / sqrt(...)`, where x may have lost its mean."""
    for values, spread in both_orders(op):
        if op.type == "Mul" and (inverse := back.through(spread, "Reciprocal")):
            root = back.through(inverse.inputs[0], "Sqrt")
        else:
            root = back.through(spread, "Rsqrt" if op.type == "Mul" else "Sqrt")
        adding = root and back.through(root.inputs[0], "AddV2")
        for variance, term in both_orders(adding) if adding else ():
            if (epsilon := number_in(term)) is None or (squares := _averaged(back, variance)) is None:
                continue
            x, is_centred = _uncentred(back, values)
            if _is_square_of(back, squares, x, is_centred) and x.shape[-1]:
                return _normalised(x, None, None, is_centred, epsilon)
    return None


def norm_with_weights(back: Lookback, op: tf.Operation) -> tf.Tensor | None:
    """Matches a scale or an offset after a normalisation that has none, and moves it into the kernel."""
    if op.type == "BiasAdd" and op.get_attr("data_format") != b"NHWC":
        return None
    for values, weights in both_orders(op):
        norm = back.through_kernel(values, "layer_norm")
        if not (norm and weights.shape == values.shape[-1:] and is_of_weights(weights)):
            continue
        x, gamma, beta, _ = norm.inputs
        settings = norm.get_attr("integers")[0], norm.get_attr("reals")[0]
        has_no_offset = beta.op.type == "Const" and not tf.get_static_value(beta).any()
        if has_no_offset and op.type != "Mul":
            return _normalised(x, gamma, back.as_float32(weights), *settings)
        if has_no_offset and gamma.op.type == "Const" and (tf.get_static_value(gamma) == 1).all():
            return _normalised(x, back.as_float32(weights), None, *settings)
    return None
