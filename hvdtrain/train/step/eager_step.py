"""The step of a model with `run_eagerly`. There is no trace to split, so each rank takes the whole batch."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from hvdtrain.cluster.cluster import Cluster
from hvdtrain.data.feeding.feed import Feed, StepData
from hvdtrain.errors import RunError
from hvdtrain.runs.checkpoints.variables import Variables
from hvdtrain.train.optimizers import rated_optimizers, set_rates
from hvdtrain.train.step.batch_signature import BatchSignature
from hvdtrain.train.step.copies import Copies
from hvdtrain.train.step.keras_steps import flat_logs
from hvdtrain.train.step.outcome import Outcome, Taken
from hvdtrain.train.step.step import Stepper
from hvdtrain.train.step.whole_batches import whole_batch
from hvdtrain.upstream.tensorflow_internals import as_tensor


def eagerly(
    function: Callable[[Any], Any], signature: BatchSignature, data: StepData, cluster: Cluster
) -> dict[str, tf.Tensor]:
    """Returns the logs of Keras's `train_step` or `test_step` for the whole batch."""
    pieces = [signature.arrays_in(rows) for rows, _ in data.micro_batches]
    arrays = whole_batch(signature, pieces, cluster)
    return flat_logs(function(signature.as_batch([as_tensor(array) for array in arrays])))


class EagerStep(Stepper):
    def __init__(
        self,
        optimizers: Sequence[keras.Optimizer],
        variables: Variables,
        signature: BatchSignature,
        feed: Feed,
        cluster: Cluster,
    ) -> None:
        super().__init__(feed, Copies(cluster))
        self._optimizers = optimizers
        self._variables = variables
        self._signature = signature
        self._cluster = cluster
        self._weight_count = len(variables.model.weights)

    def __call__(self, number: int, data: StepData, rates: Sequence[float], stop: bool) -> Taken:
        model = self._variables.model
        set_rates(self.steered, rates)
        rate = self._rate(self._optimizers, rates)
        rate = float(rated_optimizers(self._optimizers[0])[0].learning_rate) if rate is None else rate
        self.logs = eagerly(model.train_step, self._signature, data, self._cluster)
        if len(model.weights) != self._weight_count:
            raise RunError(
                "train_step has made new weights, which checkpoints would miss. Build the model first."
            )
        self.clock.charge("compute")
        # The step's Python may have drawn other numbers on each rank.
        self._variables.broadcast(self._cluster)
        stop = bool(self._cluster.max(stop))
        self.clock.charge("communication")
        return Taken(partial(Outcome, {}, rate, math.nan, applied=True), stop)
