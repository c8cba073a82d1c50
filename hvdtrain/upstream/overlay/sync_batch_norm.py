"""Provides `hvd.SyncBatchNormalization` on Keras 3."""

from collections.abc import Callable
from typing import Any

import horovod.tensorflow as hvd
import keras
import tensorflow as tf

from .collectives import next_name
from .internals import BatchNormalizationWithMoments
from .reduction import is_elastic


def _sum(tensor: tf.Tensor) -> tf.Tensor:
    name = next_name("Allreduce", hvd.global_process_set)
    return hvd.allreduce(tensor, op=hvd.Sum, name=name, ignore_name_scope=True)


@tf.custom_gradient
def _sum_over_ranks(tensor: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
    """Returns the sum over the ranks, and the function that sums its gradient.

    Horovod's own gradient is the same sum, but it is named after the layers, whose names may differ between
    ranks.
    """
    return _sum(tensor), _sum


@keras.saving.register_keras_serializable("Horovod")
class SyncBatchNormalization(BatchNormalizationWithMoments):
    """Normalizes by the statistics of all ranks' samples. The ranks' batches may differ in size."""

    def __init__(self, fused: bool | None = False, **options: Any) -> None:
        if fused in (True, None):
            raise ValueError("SyncBatchNormalization does not support fused=True.")
        super().__init__(**options)

    def moments(self, inputs: tf.Tensor, mask: tf.Tensor | None) -> tuple[tf.Tensor, tf.Tensor]:
        axes = list(range(len(inputs.shape)))
        del axes[self.axis]
        if mask is None:
            mean, variance = tf.nn.moments(inputs, axes)
            count = tf.reduce_prod(tf.gather(tf.shape(inputs, tf.int64), axes))
        else:
            weights = tf.expand_dims(tf.cast(mask, inputs.dtype), self.axis)
            mean, variance = tf.nn.weighted_moments(inputs, axes, weights)
            count = tf.math.count_nonzero(mask)
        if hvd.size() == 1 and not is_elastic():
            return mean, variance

        # The sums are in float64, since the variance is a small difference of large sums.
        mean, variance = tf.cast(mean, tf.float64), tf.cast(variance, tf.float64)
        own = tf.stack([tf.ones_like(mean), mean, variance + tf.square(mean)])
        own = tf.where(count > 0, own * tf.cast(count, tf.float64), tf.zeros_like(own))
        counts, sums, squares = tf.unstack(_sum_over_ranks(own), num=3)
        mean = tf.math.divide_no_nan(sums, counts)
        variance = tf.nn.relu(tf.math.divide_no_nan(squares, counts) - tf.square(mean))
        return tf.cast(mean, inputs.dtype), tf.cast(variance, inputs.dtype)
