"""LayerNormalization and RMSNormalization over the last axis."""

from typing import Any

import keras
import tensorflow as tf

from hvdtrain.kernels.library import OutputSpec, call, sizes_of


def _normalised(layer: keras.Layer, inputs: tf.Tensor, gamma: Any, beta: Any, centres: bool) -> Any:
    axes = list(layer.axis) if isinstance(layer.axis, list | tuple) else [layer.axis]
    if not (inputs.shape.rank and axes in ([-1], [inputs.shape.rank - 1]) and inputs.shape[-1]):
        return NotImplemented
    width = inputs.shape[-1]
    if any(weight is not None and tuple(weight.shape) != (width,) for weight in (gamma, beta)):
        return NotImplemented
    settings = [centres], [float(layer.epsilon)]

    @tf.custom_gradient
    def normalise(x: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor) -> Any:
        def gradients(d_y: tf.Tensor) -> list[tf.Tensor]:
            outputs = [OutputSpec(sizes_of(x), reuses=2), OutputSpec([width]), OutputSpec([width])]
            return call("layer_norm_gradient", [x, gamma, d_y], outputs, *settings)

        return call("layer_norm", [x, gamma, beta], [OutputSpec(sizes_of(x))], *settings)[0], gradients

    return normalise(
        inputs,
        tf.ones([width]) if gamma is None else tf.convert_to_tensor(gamma),
        tf.zeros([width]) if beta is None else tf.convert_to_tensor(beta),
    )


def layer_norm_call(layer: keras.layers.LayerNormalization, inputs: tf.Tensor) -> Any:
    return NotImplemented if layer.rms_scaling else _normalised(layer, inputs, layer.gamma, layer.beta, True)


def rms_norm_call(layer: keras.layers.RMSNormalization, x: tf.Tensor) -> Any:
    return NotImplemented if layer.epsilon is None else _normalised(layer, x, layer.scale, None, False)
