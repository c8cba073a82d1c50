"""Making Keras's losses and means on a piece of a batch add up to those of the whole batch.

A step averages the pieces by their samples, which is right only for a plain mean over samples.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from hvdtrain.upstream.keras_internals import (
    added_loss_reduction,
    loss_reduction,
    masked_weights,
    output_loss_trackers,
)
from hvdtrain.upstream.patching import wrapped


@dataclass(frozen=True)
class Piece:
    samples: tf.Tensor
    whole_samples: tf.Tensor
    # For this piece's part of a divisor: the whole batch's samples over the whole divisor.
    factor_of: Callable[[tf.Tensor], tf.Tensor]
    usual_samples: int  # Of a full batch.

    def reduced_loss(
        self,
        original: Callable[..., tf.Tensor],
        values: Any,
        sample_weight: Any = None,
        mask: Any = None,
        reduction: str | None = "sum_over_batch_size",
        dtype: Any = None,
    ) -> tf.Tensor:
        loss = original(values, sample_weight=sample_weight, mask=mask, reduction=reduction, dtype=dtype)
        if reduction in (None, "none") or tf.convert_to_tensor(values).shape.rank == 0:
            return loss
        if reduction == "sum":
            return loss * tf.cast(self.whole_samples / self.samples, loss.dtype)
        weights = sample_weight if reduction == "mean_with_sample_weight" else None
        if weights is None and mask is None:
            return loss
        divisor = tf.stop_gradient(tf.reduce_sum(masked_weights(weights, mask, self.samples.dtype.name)))
        return loss * tf.cast(divisor * self.factor_of(divisor) / self.samples, loss.dtype)

    def added_loss(
        self, original: Callable[..., tf.Tensor], model: keras.Model, loss: tf.Tensor
    ) -> tf.Tensor:
        """Keras sums what `add_loss` is given, also over the samples if there is a value for each."""
        total = original(model, loss)
        if not loss.shape.rank or loss.shape[0] not in (None, tf.get_static_value(self.samples)):
            return total
        return total * tf.cast(self.whole_samples / self.samples, total.dtype)

    def weight_of_mean(self, is_output_loss: bool) -> tf.Tensor:
        """Keras counts a number that stands for a batch as one."""
        share = self.samples / self.whole_samples
        if not is_output_loss:
            return share
        # It weights an output's loss by the batch's size, but does not know that of a short batch.
        return tf.where(self.whole_samples == self.usual_samples, self.samples, share)


@contextmanager
def as_piece_of_batch(piece: Piece, model: keras.Model) -> Iterator[None]:
    def update_mean(
        original: Callable[..., None], metric: keras.Metric, values: Any, sample_weight: Any = None
    ) -> None:
        is_output_loss = any(metric is tracker for tracker in output_loss_trackers(model))
        if (sample_weight is None or is_output_loss) and tf.convert_to_tensor(values).shape.rank == 0:
            sample_weight = tf.cast(piece.weight_of_mean(is_output_loss), metric.dtype)
        original(metric, values, sample_weight)

    with (
        wrapped(*loss_reduction(), piece.reduced_loss),
        wrapped(*added_loss_reduction(), piece.added_loss),
        wrapped(keras.metrics.Mean, "update_state", update_mean),
    ):
        yield
