"""BatchNorm statistics over all ranks in the forward pass."""

from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from hvdtrain.cluster.cluster import Cluster
from hvdtrain.upstream.keras_internals import batchnorm_axes, moments_replaced


class SyncBatchNorm:
    """Takes over the moments of the model's own layers during a pass, so that the model stays plain Keras."""

    def __init__(self, layers: list[keras.layers.BatchNormalization], cluster: Cluster) -> None:
        self.layers = layers
        self._cluster = cluster
        self._earlier: list[tf.Tensor] = []
        self._later_weight: tf.Tensor | None = None

    def during_pass(
        self, batch_counts: tf.Tensor, later_weight: tf.Tensor | None = None
    ) -> AbstractContextManager[None]:
        """`batch_counts` is 1, or 0 on a rank without samples, which only takes part in the sums.

        `later_weight` is what this rank's gradients will be multiplied by, if its loss is not weighted yet.
        """
        self._later_weight = later_weight
        self._earlier = []
        return moments_replaced(
            {layer: partial(self._moments, batchnorm_axes(layer), batch_counts) for layer in self.layers}
        )

    def _sum(self, values: tf.Tensor) -> tf.Tensor:
        # Chained, so that all ranks reduce in one order even where the model branches.
        with tf.control_dependencies(self._earlier):
            total = tf.ensure_shape(tf.numpy_function(self._cluster.sum, [values], tf.float64), values.shape)
        self._earlier = [total]
        return total

    def _sum_backward(self, upstream: tf.Tensor) -> tf.Tensor:
        """Every rank's loss depends on this rank's samples, each with the weight that it has in the batch."""
        if self._later_weight is None:
            return self._sum(upstream)
        weight = tf.cast(self._later_weight, tf.float64)
        return tf.math.divide_no_nan(self._sum(tf.math.multiply_no_nan(upstream, weight)), weight)

    def _moments(
        self, axes: tuple[int, ...], batch_counts: tf.Tensor, inputs: tf.Tensor, mask: Any
    ) -> tuple[tf.Tensor, tf.Tensor]:
        if mask is None:
            mean, variance = tf.nn.moments(inputs, axes)
            count = tf.fill(mean.shape, tf.size(inputs, tf.int64) // mean.shape[0])
        else:
            present = tf.broadcast_to(tf.cast(mask, inputs.dtype)[..., None], inputs.shape)
            mean, variance = tf.nn.weighted_moments(inputs, axes, present)
            count = tf.reduce_sum(present, axes)
        # In float64, where the mean of squares less the squared mean does not cancel.
        mean, variance, count, batch_counts = (
            tf.cast(value, tf.float64) for value in (mean, variance, count, batch_counts)
        )
        summed = tf.custom_gradient(lambda values: (self._sum(values), self._sum_backward))
        own_sums = batch_counts * count * tf.stack([tf.ones_like(mean), mean, variance + mean**2])
        count, total, squares = tf.unstack(summed(own_sums))
        mean = total / count
        return tf.cast(mean, inputs.dtype), tf.cast(tf.maximum(squares / count - mean**2, 0), inputs.dtype)
