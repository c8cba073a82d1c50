"""The forward and backward pass of one micro-batch, traced into what it contributes to an update."""

import warnings
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from hvdtrain.engine.batches import BatchSignature
from hvdtrain.engine.forward import ForwardResult, forward, sum_dtype
from hvdtrain.engine.fused_batchnorm import fused_batchnorm
from hvdtrain.engine.objective import Pair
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

    global_samples: Any = 1
    loss_scale: Any = 1
    batch_counts: Any = 1  # 0 for a batch that is not to count.
    stop: Any = 0  # 1 if this rank votes to stop.


class Contribution(NamedTuple):
    """Sums over a micro-batch. Weights go by their place in `model.weights`."""

    gradients: dict[int, Any]  # Of the weights that the loss depends on. An embedding's is sparse.
    changes: dict[int, tf.Tensor]  # Of the weights that the pass assigns, times the samples.
    pairs: dict[str, Pair]
    samples: tf.Tensor
    stop_votes: tf.Tensor
    part_weights: list[tf.Tensor]  # Of a loss in several parts: its own weight, then theirs.


class Gradients:
    """Traced once for each micro-batch size that occurs; there are at most a few."""

    def __init__(self, task: Task, signature: BatchSignature, sync: SyncBatchNorm | None = None) -> None:
        self.signature = signature
        self.dtype = sum_dtype(task.model)
        # Tracing finds these out.
        self.has_added_losses = False
        self.frozen: list[keras.Variable] = []  # Also those outside the model, such as a teacher's.
        self._task = task
        self._sync = sync
        self._traced: dict[int, Compiled] = {}

    def specs(self, size: int) -> list[tf.TensorSpec]:
        """Of the seed, the controls, the factor for each part of the loss, and the batch."""
        controls = tf.TensorSpec([len(Controls._fields)], self.dtype)
        return [
            tf.TensorSpec([2], tf.int64),
            controls,
            tf.TensorSpec([None], self.dtype),
            *self.signature.specs(size),
        ]

    def traced(self, size: int) -> Compiled:
        if size not in self._traced:
            self._traced[size] = Compiled(self._contribution, self.specs(size))
        return self._traced[size]

    def _contribution(
        self, seed: tf.Tensor, control_vector: tf.Tensor, part_factors: tf.Tensor, *values: tf.Tensor
    ) -> Contribution:
        model = self._task.model
        controls = Controls(*tf.unstack(control_vector))
        batchnorm = self._sync.during_pass(controls.batch_counts) if self._sync else fused_batchnorm(model)
        with batchnorm, tf.GradientTape() as tape:
            batch = self.signature.as_batch(values)
            result = forward(self._task, batch, seed, True, controls.global_samples)
            loss = _total_of(result, part_factors)
            scaled_loss = loss * (controls.loss_scale * controls.batch_counts)
        self.has_added_losses = bool(result.scope.losses)
        self.frozen = list(result.scope.frozen.values())
        _warn_of_lost_assignments(result, self._task)

        trainable = {id(weight) for weight in model.trainable_weights}
        sources = {
            place: weight.value for place, weight in enumerate(model.weights) if id(weight) in trainable
        }
        found = tape.gradient(scaled_loss, sources)
        gradients = {place: gradient for place, gradient in found.items() if gradient is not None}
        if not gradients:
            raise InputError("model: no trainable weight affects the loss. Is every layer frozen?")

        samples = controls.batch_counts * values[0].shape[0]
        changes = {}
        for place, weight in enumerate(model.weights):
            if id(weight) in result.scope.assigned:
                new_value = tf.cast(result.scope.get_current_value(weight), self.dtype)
                changes[place] = (new_value - tf.cast(weight.value, self.dtype)) * samples
        pairs = {
            name: (total * controls.batch_counts, weight * controls.batch_counts)
            for name, (total, weight) in {"loss": (loss, result.weight), **result.terms}.items()
        }
        part_weights = []
        if len(result.parts) > 1:
            part_weights = [result.weight, *(weight for _, weight in result.parts)]
        return Contribution(gradients, changes, pairs, samples, controls.stop, part_weights)


def _total_of(result: ForwardResult, part_factors: tf.Tensor) -> tf.Tensor:
    """The sum that gives the loss once it is divided by the global `result.weight`."""
    totals = [total for total, _ in result.parts]
    if len(totals) == 1:
        return totals[0]
    return tf.add_n([total * part_factors[index] for index, total in enumerate(totals)])


def _warn_of_lost_assignments(result: ForwardResult, task: Task) -> None:
    metrics = [*task.metrics.values(), *task.model.metrics]
    kept = [*task.model.weights, *(variable for metric in metrics for variable in metric.variables)]
    for key in result.scope.assigned.keys() - {id(variable) for variable in kept}:
        warnings.warn(
            f'The model assigns to "{result.scope.assigned[key].path}", which is not among its weights, so '
            "the value is lost after each pass. Create it with add_weight.",
            stacklevel=2,
        )


def require_known_state(known_variables: list[keras.Variable], traced: Compiled, op_types: set[str]) -> None:
    """Look for state that a checkpoint would miss."""
    known = {id(variable.value) for variable in known_variables}
    for variable in traced.concrete.trainable_variables:
        if id(variable) not in known:
            raise InputError(
                f'model: the loss uses the variable "{variable.name}", which is not part of the model, '
                "so it would be neither trained nor saved. Create it with add_weight on the model or a "
                "layer, or freeze it with trainable = False."
            )
    if any(op.startswith("Assign") for op in op_types):
        warnings.warn(
            "The model assigns to a tf.Variable, which is neither saved nor shared between the ranks. Create "
            "it with add_weight, and assign to that.",
            stacklevel=2,
        )
    if op_types & _STATEFUL_RANDOM:
        warnings.warn(
            "The model draws from tf.random, whose state cannot be restored, so a resumed run will "
            "differ. Draw from keras.random with a keras.random.SeedGenerator.",
            stacklevel=2,
        )
