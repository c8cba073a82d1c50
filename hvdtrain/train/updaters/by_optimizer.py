"""From the summed vector to new weights, by any Keras optimizer. Every rank updates all of them."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from hvdtrain.train.optimizers import apply_gradients, rated_optimizers
from hvdtrain.train.step.copies import Copies
from hvdtrain.train.step.gpu import own_gpu
from hvdtrain.train.updaters.fused_adam import fused_adam, suits_kernel
from hvdtrain.train.updaters.layout import TOTALS_SIZE, Layout, Totals, flattened, shaped_like
from hvdtrain.train.updaters.update_settings import Update, UpdateSettings
from hvdtrain.upstream.tensorflow_internals import Compiled


def _summed_by_row(numbers: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    distinct, places = tf.unique(numbers)
    return tf.math.unsorted_segment_sum(values, places, tf.size(distinct))


class ByOptimizer:
    def __init__(
        self, layout: Layout, optimizer: keras.Optimizer, settings: UpdateSettings, copies: Copies
    ) -> None:
        self.layout = layout
        self._compiled_update = copies.compiled(lambda: _TracedUpdate(layout, optimizer, settings).compiled)

    def apply(self, summed: Any, rows: Sequence[Any], loss_scale: float, is_dry: bool) -> Update:
        if isinstance(summed, list):
            summed = flattened(summed, self.layout.dtype)
        numbers = np.array([loss_scale, is_dry], self.layout.dtype.as_numpy_dtype)
        found = self._compiled_update(summed, numbers, *rows).numpy()
        stop_votes, rate, norm, applied = found[-4:].tolist()
        return Update(found[: self.layout.rider_size], rate, norm, bool(applied), stop_votes > 0)


class _TracedUpdate:
    def __init__(self, layout: Layout, optimizer: keras.Optimizer, settings: UpdateSettings) -> None:
        self.layout = layout
        self.settings = settings
        self._optimizer = optimizer
        self._apply_gradient = self._apply_optimizer
        self._rated = rated_optimizers(optimizer)
        # It must see an overflow, to lower its scale, and then skips the step itself.
        self._skips_itself = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
        are_cheap = [suits_kernel(inner) or type(inner) is keras.optimizers.SGD for inner in self._rated]
        takes_rows = layout.by_rows and settings.as_keras
        is_stock = all(type(inner).__module__.startswith("keras") for inner in self._rated)
        if not takes_rows and (is_stock or not settings.as_keras) and (own_gpu() or not all(are_cheap)):
            # XLA fuses the many small ops that Keras spends on each weight.
            self._apply_gradient = tf.function(self._apply_optimizer, jit_compile=True, autograph=False)
        specs = [tf.TensorSpec([size], layout.dtype) for size in (layout.size, 2)]
        for weight in layout.by_rows:
            specs += [tf.TensorSpec([None], tf.int64), tf.TensorSpec([None, *weight.shape[1:]], layout.dtype)]
        with fused_adam(self._rated, settings.as_keras):
            self.compiled = Compiled(self._update, specs)

    def _update(self, summed: tf.Tensor, numbers: tf.Tensor, *rows: tf.Tensor) -> tf.Tensor:
        """Divide, let hooks edit, clip, and apply if all is finite."""
        layout, clip_norm = self.layout, self.settings.clip_norm
        loss_scale, is_dry = tf.unstack(numbers)
        rest = summed[layout.gradient_size :]
        totals = Totals(*tf.unstack(rest[-TOTALS_SIZE:]))
        # An optimizer with a loss scale of its own expects its gradients times that.
        own_scale = self._optimizer.scale_loss(tf.ones([], layout.dtype)) if self._has_own_scale() else None
        loss_scale = loss_scale if own_scale is None else loss_scale * own_scale
        factor = tf.math.divide_no_nan(1 / loss_scale, totals.divisor)
        gradient = tf.slice(summed, [0], [layout.gradient_size]) * factor
        row_ids, row_values = rows[::2], [values * factor for values in rows[1::2]]

        for edit in self.settings.edits:
            gradient = flattened(
                edit(shaped_like(gradient, layout.trained), list(layout.trained)), layout.dtype
            )
        norm = tf.sqrt(2 * sum(map(tf.nn.l2_loss, [gradient, *map(_summed_by_row, row_ids, row_values)])))
        for change in (clip_norm / tf.maximum(norm, clip_norm) if clip_norm else None, own_scale):
            if change is not None:
                gradient, row_values = gradient * change, [values * change for values in row_values]

        def commit() -> None:
            self._apply_gradient(
                gradient, list(map(self._for_optimizer, layout.by_rows, row_ids, row_values))
            )

        rate = tf.cast(self._rated[0].learning_rate, layout.dtype)
        # Every rank holds the same sums, so all skip or none does.
        never_skips = self._skips_itself or not self.settings.skips_non_finite
        applies = tf.math.is_finite(norm + totals.loss) | never_skips
        tf.cond(applies & tf.equal(is_dry, 0), commit, lambda: None)
        return tf.concat([rest, [rate, norm, tf.cast(applies, layout.dtype)]], axis=0)

    def _has_own_scale(self) -> bool:
        return self._skips_itself or bool(self._optimizer.loss_scale_factor)

    def _for_optimizer(self, weight: keras.Variable, ids: tf.Tensor, values: tf.Tensor) -> Any:
        values = tf.cast(values, weight.dtype)
        if self.settings.as_keras:
            return tf.IndexedSlices(values, ids, tf.shape(weight, tf.int64))
        return tf.math.unsorted_segment_sum(values, ids, weight.shape[0])

    def _apply_optimizer(self, gradient: tf.Tensor, of_rows: list[Any]) -> None:
        trained = self.layout.trained
        pieces = zip(shaped_like(gradient, trained), trained, strict=True)
        gradients = [tf.cast(piece, weight.dtype) for piece, weight in pieces]
        apply_gradients(self._optimizer, gradients + of_rows, [*trained, *self.layout.by_rows])
