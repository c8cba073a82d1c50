"""The pass of a model that keeps Keras's own `train_step`, for the engine's step."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from hvdtrain.cluster.cluster import Cluster
from hvdtrain.fitting.draws import drawn_from
from hvdtrain.fitting.input_feed import EpochFeed
from hvdtrain.fitting.lookups import goes_by_rows
from hvdtrain.fitting.whole_batch import Piece, as_piece_of_batch
from hvdtrain.train.step.batch_signature import samples_in
from hvdtrain.train.step.forward import ForwardResult
from hvdtrain.train.step.gradients import Controls, Gradients
from hvdtrain.train.step.pass_scope import PassScope
from hvdtrain.train.step.sync_batchnorm import SyncBatchNorm
from hvdtrain.train.task import Task
from hvdtrain.upstream.keras_internals import tracked_loss
from hvdtrain.upstream.tensorflow_internals import Compiled


class CompiledGradients(Gradients):
    """The loss and the metrics are those of `compile`, and Keras's own code computes them."""

    def __init__(
        self,
        task: Task,
        feed: EpochFeed,
        sync: SyncBatchNorm | None,
        seed: int,
        cluster: Cluster,
        takes_rows: bool,
        recomputes: bool,
    ) -> None:
        pieces = feed.data.batch_size / feed.share.largest_piece
        super().__init__(task, feed.signature, sync, pieces, takes_rows, recomputes)
        self.tallied = list({id(variable): variable for variable in task.model.metrics_variables}.values())
        self._drawn_from = partial(drawn_from, run_seed=seed, rank=cluster.rank)
        self._warns = cluster.rank == 0
        self._cuts_batches = feed.division.cuts_batches
        self._usual_samples = feed.data.batch_size

    def require_known_state(self, traced: Compiled) -> None:
        """Keras leaves variables outside the model as they are, and checkpoints hold them."""

    def _stays_sparse(self, gradient: Any, weight: keras.Variable) -> bool:
        return goes_by_rows(gradient, weight, self.pieces, self._warns)

    def _forward(
        self, values: Sequence[tf.Tensor], seed: tf.Tensor, controls: Controls, part_factors: tf.Tensor
    ) -> ForwardResult:
        model = self._task.model
        samples = tf.cast(samples_in(values), self.dtype)
        divisors: list[tf.Tensor] = []

        def factor_of(divisor: tf.Tensor) -> tf.Tensor:
            divisors.append(divisor)
            return part_factors[len(divisors) - 1]

        piece = Piece(samples, controls.global_samples, factor_of, self._usual_samples)
        with (
            PassScope(self._task, seed) as scope,
            self._drawn_from(seed),
            as_piece_of_batch(piece, model) if self._cuts_batches else nullcontext(),
        ):
            loss = tf.cast(tracked_loss(model, self.signature.as_batch(values), True, samples), self.dtype)
        # Keras takes the gradient of the sum where the loss is not reduced.
        total = loss * samples if loss.shape.rank == 0 else tf.reduce_sum(loss) * controls.global_samples
        return ForwardResult([(total, samples)], samples, {}, scope, divisors)
