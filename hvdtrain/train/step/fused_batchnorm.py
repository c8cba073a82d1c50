"""BatchNorm's training pass as one kernel. Keras spells it out in a dozen passes over the activations."""

from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from hvdtrain.train.step.gpu import own_gpu
from hvdtrain.upstream.keras_internals import all_layers, calls_replaced


def _call(layer: Any, inputs: tf.Tensor, training: bool | None = None, mask: Any = None) -> tf.Tensor:
    channels = inputs.shape[-1]
    values = inputs.shape.num_elements()
    is_usual = training and layer.trainable and mask is None and inputs.dtype == tf.float32
    if not (is_usual and values and values > channels and layer.axis in (-1, inputs.shape.rank - 1)):
        return type(layer).call(layer, inputs, training, mask)
    is_image = inputs.shape.rank == 4  # Of other ranks, TensorFlow takes none or is slow.
    outputs, mean, unbiased, *_ = tf.raw_ops.FusedBatchNormV3(
        x=inputs if is_image else tf.reshape(inputs, [1, -1, 1, channels]),
        scale=tf.convert_to_tensor(layer.gamma) if layer.scale else tf.ones(channels),
        offset=tf.convert_to_tensor(layer.beta) if layer.center else tf.zeros(channels),
        mean=[],
        variance=[],
        epsilon=layer.epsilon,
    )
    variance = unbiased * (1 - channels / values)  # Keras keeps the biased one.
    for moving, found in ((layer.moving_mean, mean), (layer.moving_variance, variance)):
        moving.assign(moving * layer.momentum + found * (1 - layer.momentum))
    return outputs if is_image else tf.reshape(outputs, inputs.shape)


def fused_batchnorm(model: keras.Model) -> AbstractContextManager[None]:
    """Only while a pass is traced, so that the model stays plain Keras, and only on CPUs."""
    layers = [
        layer
        for layer in all_layers(model)
        if type(layer) is keras.layers.BatchNormalization
        and layer.dtype_policy.name == "float32"
        and not (layer.renorm or own_gpu())
    ]
    return calls_replaced({layer: partial(_call, layer) for layer in layers})
