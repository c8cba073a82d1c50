"""Reduce and apply: from the contributions of all micro-batches on all ranks to new weights."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from hvdtrain.cluster.cluster import Cluster
from hvdtrain.data.shares import BatchShare
from hvdtrain.engine.fused_adam import fused_adam, suits_kernel
from hvdtrain.engine.gradients import Contribution
from hvdtrain.engine.optimizers import apply_gradients, rated_optimizers, set_rates, steered_optimizers
from hvdtrain.engine.updaters.layout import Layout, Totals, add_changes, flattened, shaped_like
from hvdtrain.internals.tensorflow_internals import Compiled

GradientEdit = Callable[[list[tf.Tensor], list[Any]], list[tf.Tensor]]


@dataclass(frozen=True)
class UpdateSettings:
    clip_norm: float | None = None
    edits: Sequence[GradientEdit] = ()
    exact: bool = False
    compression: str | None = None
    steers_rates: bool = True  # If not, the optimizers keep the rates that they have.
    rounds_as_keras: bool = False  # For `fit`. A config's run keeps the bits that it has always had.


class Update(NamedTuple):
    totals: Totals
    rate: float  # The first optimizer's.
    gradient_norm: float
    applied: bool


def on_host(vector: tf.Tensor) -> np.ndarray:
    return np.asarray(memoryview(vector) if "CPU" in vector.device else vector)


def _summed_by_row(numbers: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    distinct, places = tf.unique(numbers)
    return tf.math.unsorted_segment_sum(values, places, tf.size(distinct))


class Updater:
    """Sums in the order that is fastest, which repeats on the same number of ranks.

    The step calls `pack`, `add_own`, `add_ranks` and `apply`, and never looks inside what they pass on.
    Another way to reduce overrides those that it needs.
    """

    def __init__(
        self,
        layout: Layout,
        optimizer: keras.Optimizer,
        settings: UpdateSettings,
        cluster: Cluster,
        share: BatchShare,
    ) -> None:
        self.layout = layout
        self.settings = settings
        self.cluster = cluster
        self.share = share
        self._optimizer = optimizer
        self._apply_gradient = self._apply_optimizer
        self._rated = rated_optimizers(optimizer)
        self._steered = steered_optimizers(optimizer) if settings.steers_rates else []
        self.rate_count = len(self._steered)
        are_cheap = [suits_kernel(inner) or type(inner) is keras.optimizers.SGD for inner in self._rated]
        if not (all(are_cheap) or layout.by_rows):
            # XLA fuses the many small ops that Keras spends on each weight.
            self._apply_gradient = tf.function(self._apply_optimizer, jit_compile=True, autograph=False)
        specs = [tf.TensorSpec([size], layout.dtype) for size in (layout.size, 1 + self.rate_count)]
        for weight in layout.by_rows.values():
            specs += [tf.TensorSpec([None], tf.int64), tf.TensorSpec([None, *weight.shape[1:]], layout.dtype)]
        with fused_adam(self._rated, settings.rounds_as_keras):
            self._compiled_update = Compiled(self._update, specs)

    def pack(self, contribution: Contribution) -> Any:
        """What leaves a micro-batch's pass. It is traced into that pass."""
        return self.layout.pack(contribution)

    def totals_of(self, packed: Any) -> Totals:
        return self.layout.read_totals(self.layout.sections(packed).totals.numpy().tolist())

    def add_own(self, vectors: Iterable[tf.Tensor], stop: bool, samples: int) -> Any:
        """The sum over this rank's micro-batches, of which there may be none."""
        total = None
        for vector in vectors:
            total = vector if total is None else total + vector
        return self.layout.vote_alone(stop) if total is None else total

    def add_ranks(self, own: Any, stop: bool, samples: int) -> Any:
        """The sum over all ranks, for a global batch of so many samples."""
        return self.cluster.backend.sum_gradients(own)

    def apply(
        self, summed: Any, rates: Sequence[float], loss_scale: float, rows: Sequence[Any] = ()
    ) -> Update:
        """`rows` are the numbers and then the values, for each weight that goes by rows."""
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
            self._apply_gradient(gradient, rates, list(zip(row_numbers, row_values, strict=True)))

        own_rate = tf.cast(self._rated[0].learning_rate, layout.dtype)
        add_changes(sections.tallies, list(layout.tallied.values()))
        # Every rank holds the same sums, so all skip or none does.
        is_finite = tf.math.is_finite(norm + loss_sum + tf.reduce_sum(changes))
        tf.cond(is_finite, commit, lambda: None)
        return tf.concat([sections.totals, [own_rate, norm, tf.cast(is_finite, layout.dtype)]], axis=0)

    def _apply_optimizer(self, gradient: tf.Tensor, rates: list[tf.Tensor], rows: list[Any]) -> None:
        trained = list(self.layout.trained.values())
        pieces = zip(shaped_like(gradient, trained), trained, strict=True)
        gradients = [tf.cast(piece, weight.dtype) for piece, weight in pieces]
        for weight, (numbers, values) in zip(self.layout.by_rows.values(), rows, strict=True):
            gradients.append(
                tf.IndexedSlices(tf.cast(values, weight.dtype), numbers, tf.shape(weight, tf.int64))
            )
            trained.append(weight)
        set_rates(self._steered, rates)
        apply_gradients(self._optimizer, gradients, trained)
