"""The forward and backward pass of one micro-batch, traced into what it contributes to an update."""

import math
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from hvdtrain.errors import InputError
from hvdtrain.kernels.layers import faster_layers
from hvdtrain.kernels.library import library
from hvdtrain.kernels.op_replacement import with_faster_ops
from hvdtrain.train.step.batch_signature import Signature, samples_in
from hvdtrain.train.step.forward import ForwardResult, forward, sum_dtype
from hvdtrain.train.step.fused_batchnorm import fused_batchnorm
from hvdtrain.train.step.objective import Pair
from hvdtrain.train.step.recomputation import recompute_activations
from hvdtrain.train.step.sync_batchnorm import SyncBatchNorm
from hvdtrain.train.task import Task
from hvdtrain.upstream.keras_internals import global_seed_generator
from hvdtrain.upstream.tensorflow_internals import Compiled

_LARGE_TABLE = 1 << 18  # Values.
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
    tallies: dict[int, tf.Tensor]  # What the pass adds to running metrics, by their place in `tallied`.
    pairs: dict[str, Pair]
    samples: tf.Tensor
    stop_votes: tf.Tensor
    part_weights: list[tf.Tensor]  # Of a loss in several parts: its own weight, then theirs.


class Gradients:
    """Traced once for each shape key that occurs; there are at most a few."""

    def __init__(
        self,
        task: Task,
        signature: Signature,
        sync: SyncBatchNorm | None,
        pieces: float,
        takes_rows: bool,
        recomputes: bool = False,
    ) -> None:
        self.recomputes = recomputes
        self.pieces = pieces  # The micro-batches in a global batch.
        self.takes_rows = takes_rows  # Hooks that change gradients get them dense.
        self.signature = signature
        self.dtype = sum_dtype(task.model)
        self.tallied: list[keras.Variable] = []  # The state of metrics that run during training.
        # Tracing finds these out.
        self.by_rows: set[int] | None = None  # The places of the gradients that are to stay sparse.
        self.has_added_losses = False
        self.frozen: list[keras.Variable] = []  # Also those outside the model, such as a teacher's.
        self.uses_kernels = library() is not None
        self._task = task
        self._sync = sync
        self._traced: dict[Any, Compiled] = {}
        global_seed_generator()  # If a trace had to make its variable, TensorFlow would trace a second time.

    def specs(self, key: Any) -> list[tf.TensorSpec]:
        """Of the seed, the controls, the factor for each part of the loss, and the batch."""
        controls = tf.TensorSpec([len(Controls._fields)], self.dtype)
        return [
            tf.TensorSpec([2], tf.int64),
            controls,
            tf.TensorSpec([None], self.dtype),
            *self.signature.specs(key),
        ]

    def traced(self, key: Any, for_xla: bool = False) -> Compiled:
        """With our kernels where they can serve. XLA cannot compile them."""
        if self.uses_kernels and not for_xla:
            try:
                return self._traced_with(key, uses_kernels=True)
            except LookupError:  # They have no second derivative, which a physics-informed loss takes.
                self.uses_kernels = False
        return self._traced_with(key, uses_kernels=False)

    def _traced_with(self, key: Any, uses_kernels: bool) -> Compiled:
        if (key, uses_kernels) not in self._traced:
            contribution = partial(self.rewritten_contribution, uses_kernels)
            self._traced[key, uses_kernels] = Compiled(contribution, self.specs(key))
        return self._traced[key, uses_kernels]

    def rewritten_contribution(self, uses_kernels: bool, *arguments: tf.Tensor) -> Contribution:
        if uses_kernels:
            with faster_layers(self._task.model):
                found = with_faster_ops(self._contribution(*arguments))
        else:
            found = self._contribution(*arguments)
        if self.recomputes:
            loss, _ = found.pairs["loss"]
            recompute_activations(loss, tf.nest.flatten(found.gradients, expand_composites=True))
        return found

    def require_known_state(self, traced: Compiled) -> None:
        """Refuse a variable that would be neither trained nor saved."""
        known = {id(variable.value) for variable in [*self._task.model.variables, *self.frozen]}
        for variable in traced.concrete.trainable_variables:
            if id(variable) not in known:
                raise InputError(
                    f'model: the loss uses the variable "{variable.name}", which is not part of the model, '
                    "so it would be neither trained nor saved. Create it with add_weight on the model or a "
                    "layer, or freeze it with trainable = False."
                )

    def _stays_sparse(self, gradient: Any, weight: keras.Variable) -> bool:
        """If a global batch looks up far fewer rows than a large table has."""
        if not isinstance(gradient, tf.IndexedSlices) or math.prod(weight.shape) < _LARGE_TABLE:
            return False
        return 2 * self.pieces * (gradient.indices.shape.num_elements() or 0) <= weight.shape[0]

    def _forward(
        self, values: Sequence[tf.Tensor], seed: tf.Tensor, controls: Controls, part_factors: tf.Tensor
    ) -> ForwardResult:
        return forward(self._task, self.signature.as_batch(values), seed, True, controls.global_samples)

    def _contribution(
        self, seed: tf.Tensor, control_vector: tf.Tensor, part_factors: tf.Tensor, *values: tf.Tensor
    ) -> Contribution:
        model = self._task.model
        controls = Controls(*tf.unstack(control_vector))
        batchnorm = self._sync.during_pass(controls.batch_counts) if self._sync else fused_batchnorm(model)
        with batchnorm, tf.GradientTape() as tape:
            result = self._forward(values, seed, controls, part_factors)
            loss = _total_of(result, part_factors)
            scaled_loss = loss * (controls.loss_scale * controls.batch_counts)
        self.has_added_losses = bool(result.scope.losses)
        self.frozen = list(result.scope.frozen.values())
        _warn_of_lost_assignments(result, self._task, self.tallied)

        trainable = {id(weight) for weight in model.trainable_weights}
        sources = {
            place: weight.value for place, weight in enumerate(model.weights) if id(weight) in trainable
        }
        found = tape.gradient(scaled_loss, sources)
        gradients = {place: gradient for place, gradient in found.items() if gradient is not None}
        if not gradients:
            raise InputError("model: no trainable weight affects the loss. Is every layer frozen?")

        if self.by_rows is None:
            weights = model.weights
            candidates = gradients.items() if self.takes_rows else ()
            self.by_rows = {place for place, found in candidates if self._stays_sparse(found, weights[place])}

        samples = controls.batch_counts * tf.cast(samples_in(values), self.dtype)
        changes = {place: change * samples for place, change in self._changes(model.weights, result).items()}
        tallies = {
            place: tf.math.multiply_no_nan(change, controls.batch_counts)
            for place, change in self._changes(self.tallied, result).items()
        }
        pairs = {
            name: (total * controls.batch_counts, weight * controls.batch_counts)
            for name, (total, weight) in {"loss": (loss, result.weight), **result.terms}.items()
        }
        divisors = [weight for _, weight in result.parts] if len(result.parts) > 1 else list(result.divisors)
        part_weights = [result.weight, *divisors] if divisors else []
        return Contribution(gradients, changes, tallies, pairs, samples, controls.stop, part_weights)

    def _changes(self, variables: Sequence[keras.Variable], result: ForwardResult) -> dict[int, tf.Tensor]:
        """Of those that the pass assigned, by their place."""
        changes = {}
        for place, variable in enumerate(variables):
            if id(variable) in result.scope.assigned:
                new_value = tf.cast(result.scope.get_current_value(variable), self.dtype)
                changes[place] = new_value - tf.cast(variable.value, self.dtype)
        return changes


def _total_of(result: ForwardResult, part_factors: tf.Tensor) -> tf.Tensor:
    """The sum that gives the loss once it is divided by the global `result.weight`."""
    totals = [total for total, _ in result.parts]
    if len(totals) == 1:
        return totals[0]
    return tf.add_n([total * part_factors[index] for index, total in enumerate(totals)])


def _warn_of_lost_assignments(result: ForwardResult, task: Task, tallied: list[keras.Variable]) -> None:
    metrics = [*task.metrics.values(), *task.model.metrics]
    kept = [*task.model.weights, *tallied, *(variable for metric in metrics for variable in metric.variables)]
    for key in result.scope.assigned.keys() - {id(variable) for variable in kept}:
        warnings.warn(
            f'The model assigns to "{result.scope.assigned[key].path}", which is not among its weights, so '
            "the value is lost after each pass. Create it with add_weight.",
            stacklevel=2,
        )


def warn_of_unsaved_state(op_types: set[str]) -> None:
    if any(op.startswith("Assign") for op in op_types):
        warnings.warn(
            "The model assigns to a tf.Variable, which is neither saved nor shared between the ranks. Create "
            "it with add_weight, and assign to that.",
            stacklevel=2,
        )
    warn_of_unsaved_draws(op_types)


def warn_of_unsaved_draws(op_types: set[str]) -> None:
    if op_types & _STATEFUL_RANDOM:
        warnings.warn(
            "The model draws from tf.random, whose state cannot be restored, so a resumed run will "
            "differ. Draw from keras.random with a keras.random.SeedGenerator.",
            stacklevel=2,
        )
