"""Chooses what a checkpoint keeps: Keras's config where that says all, and otherwise traces."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from hvdtrain.runs.checkpoints.variables import Variables
from hvdtrain.tasks.keeping import keras_configs
from hvdtrain.tasks.keeping.trace_files import TraceWriter
from hvdtrain.tasks.keeping.traced import LOSS, PREDICT, RESET, RESULTS, TEST_STEP, WEIGHTED
from hvdtrain.tasks.task_step import losses_of
from hvdtrain.train.step.keras_steps import flat_logs
from hvdtrain.train.task import Task
from hvdtrain.upstream import keras_objects
from hvdtrain.upstream.keras_internals import declares_inputs, stored

COMPILE = "compile.json"
Files = dict[str, bytes]
Specs = dict[str, Any]  # It is a batch with a TensorSpec in the place of each array.


class Kept(NamedTuple):
    files: Files
    scoring: str | None  # It is the digest of the traces, if there are some and they show all that they do.


def stock_model(model: keras.Model, users_code: Sequence[Any]) -> Files:
    """Returns the files of the model's config, or none unless Keras can make the model again by itself."""
    if not users_code and keras_configs.says_all(model):
        with suppress(Exception):  # A library's layer need not have a config.
            description, assets = keras_configs.described(model)
            if keras_configs.is_stock(description):
                return {keras_configs.MODEL: json.dumps(description).encode(), **assets}
    return {}


def stock_compile(arguments: dict[str, Any], users_code: Sequence[Any]) -> Files:
    with suppress(Exception):
        if not users_code and keras_configs.is_stock(config := keras_objects.serialized(arguments)):
            return {COMPILE: json.dumps(config).encode()}
    return {}


def with_open_sizes(spec: tf.TensorSpec | None) -> tf.TensorSpec | None:
    """Returns the spec with open sizes, but for the last axis of floats.

    A model may take any length or image size, but hardly any number of features.
    """
    if spec is None:
        return None
    kept = list(spec.shape[-1:]) if spec.dtype.is_floating and spec.shape.rank > 1 else []
    return tf.TensorSpec([None] * (spec.shape.rank - len(kept)) + kept, spec.dtype)


def _specs_to_try(specs: Specs, model: keras.Model, has_fixed_shapes: bool) -> list[Specs]:
    """Returns the specs to try a trace with, in order.

    Specs with open sizes come first, if the data or the model's own inputs leave some sizes open.
    """

    is_open = declares_inputs(model) and any(None in own.shape[1:] for own in model.inputs)
    if is_open or not has_fixed_shapes:
        return [keras.tree.map_structure(with_open_sizes, specs), specs]
    return [specs]


class Tracing:
    """Traces a run's functions of a batch like `specs`. A config's batch is a dict of fields."""

    def __init__(
        self, variables: Variables, specs: Specs, has_fixed_shapes: bool, takes_fields: bool
    ) -> None:
        self._model = model = variables.model
        self._specs = specs
        self._specs_to_try = partial(_specs_to_try, model=model, has_fixed_shapes=has_fixed_shapes)
        self.writer = TraceWriter(variables)
        self.writer.index |= {
            "takes_fields": takes_fields,
            "output_names": list(getattr(model, "output_names", None) or ()),
            "x": keras.tree.map_structure(lambda spec: 0, specs.get("x")),
        }

    def predict(self, function: Callable[[Specs], Any]) -> None:
        self.writer.add(PREDICT, function, *self._specs_to_try(self._specs))

    def _scoring(self, stem: str, function: Callable[[Specs], Any]) -> str | None:
        """Traces a scoring function, and returns the name of the first trace that could be kept, or None.

        It is traced with and without sample weights if training has them, since validation may lack them.
        """
        specs = {stem: {key: own for key, own in self._specs.items() if key != "weight"}}
        if self._specs.get("weight") is not None:
            specs[stem + WEIGHTED] = self._specs
        kept = [
            name for name, own in specs.items() if self.writer.add(name, function, *self._specs_to_try(own))
        ]
        return next(iter(kept), None)

    def test_step(self, as_keras_batch: Callable[[Specs], Any]) -> None:
        model = self._model
        if self._scoring(TEST_STEP, lambda batch: flat_logs(model.test_step(as_keras_batch(batch)))):
            self.writer.add(RESULTS, lambda batch: flat_logs(model.get_metrics_result()))
            self.writer.add(RESET, lambda batch: model.reset_metrics() or {})

    def loss(self, task: Task, usual_samples: int) -> None:
        def sums_and_weights(batch: Specs) -> dict[str, Any]:
            losses = losses_of(task, batch, False, usual_samples)
            return {"parts": losses.parts, "terms": losses.terms}

        if (trace := self._scoring(LOSS, sums_and_weights)) is None:
            return
        metrics = {
            name: metric
            for name, metric in task.metrics.items()
            if any(self.writer.uses(trace, stored(variable)) for variable in metric.variables)
        }

        def reset(batch: Specs) -> dict[str, Any]:
            for metric in metrics.values():
                metric.reset_state()
            return {}

        self.writer.index["metrics"] = list(metrics)
        self.writer.add(RESULTS, lambda batch: {name: metric.result() for name, metric in metrics.items()})
        self.writer.add(RESET, reset)

    def kept(self, further: Files) -> Kept:
        return Kept(further | self.writer.files(), self.writer.digest(*sorted(self.writer.digests)))
