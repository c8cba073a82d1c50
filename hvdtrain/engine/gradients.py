"""The forward and backward pass of one micro-batch, traced into what it contributes to an update."""

import warnings
from typing import Any, NamedTuple

import tensorflow as tf

from hvdtrain.engine.batches import BatchSignature
from hvdtrain.engine.forward import Pair, forward, sum_dtype
from hvdtrain.engine.fused_batchnorm import fused_batchnorm
from hvdtrain.engine.sync_batchnorm import SyncBatchNorm
from hvdtrain.engine.task import Task
from hvdtrain.errors import InputError
from hvdtrain.internals.tensorflow_internals import Compiled

_STATEFUL_RANDOM = {
    "RandomUniform",
    "RandomUniformInt",
    "RandomStandardNormal",
    "TruncatedNormal",
    "RandomShuffle",
    "Multinomial",
}


class Controls(NamedTuple):
    """The numbers that steer a pass. They enter it as one vector."""

    loss_scale: Any = 1
    live: Any = 1  # 0 for a batch that is not to count.
    stop: Any = 0  # 1 if this rank votes to stop.


class Contribution(NamedTuple):
    """Sums over a micro-batch. Weights go by their place in `model.weights`."""

    gradients: dict[int, Any]  # Of the weights that the loss depends on. An embedding's is sparse.
    changes: dict[int, tf.Tensor]  # Of the weights that the pass assigns, times the samples.
    pairs: dict[str, Pair]
    samples: tf.Tensor
    stop_votes: tf.Tensor


class Gradients:
    """Traced once for each micro-batch size that occurs; there are at most a few."""

    def __init__(self, task: Task, signature: BatchSignature, sync: SyncBatchNorm | None = None) -> None:
        self.signature = signature
        self.dtype = sum_dtype(task.model)
        self._task = task
        self._sync = sync
        self._traced: dict[int, Compiled] = {}

    def specs(self, size: int) -> list[tf.TensorSpec]:
        """Of the seed, the controls and the batch."""
        controls = tf.TensorSpec([len(Controls._fields)], self.dtype)
        return [tf.TensorSpec([2], tf.int64), controls, *self.signature.specs(size)]

    def traced(self, size: int) -> Compiled:
        if size not in self._traced:
            self._traced[size] = Compiled(self._contribution, self.specs(size))
        return self._traced[size]

    def _contribution(self, seed: tf.Tensor, control_vector: tf.Tensor, *values: tf.Tensor) -> Contribution:
        model = self._task.model
        controls = Controls(*tf.unstack(control_vector))
        batchnorm = self._sync.during_pass(controls.live) if self._sync else fused_batchnorm(model)
        with batchnorm, tf.GradientTape() as tape:
            result = forward(self._task, self.signature.as_batch(values), seed, training=True)
            scaled_loss = result.pairs["loss"][0] * (controls.loss_scale * controls.live)

        trainable = {id(weight) for weight in model.trainable_weights}
        sources = {
            place: weight.value for place, weight in enumerate(model.weights) if id(weight) in trainable
        }
        found = tape.gradient(scaled_loss, sources)
        gradients = {place: gradient for place, gradient in found.items() if gradient is not None}
        if not gradients:
            raise InputError("model: no trainable weight affects the loss. Is every layer frozen?")

        samples = controls.live * values[0].shape[0]
        changes = {}
        for place, weight in enumerate(model.weights):
            if id(weight) in result.assigned:
                change = tf.cast(result.assigned[id(weight)], self.dtype) - tf.cast(weight.value, self.dtype)
                changes[place] = change * samples
        pairs = {
            name: (total * controls.live, weight * controls.live)
            for name, (total, weight) in result.pairs.items()
        }
        return Contribution(gradients, changes, pairs, samples, controls.stop)


def require_known_state(task: Task, traced: Compiled, op_types: set[str]) -> None:
    """Look for state that a checkpoint would miss."""
    known = {id(variable.value) for variable in task.model.variables}
    for variable in traced.concrete.trainable_variables:
        if id(variable) not in known:
            raise InputError(
                f'model: the loss uses the variable "{variable.name}", which is not part of the model, '
                "so it would be neither trained nor saved. Create it with add_weight on the model or a layer."
            )
    if op_types & _STATEFUL_RANDOM:
        warnings.warn(
            "The model draws from tf.random, whose state cannot be restored, so a resumed run will "
            "differ. Draw from keras.random with a keras.random.SeedGenerator.",
            stacklevel=2,
        )
