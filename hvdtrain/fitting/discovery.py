"""A first look at a model's step. It builds what is not built yet, and finds the state to be saved."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import keras
import tensorflow as tf

from hvdtrain.fitting.batch import BatchLayout, OpenSignature, samples_of
from hvdtrain.fitting.lookups import goes_by_rows
from hvdtrain.fitting.tracing import users_functions_traced_anew
from hvdtrain.train.step.pass_scope import PassScope
from hvdtrain.train.step.unused_settings import overridden_methods
from hvdtrain.train.task import Task
from hvdtrain.upstream.keras_internals import (
    all_layers,
    is_metric_variable,
    is_seed_variable,
    stored,
    tracked_loss,
    training_outputs,
)
from hvdtrain.upstream.patching import wrapped, wrapped_in_subclasses
from hvdtrain.upstream.tensorflow_internals import Compiled, as_tensor

OWN_STEP = ("train_step", "compute_metrics")


def overrides(model: keras.Model, *methods: str) -> bool:
    return bool(overridden_methods(model, *methods))


def _unique(variables: list[Any]) -> list[tf.Variable]:
    return list({id(variable): variable for variable in map(stored, variables)}.values())


@dataclass
class Findings:
    optimizers: list[keras.Optimizer] = field(default_factory=list)
    variables: list[tf.Variable] = field(default_factory=list)  # All that the step uses.
    written: list[tf.Variable] = field(default_factory=list)  # By anything but an optimizer.
    op_types: set[str] = field(default_factory=set)
    by_rows: set[int] = field(default_factory=set)  # The ids of the weights whose gradients stay sparse.
    trains_keras_variables_only: bool = True
    edits_gradients: bool = False  # Between the tape and the optimizer.
    has_own_functions: bool = False  # Decorated with tf.function.

    @property
    def seeds(self) -> list[tf.Variable]:
        return list(filter(is_seed_variable, self.variables))

    @property
    def metrics(self) -> list[tf.Variable]:
        return list(filter(is_metric_variable, self.variables))

    @property
    def assigned(self) -> list[tf.Variable]:
        """State such as BatchNorm's, which each rank's samples move another way."""
        return [found for found in self.written if not (is_seed_variable(found) or is_metric_variable(found))]

    def others(self, model: keras.Model) -> list[tf.Variable]:
        """What a checkpoint must hold besides the weights and the optimizers."""
        of_optimizers = [variable for optimizer in self.optimizers for variable in optimizer.variables]
        known = set(map(id, _unique([*model.weights, *of_optimizers])))
        return [found for found in self.variables if id(found) not in known and not is_seed_variable(found)]

    def add_optimizer(self, optimizer: keras.Optimizer, weights: list[Any]) -> None:
        if not optimizer.built:
            with tf.init_scope():
                optimizer.build(weights)
            optimizer.built = True
        if not any(optimizer is known for known in self.optimizers):
            self.optimizers.append(optimizer)
        self.trains_keras_variables_only &= all(isinstance(weight, keras.Variable) for weight in weights)


def _traced_without_updates(
    step: Callable[[Any], Any], layout: BatchLayout, findings: Findings, warns: bool
) -> Compiled:
    from_tapes: list[Any] = []
    functions: list[Any] = []

    def note_gradients(
        original: Callable[..., Any], tape: Any, target: Any, sources: Any, *more: Any, **keywords: Any
    ) -> Any:
        gradients = original(tape, target, sources, *more, **keywords)
        from_tapes.extend(tf.nest.flatten(gradients))
        for gradient, source in zip(tf.nest.flatten(gradients), tf.nest.flatten(sources), strict=False):
            if isinstance(source, keras.Variable | tf.Variable) and goes_by_rows(gradient, source, 1, warns):
                findings.by_rows.add(id(stored(source)))
        return gradients

    def note_update(
        original: Any, optimizer: keras.Optimizer, grads: Any, trainable_variables: Any = None
    ) -> None:
        findings.add_optimizer(optimizer, list(trainable_variables or ()))
        findings.variables += map(stored, trainable_variables or ())
        findings.edits_gradients |= not set(map(id, grads)) <= set(map(id, from_tapes))

    def run_step(*values: tf.Tensor) -> None:
        step(layout.as_batch(values))

    size = samples_of(layout.example)
    signature = OpenSignature(layout, [size])
    with (
        wrapped(tf.GradientTape, "gradient", note_gradients),
        wrapped_in_subclasses(keras.Optimizer, "apply", note_update),
        users_functions_traced_anew(functions),
    ):
        traced = Compiled(run_step, signature.specs(signature.usual_key(size)))
    findings.has_own_functions = bool(functions)
    return traced


def _without_tracing(model: keras.Model, layout: BatchLayout) -> Findings:
    """For `run_eagerly`. The step itself is not tried, since its Python may be counting or recording."""
    batch = layout.as_batch([as_tensor(array) for array in layout.rows(layout.example).values()])
    is_built = all(layer.built for layer in all_layers(model))
    with suppress(Exception):  # A model with its own step need not be callable.
        if not is_built:
            training_outputs(model, keras.utils.unpack_x_y_sample_weight(batch)[0], training=False)
        if model.loss is not None:
            with PassScope(Task(model), tf.zeros([2], tf.int64)):
                tracked_loss(model, batch, False, 1)
    findings = Findings()
    for held in vars(model).values():
        if isinstance(held, keras.Optimizer):
            findings.add_optimizer(held, model.trainable_weights)
    plain = [
        held for layer in all_layers(model) for held in vars(layer).values() if isinstance(held, tf.Variable)
    ]
    tables = [layer for layer in all_layers(model) if isinstance(layer, keras.layers.Embedding)]
    findings.by_rows = {id(stored(weight)) for layer in tables for weight in layer.weights}
    findings.written = _unique([*model.non_trainable_weights, *plain])
    findings.variables = _unique([*model.variables, *model.metrics_variables, *plain])
    return findings


def with_gradients(findings: Findings, model: keras.Model, layout: BatchLayout, warns: bool) -> Findings:
    """For Keras's own `train_step`, of which `discover` has seen the forward pass alone."""
    if model.run_eagerly or overrides(model, *OWN_STEP):
        return findings
    found = Findings()
    _traced_without_updates(model.train_step, layout, found, warns)
    return replace(findings, by_rows=found.by_rows)


def discover(model: keras.Model, layout: BatchLayout, warns: bool) -> Findings:
    """On a whole batch, as Keras would call it. No variable changes."""
    if model.run_eagerly:
        return _without_tracing(model, layout)
    findings = Findings()
    if overrides(model, *OWN_STEP):
        traced = _traced_without_updates(model.train_step, layout, findings, warns)
    else:  # The forward pass shows all that there is to find.
        traced = _traced_without_updates(
            lambda data: tracked_loss(model, data, True, 1), layout, findings, warns
        )
        if model.optimizer is not None:
            findings.add_optimizer(model.optimizer, model.trainable_weights)
    findings.variables = _unique([*model.metrics_variables, *traced.variables(), *findings.variables])
    findings.written = traced.written_variables()
    findings.op_types = traced.op_types()
    return findings
