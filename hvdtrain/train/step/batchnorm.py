"""Replaces BatchNorm while a step is traced: by one op where that is faster, or per piece where asked.

Keras's code needs no help to be right on any ranks, but it takes a dozen passes over the activations.
"""

import math
from contextlib import AbstractContextManager
from enum import Enum
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from hvdtrain.kernels.batch_normalization import WITHIN_PIECE
from hvdtrain.kernels.library import served_types
from hvdtrain.train.splitting.graph import GROUP_SUM
from hvdtrain.upstream.keras_internals import all_layers, calls_replaced, moments_replaced


class Statistics(Enum):
    """Which samples a BatchNorm takes its mean and variance from."""

    BATCH = "the whole batch"
    RANK = "a rank's share, unless the layer is synchronized"
    MICRO_BATCH = "a micro-batch"


def has_batchnorm(model: keras.Model) -> bool:
    """Returns whether the model has a BatchNorm layer of any kind, even a frozen one."""
    return any(isinstance(layer, keras.layers.BatchNormalization) for layer in all_layers(model))


def batchnorm_layers(model: keras.Model) -> list[keras.layers.BatchNormalization]:
    """Returns the BatchNorm layers that take statistics in training, and do so in Keras's usual way."""
    stock = keras.layers.BatchNormalization
    return [
        layer
        for layer in all_layers(model)
        if isinstance(layer, stock)
        and type(layer).call is stock.call
        and layer.trainable
        and not layer.renorm
    ]


def _move_statistics(layer: Any, mean: tf.Tensor, variance: tf.Tensor) -> None:
    for moving, found in ((layer.moving_mean, mean), (layer.moving_variance, variance)):
        moving.assign(tf.cast(moving, found.dtype) * layer.momentum + found * (1 - layer.momentum))


def _as_one_op(layer: Any, inputs: tf.Tensor, is_within_piece: bool) -> tf.Tensor:
    channels = inputs.shape[-1]
    is_image = inputs.shape.rank == 4  # Of other ranks, TensorFlow takes none or is slow.
    outputs, mean, unbiased, *_ = tf.raw_ops.FusedBatchNormV3(
        x=inputs if is_image else tf.reshape(inputs, [1, -1, 1, channels]),
        scale=tf.convert_to_tensor(layer.gamma) if layer.scale else tf.ones(channels),
        offset=tf.convert_to_tensor(layer.beta) if layer.center else tf.zeros(channels),
        mean=[],
        variance=[],
        epsilon=layer.epsilon,
        name=WITHIN_PIECE if is_within_piece else None,
    )
    # Keras's variance is biased.
    _move_statistics(layer, mean, unbiased * (1 - channels / inputs.shape.num_elements()))
    return tf.cast(outputs if is_image else tf.reshape(outputs, inputs.shape), layer.compute_dtype)


@tf.custom_gradient
def _group_sum(rows: tf.Tensor) -> Any:
    """Marks a sum over the rows of a piece, which the split step fills in. The sum is its own gradient."""
    return tf.identity(rows, GROUP_SUM), _group_sum


def _within_piece(layer: Any, inputs: tf.Tensor, mask: Any) -> tf.Tensor:
    values = tf.cast(inputs, tf.float64 if inputs.dtype == tf.float64 else tf.float32)
    axis = layer.axis % values.shape.rank
    others = [other for other in range(1, values.shape.rank) if other != axis]
    shape = [-1 if other == axis else 1 for other in range(values.shape.rank)]
    present = (
        tf.ones_like(values)
        if mask is None
        else tf.ones_like(values) * tf.cast(mask, values.dtype)[..., None]
    )
    count = _group_sum(tf.reduce_sum(present, others, keepdims=True))

    def mean_of(terms: tf.Tensor) -> tf.Tensor:
        terms = terms if mask is None else tf.where(present > 0, terms, 0)
        return tf.math.divide_no_nan(_group_sum(tf.reduce_sum(terms, others, keepdims=True)), count)

    mean = mean_of(values)
    variance = mean_of(tf.square(values - tf.stop_gradient(mean)))
    _move_statistics(layer, *(tf.reduce_mean(found, [0, *others]) for found in (mean, variance)))
    outputs = (values - mean) * tf.math.rsqrt(variance + layer.epsilon)
    if layer.scale:
        outputs *= tf.reshape(tf.cast(layer.gamma, values.dtype), shape)
    if layer.center:
        outputs += tf.reshape(tf.cast(layer.beta, values.dtype), shape)
    return tf.cast(outputs, layer.compute_dtype)


def _moments_in_one_exchange(axis: int, inputs: tf.Tensor, mask: None) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the batch's mean and variance, computed so that the ranks exchange only once each way.

    Keras needs the mean before it starts on the variance, so the ranks would meet twice each way.
    Here each sample is centred on its own mean, and the small rest is done in float64. It is the same
    function with the same derivatives, since Keras too takes no gradient through the centre.
    """
    others = [other for other in range(1, inputs.shape.rank) if other != axis]
    means = tf.reduce_mean(inputs, others, keepdims=True)
    spreads = tf.reduce_mean(tf.math.squared_difference(inputs, tf.stop_gradient(means)), others)
    means, spreads = (
        tf.cast(tf.squeeze(means, others) if others else means, tf.float64),
        tf.cast(spreads, tf.float64),
    )
    centres = tf.stop_gradient(means)
    both = tf.reduce_mean(tf.stack([means, spreads + centres * (2 * means - centres)], 1), 0)
    # The bound changes nothing. It is not linear, so both sums are exchanged here, and not one by one.
    mean, mean_square = tf.unstack(tf.maximum(both, tf.constant(-math.inf, tf.float64)))
    centre = tf.stop_gradient(mean)
    variance = mean_square - centre * (2 * mean - centre)
    variance -= tf.stop_gradient(tf.minimum(variance, 0))  # Rounding may take that of equal values below 0.
    return tf.cast(mean, inputs.dtype), tf.cast(variance, inputs.dtype)


def _call(
    layer: Any,
    is_cut: bool,
    is_within_piece: bool,
    fusing_graph: tf.Graph | None,
    inputs: tf.Tensor,
    training: bool | None = None,
    mask: Any = None,
) -> tf.Tensor:
    rank = inputs.shape.rank
    if training and rank and layer.axis % rank:
        is_served = {inputs.dtype, tf.as_dtype(layer.compute_dtype)} <= set(served_types())
        is_plain = mask is None and layer.variable_dtype == "float32" and is_served
        is_filled = (inputs.shape.num_elements() or 0) > (inputs.shape[-1] or 0)
        if is_plain and is_filled and layer.axis % rank == rank - 1 and inputs.graph is fusing_graph:
            return _as_one_op(layer, inputs, is_within_piece)
        if is_within_piece:
            return _within_piece(layer, inputs, mask)
        if is_cut and mask is None and not layer.synchronized and inputs.dtype != tf.float64:
            with moments_replaced(layer, partial(_moments_in_one_exchange, layer.axis % rank)):
                return type(layer).call(layer, inputs, training, mask)
    return type(layer).call(layer, inputs, training, mask)


def batchnorm_replaced(
    model: keras.Model, statistics: Statistics, is_cut: bool, fuses: bool
) -> AbstractContextManager[None]:
    """Returns a context that replaces the calls of the model's BatchNorm layers.

    Use it only while a step is traced, so that the model stays plain Keras.
    """
    graph = tf.compat.v1.get_default_graph() if fuses else None

    def is_within_piece(layer: Any) -> bool:
        return statistics == Statistics.MICRO_BATCH or (
            statistics == Statistics.RANK and not layer.synchronized
        )

    layers = [layer for layer in batchnorm_layers(model) if layer.built and "call" not in vars(layer)]
    return calls_replaced(
        {layer: partial(_call, layer, is_cut, is_within_piece(layer), graph) for layer in layers}
    )
