"""Makes all ranks skip the same updates when gradients overflow under mixed precision.

`compile` puts a LossScaleOptimizer around the user's optimizer, and that skips the inner one when a gradient
overflows. Were the gradients combined inside, one rank would skip and the others would wait for it.
"""

from collections.abc import Sequence
from typing import Any

import horovod.tensorflow as hvd
import keras
import tensorflow as tf

from .collectives import next_name
from .optimizer import Distributed, build_for
from .reduction import Gradient

_keras_apply = keras.optimizers.LossScaleOptimizer.apply


def _spread_overflow(gradients: list[Gradient], is_finite: tf.Tensor, process_set: Any) -> list[Gradient]:
    """Returns the gradients, which become NaN on every rank if any rank's have overflowed.

    The gradients of local variables are not combined, so they may overflow on one rank alone.
    """
    mark = tf.where(is_finite, 0.0, float("nan"))
    name = next_name("Allreduce", process_set)
    mark = hvd.allreduce(mark, op=hvd.Sum, name=name, ignore_name_scope=True, process_set=process_set)

    def marked(gradient: Gradient) -> Gradient:
        if isinstance(gradient, tf.IndexedSlices):
            return tf.IndexedSlices(marked(gradient.values), gradient.indices, gradient.dense_shape)
        return None if gradient is None else gradient + tf.cast(mark, gradient.dtype)

    return [marked(gradient) for gradient in gradients]


@tf.autograph.experimental.do_not_convert
def _apply(
    self: keras.optimizers.LossScaleOptimizer,
    grads: Sequence[Gradient],
    trainable_variables: Sequence[Any] | None = None,
) -> None:
    inner = self.inner_optimizer
    if not isinstance(inner, Distributed):
        if any(isinstance(member, Distributed) for member in getattr(inner, "optimizers", [])):
            raise ValueError(
                "Under loss scaling, pass the MultiOptimizer to hvd.DistributedOptimizer, not its members."
            )
        _keras_apply(self, grads, trainable_variables)
        return
    update = inner.horovod_update
    reduction = update.settings.reduction

    def apply_combined(gradients: list[Gradient], variables: list[Any]) -> None:
        if len(update.local) > 0 and reduction.has_peers:
            gradients = _spread_overflow(gradients, self.check_finite(gradients), reduction.process_set)
        _keras_apply(self, gradients, variables)

    update.run(grads, build_for(self, trainable_variables), apply_combined)


def combine_before_the_overflow_check() -> None:
    keras.optimizers.LossScaleOptimizer.apply = _apply
