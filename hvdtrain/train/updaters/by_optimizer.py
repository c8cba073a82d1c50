"""From the summed vector to new weights, by any Keras optimizer. Every rank updates all of them."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from hvdtrain.cluster.devices import own_gpu
from hvdtrain.train.optimizers import apply_gradients, rated_optimizers
from hvdtrain.train.step.copies import Copies
from hvdtrain.train.step.gpu import as_argument
from hvdtrain.train.updaters.fused_adam import fused_adam, suits_kernel
from hvdtrain.train.updaters.layout import TOTALS_SIZE, Layout, Totals, flattened, shaped_like
from hvdtrain.train.updaters.update_settings import Update, UpdateSettings
from hvdtrain.upstream.tensorflow_internals import Compiled, variable_behind


def _summed_by_row(numbers: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    distinct, places = tf.unique(numbers)
    return tf.math.unsorted_segment_sum(values, places, tf.size(distinct))


class ByOptimizer:
    """Applies the summed gradients with any Keras optimizer.

    With `is_one_program`, XLA compiles all of the update, as Keras does on a GPU.
    """

    def __init__(
        self,
        layout: Layout,
        optimizer: keras.Optimizer,
        settings: UpdateSettings,
        copies: Copies,
        is_one_program: bool,
    ) -> None:
        self.layout = layout
        self._compiled_update = copies.compiled(
            lambda: _TracedUpdate(layout, optimizer, settings, is_one_program).compiled
        )

    def apply(self, summed: Any, rows: Sequence[Any], loss_scale: float, is_dry: bool) -> tf.Tensor:
        if isinstance(summed, list):
            summed = flattened(summed, self.layout.dtype)
        numbers = as_argument(np.array([loss_scale, is_dry], self.layout.dtype.as_numpy_dtype))
        return self._compiled_update(summed, numbers, np.array(is_dry, np.int32), *rows)


class _TracedUpdate:
    def __init__(
        self, layout: Layout, optimizer: keras.Optimizer, settings: UpdateSettings, is_one_program: bool
    ) -> None:
        self.layout = layout
        self.settings = settings
        self._optimizer = optimizer
        self._is_one_program = is_one_program
        self._apply_maybe_with_xla = self._apply_optimizer
        self._rated = rated_optimizers(optimizer)
        # Such an optimizer must see an overflow, to lower its scale, and then skips the step itself.
        self._skips_itself = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
        if self._gains_by_xla_on_cpu():
            self._apply_maybe_with_xla = tf.function(self._apply_optimizer, jit_compile=True, autograph=False)
        specs = [tf.TensorSpec([size], layout.dtype) for size in (layout.size, 2)]
        specs.append(tf.TensorSpec([], tf.int32))
        for weight in layout.by_rows:
            specs += [tf.TensorSpec([None], tf.int64), tf.TensorSpec([None, *weight.shape[1:]], layout.dtype)]
        with fused_adam(self._rated, settings.as_keras):
            self.compiled = Compiled(self._as_one_program if is_one_program else self._update, specs)

    def _gains_by_xla_on_cpu(self) -> bool:
        """Returns whether to compile the optimizer's `apply` with XLA on a CPU.

        XLA fuses the many small ops that Keras spends on each weight.
        """
        settings = self.settings
        if own_gpu() or not settings.may_use_xla:
            return False
        is_stock = all(type(inner).__module__.startswith("keras") for inner in self._rated)
        if settings.as_keras and (self.layout.by_rows or not is_stock):
            return False
        return not all(suits_kernel(inner) or type(inner) is keras.optimizers.SGD for inner in self._rated)

    def _as_one_program(
        self, summed: tf.Tensor, numbers: tf.Tensor, is_dry: tf.Tensor, *rows: tf.Tensor
    ) -> tf.Tensor:
        return tf.function(
            lambda: self._update(summed, numbers, numbers[1], *rows), jit_compile=True, autograph=False
        )()

    def _commit_if(self, condition: tf.Tensor, commit: Callable[[], None]) -> None:
        if not self._is_one_program:
            tf.cond(condition, commit, lambda: None)
            return
        # A branch would make the host wait for the condition. XLA fuses this choice into the update.
        traced = tf.function(commit, autograph=False).get_concrete_function()
        variables = [own for own in map(variable_behind, traced.captured_inputs) if own is not None]
        before = [variable.read_value() for variable in variables]
        traced()
        for variable, value in zip(variables, before, strict=True):
            variable.assign(tf.where(condition, variable, value), read_value=False)

    def _gradient_of_rows(self, weight: keras.Variable, ids: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
        if self._is_one_program:  # Its shapes cannot depend on how many ids are distinct.
            return tf.math.unsorted_segment_sum(values, ids, weight.shape[0])
        return _summed_by_row(ids, values)

    def _update(
        self, summed: tf.Tensor, numbers: tf.Tensor, is_dry: tf.Tensor, *rows: tf.Tensor
    ) -> tf.Tensor:
        """Divides the gradients, lets hooks edit them, clips them, and applies them if all is finite.

        `is_dry` is among the `numbers` too. A branch wants it on the host, and XLA on the device.
        """
        layout, clip_norm = self.layout, self.settings.clip_norm
        loss_scale = numbers[0]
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
        of_rows = map(self._gradient_of_rows, layout.by_rows, row_ids, row_values)
        norm = tf.sqrt(2 * sum(map(tf.nn.l2_loss, [gradient, *of_rows])))
        for change in (clip_norm / tf.maximum(norm, clip_norm) if clip_norm else None, own_scale):
            if change is not None:
                gradient, row_values = gradient * change, [values * change for values in row_values]

        def commit() -> None:
            self._apply_maybe_with_xla(
                gradient, list(map(self._for_optimizer, layout.by_rows, row_ids, row_values))
            )

        rate = tf.cast(self._rated[0].learning_rate, layout.dtype)
        if self._skips_itself or not self.settings.skips_non_finite:
            applies = tf.constant(True)
            self._commit_if(tf.equal(is_dry, 0), commit)
        else:
            # Every rank holds the same sums, so all skip or none does.
            applies = tf.math.is_finite(norm + totals.loss)
            self._commit_if(applies & tf.equal(is_dry, 0), commit)
        update = Update(totals.stop_votes, rate, norm, tf.cast(applies, layout.dtype))
        return tf.concat([rest[:-TOTALS_SIZE], list(update)], axis=0)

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
        apply_gradients(self._optimizer, gradients + of_rows, self.layout.weights)
