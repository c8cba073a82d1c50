"""Reduce and apply: from the contributions of all micro-batches on all ranks to new weights."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from hvdtrain.cluster.cluster import Cluster
from hvdtrain.data.shares import BatchShare
from hvdtrain.engine.fused_adam import fuse_adam
from hvdtrain.engine.gradients import Contribution
from hvdtrain.engine.optimizers import apply_gradients, rated_optimizers
from hvdtrain.engine.updaters.layout import Layout, Totals, flattened, shaped_like
from hvdtrain.internals.tensorflow_internals import Compiled

GradientEdit = Callable[[list[tf.Tensor], list[Any]], list[tf.Tensor]]


@dataclass(frozen=True)
class UpdateSettings:
    clip_norm: float | None = None
    edits: Sequence[GradientEdit] = ()
    exact: bool = False
    compression: str | None = None


class Update(NamedTuple):
    totals: Totals
    gradient_norm: float
    applied: bool


def on_host(vector: tf.Tensor) -> np.ndarray:
    return np.asarray(memoryview(vector) if "CPU" in vector.device else vector)


class Updater:
    """Sums in the order that is fastest, which repeats on the same number of ranks.

    The step calls `pack`, `add_own`, `add_ranks` and `apply`, and never looks inside what they pass on.
    Another way to reduce overrides those that it needs.
    """

    def __init__(
        self,
        example: Contribution,
        model: keras.Model,
        optimizer: keras.Optimizer,
        settings: UpdateSettings,
        cluster: Cluster,
        share: BatchShare,
    ) -> None:
        self.layout = layout = Layout.of(example, model)
        self.settings = settings
        self.cluster = cluster
        self.share = share
        self._optimizer = optimizer
        self._apply_gradient = self._apply_optimizer
        rated = rated_optimizers(optimizer)
        self.rate_count = len(rated)
        are_cheap = [fuse_adam(inner) or type(inner) is keras.optimizers.SGD for inner in rated]
        if not all(are_cheap):
            # XLA fuses the many small ops that Keras spends on each weight.
            self._apply_gradient = tf.function(self._apply_optimizer, jit_compile=True, autograph=False)
        specs = [tf.TensorSpec([layout.size], layout.dtype), tf.TensorSpec([1 + len(rated)], layout.dtype)]
        self._compiled_update = Compiled(self._update, specs)

    def pack(self, contribution: Contribution) -> Any:
        """What leaves a micro-batch's pass. It is traced into that pass."""
        return self.layout.pack(contribution)

    def totals_of(self, packed: Any) -> Totals:
        return self.layout.read_totals(self.layout.sections(packed).totals.numpy().tolist())

    def add_own(self, vectors: Iterable[tf.Tensor], stop: bool) -> Any:
        """The sum over this rank's micro-batches, of which there may be none."""
        total = None
        for vector in vectors:
            total = vector if total is None else total + vector
        return self.layout.vote_alone(stop) if total is None else total

    def add_ranks(self, own: Any, stop: bool, samples: int) -> Any:
        """The sum over all ranks, for a global batch of so many samples."""
        return self.cluster.backend.sum_gradients(own)

    def apply(self, summed: Any, rates: Sequence[float], loss_scale: float) -> Update:
        numbers = np.array([loss_scale, *rates], self.layout.dtype.as_numpy_dtype)
        *totals, norm, applied = self._compiled_update(summed, numbers).numpy().tolist()
        return Update(self.layout.read_totals(totals), norm, bool(applied))

    def _update(self, summed: tf.Tensor, numbers: tf.Tensor) -> tf.Tensor:
        """Divide, let hooks edit, clip, and apply if all is finite."""
        layout, clip_norm = self.layout, self.settings.clip_norm
        loss_scale, *rates = tf.unstack(numbers)
        sections = layout.sections(summed)
        totals = layout.read_totals(tf.unstack(sections.totals))
        loss_sum, loss_weight = totals.pairs["loss"]
        gradient = sections.gradients * tf.math.divide_no_nan(1 / loss_scale, loss_weight)
        changes = sections.changes / totals.samples

        trained = list(layout.trained.values())
        for edit in self.settings.edits:
            gradient = flattened(edit(shaped_like(gradient, trained), trained), layout.dtype)
        norm = tf.sqrt(2 * tf.nn.l2_loss(gradient))
        if clip_norm:
            gradient *= clip_norm / tf.maximum(norm, clip_norm)

        def commit() -> None:
            self._apply_changes(changes)
            self._apply_gradient(gradient, rates)

        # Every rank holds the same sums, so all skip or none does.
        is_finite = tf.math.is_finite(norm + loss_sum + tf.reduce_sum(changes))
        tf.cond(is_finite, commit, lambda: None)
        return tf.concat([sections.totals, [norm, tf.cast(is_finite, layout.dtype)]], axis=0)

    def _apply_changes(self, changes: tf.Tensor) -> None:
        assigned = list(self.layout.assigned.values())
        for weight, change in zip(assigned, shaped_like(changes, assigned), strict=True):
            if not weight.value.dtype.is_floating:
                change = tf.round(change)
            weight.value.assign_add(tf.cast(change, weight.dtype), read_value=False)

    def _apply_optimizer(self, gradient: tf.Tensor, rates: list[tf.Tensor]) -> None:
        trained = list(self.layout.trained.values())
        pieces = zip(shaped_like(gradient, trained), trained, strict=True)
        gradients = [tf.cast(piece, weight.dtype) for piece, weight in pieces]
        apply_gradients(self._optimizer, gradients, trained, rates)
