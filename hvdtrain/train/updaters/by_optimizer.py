"""From the summed vector to new weights, by any Keras optimizer. Every rank updates all of them."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from hvdtrain.train.optimizers import apply_gradients, rated_optimizers, set_rates, steered_optimizers
from hvdtrain.train.step.gpu import own_gpu
from hvdtrain.train.updaters.fused_adam import fused_adam, suits_kernel
from hvdtrain.train.updaters.layout import Layout, add_changes, dense, flattened, shaped_like
from hvdtrain.train.updaters.update_settings import Update, UpdateSettings
from hvdtrain.upstream.tensorflow_internals import Compiled


def _summed_by_row(numbers: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    distinct, places = tf.unique(numbers)
    return tf.math.unsorted_segment_sum(values, places, tf.size(distinct))


class ByOptimizer:
    def __init__(self, layout: Layout, optimizer: keras.Optimizer, settings: UpdateSettings) -> None:
        self.layout = layout
        self.settings = settings
        self._optimizer = optimizer
        self._apply_gradient = self._apply_optimizer
        self._rated = rated_optimizers(optimizer)
        self._steered = steered_optimizers(optimizer) if settings.steers_rates else []
        self.rate_count = len(self._steered)
        are_cheap = [suits_kernel(inner) or type(inner) is keras.optimizers.SGD for inner in self._rated]
        takes_rows = layout.by_rows and settings.as_keras
        if not takes_rows and (own_gpu() or not all(are_cheap)):
            # XLA fuses the many small ops that Keras spends on each weight.
            self._apply_gradient = tf.function(self._apply_optimizer, jit_compile=True, autograph=False)
        specs = [tf.TensorSpec([size], layout.dtype) for size in (layout.size, 1 + self.rate_count)]
        for weight in layout.by_rows.values():
            specs += [tf.TensorSpec([None], tf.int64), tf.TensorSpec([None, *weight.shape[1:]], layout.dtype)]
        with fused_adam(self._rated, settings.as_keras):
            self._compiled_update = Compiled(self._update, specs)

    def apply(self, summed: Any, rates: Sequence[float], loss_scale: float, rows: Sequence[Any]) -> Update:
        if isinstance(summed, list):
            summed = flattened(summed, self.layout.dtype)
        numbers = np.array([loss_scale, *rates], self.layout.dtype.as_numpy_dtype)
        *totals, own_rate, norm, applied = self._compiled_update(summed, numbers, *rows).numpy().tolist()
        rate = rates[0] if self._steered[:1] == self._rated[:1] else own_rate
        return Update(self.layout.read_totals(totals), rate, norm, bool(applied))

    def _update(self, summed: tf.Tensor, numbers: tf.Tensor, *rows: tf.Tensor) -> tf.Tensor:
        """Divide, let hooks edit, clip, and apply if all is finite."""
        layout, clip_norm = self.layout, self.settings.clip_norm
        loss_scale, *rates = tf.unstack(numbers)
        sections = layout.sections(summed)
        totals = layout.read_totals(tf.unstack(sections.totals))
        loss_sum, loss_weight = totals.pairs["loss"]
        factor = tf.math.divide_no_nan(1 / loss_scale, loss_weight)
        gradient = sections.gradients * factor
        row_numbers, row_values = rows[::2], [values * factor for values in rows[1::2]]
        changes = sections.changes / totals.samples

        trained = list(layout.trained.values())
        for edit in self.settings.edits:
            gradient = flattened(edit(shaped_like(gradient, trained), trained), layout.dtype)
        norm = tf.sqrt(2 * sum(map(tf.nn.l2_loss, [gradient, *map(_summed_by_row, row_numbers, row_values)])))
        if clip_norm:
            cut = clip_norm / tf.maximum(norm, clip_norm)
            gradient, row_values = gradient * cut, [values * cut for values in row_values]

        def commit() -> None:
            add_changes(changes, list(layout.assigned.values()))
            of_rows = map(self._for_optimizer, layout.by_rows.values(), row_numbers, row_values)
            self._apply_gradient(gradient, rates, list(of_rows))

        own_rate = tf.cast(self._rated[0].learning_rate, layout.dtype)
        add_changes(sections.tallies, list(layout.tallied.values()))
        # Every rank holds the same sums, so all skip or none does.
        is_finite = tf.math.is_finite(norm + loss_sum + tf.reduce_sum(changes))
        tf.cond(is_finite, commit, lambda: None)
        return tf.concat([sections.totals, [own_rate, norm, tf.cast(is_finite, layout.dtype)]], axis=0)

    def _for_optimizer(self, weight: keras.Variable, numbers: tf.Tensor, values: tf.Tensor) -> Any:
        rows = tf.IndexedSlices(tf.cast(values, weight.dtype), numbers, tf.shape(weight, tf.int64))
        return rows if self.settings.as_keras else dense(rows, weight)

    def _apply_optimizer(self, gradient: tf.Tensor, rates: list[tf.Tensor], of_rows: list[Any]) -> None:
        trained = list(self.layout.trained.values())
        pieces = zip(shaped_like(gradient, trained), trained, strict=True)
        gradients = [tf.cast(piece, weight.dtype) for piece, weight in pieces]
        set_rates(self._steered, rates)
        apply_gradients(self._optimizer, gradients + of_rows, [*trained, *self.layout.by_rows.values()])
