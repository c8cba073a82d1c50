"""Keras's `evaluate` over the ranks. Each batch stays whole, so it is scored just as in one process."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, Literal

import keras
import numpy as np
import tensorflow as tf

from hvdtrain.cluster.cluster import Cluster
from hvdtrain.errors import InputError
from hvdtrain.fitting.batch import OpenSignature, samples_of
from hvdtrain.fitting.discovery import overrides
from hvdtrain.fitting.inputs.base import Input, Span, digest
from hvdtrain.fitting.own_evaluate import OwnEvaluate
from hvdtrain.fitting.tracing import SEED_SPEC, Seeds, as_python, compiled_unless_eager, flat_logs
from hvdtrain.formats.source import Rows
from hvdtrain.train.callbacks.caller import Caller
from hvdtrain.train.callbacks.logs import with_arrays
from hvdtrain.train.scoring.evaluation import flat_scores
from hvdtrain.train.step.step import model_seed
from hvdtrain.train.step.unused_settings import is_stateful
from hvdtrain.train.task import Task
from hvdtrain.upstream.keras_internals import (
    all_layers,
    compiled_metrics,
    is_metric_variable,
    is_seed_variable,
    metric_direction,
    stored,
)
from hvdtrain.upstream.tensorflow_internals import Compiled


def _digest_seed(rows: Rows) -> int:
    return digest([array.flat[:64] for array in rows.values()])


def logs_of_pass(model: keras.Model, last_logs: dict[str, Any]) -> dict[str, Any]:
    """Keras's rule: the metrics' results if the step logs just those, and otherwise its last logs."""
    results = flat_logs(model.get_metrics_result())
    return as_python(results) if results.keys() == last_logs.keys() else last_logs


class KerasEvaluator:
    """`place` is saved with the run. With a `caller`, callbacks hear of each batch if they want to."""

    def __init__(
        self,
        task: Task,
        data: Input,
        steps: int | None,
        place: dict[str, Any],
        cluster: Cluster,
        caller: Caller | None = None,
        own_evaluate: OwnEvaluate | None = None,
    ) -> None:
        self._model = model = task.model
        self._data = data
        self._steps = steps
        self._place = place
        self._own_evaluate = own_evaluate
        self._cluster = cluster
        self._caller = caller if caller and caller.wants_test_batches else None
        first_size = samples_of(data.layout.example)
        self._signature = OpenSignature(data.layout, [first_size])
        self._functions: dict[Any, Callable[..., Any]] = {}
        self._seeds = Seeds(task, [], 0, cluster.rank)
        usual = self._function_for(self._signature.usual_key(first_size))
        found = usual.variables() if isinstance(usual, Compiled) else []
        if self._seeds.lacks_any(seeds := list(filter(is_seed_variable, found))):
            self._seeds, self._functions = Seeds(task, seeds, 0, cluster.rank), {}
        metrics = [*map(stored, model.metrics_variables), *filter(is_metric_variable, found)]
        self._metrics = list({id(variable): variable for variable in metrics}.values())
        self._example_logs = usual.concrete.structured_outputs if isinstance(usual, Compiled) else None
        self._takers: int | None = None

    def _function_for(self, key: Any) -> Callable[..., Any]:
        def step(seed: tf.Tensor, *values: tf.Tensor) -> dict[str, tf.Tensor]:
            with self._seeds.from_seed(seed):
                return flat_logs(self._model.test_step(self._signature.as_batch(values)))

        if key not in self._functions:
            specs = [SEED_SPEC, *self._signature.specs(key)]
            self._functions[key] = compiled_unless_eager(step, specs, self._model)
        return self._functions[key]

    def _test(self, rows: Rows) -> dict[str, tf.Tensor]:
        arguments = self._signature.as_arguments(rows)
        self._samples += len(arguments[0])
        self._cluster.tick()
        # By the batch's content, which is the same whichever rank gets it.
        seed = model_seed(_digest_seed(rows), 0, 0)
        return self._function_for(self._signature.shape_key(arguments))(seed, *arguments)

    def _state(self) -> np.ndarray:
        return np.concatenate([np.zeros(0), *(np.ravel(variable) for variable in self._metrics)])

    def _set_state(self, state: np.ndarray) -> None:
        for variable in self._metrics:
            own, state = np.split(state, [variable.shape.num_elements()])
            variable.assign(own.reshape(variable.shape).astype(variable.dtype.as_numpy_dtype))

    def _metrics_add_up(self) -> bool:
        """Whether a batch moves their state as far the second time. It does not move a maximum."""
        model = self._model
        if all(
            type(metric).__module__.startswith("keras")
            for metric in [*model.metrics, *compiled_metrics(model)]
        ):
            return True
        states = [self._state()]
        for _ in range(2):
            self._test(self._data.layout.rows(self._data.layout.example))
            states.append(self._state())
        self._set_state(states[0])
        return np.allclose(states[1] - states[0], states[2] - states[1], rtol=1e-3, equal_nan=True)

    def _count_takers(self) -> int:
        cluster = self._cluster
        if cluster.size == 1:
            return 1
        has_state = any(map(is_stateful, all_layers(self._model)))
        needs_one = self._caller or has_state or not all(cluster.gather(self._metrics_add_up()))
        if needs_one and self._data.parts > 1:
            raise InputError(
                "validation_data: a metric that does not add up, a stateful layer or a callback for each "
                "test batch needs one rank to see all batches. Pass the data whole, not as Sharded."
            )
        return 1 if needs_one else cluster.size

    def _span(self) -> Span:
        done = self._place.get("done", 0)
        if self._data.can_restart:
            return Span(done, done, 0, self._steps)
        return Span(done, 0, done * (self._steps or 0), self._steps)

    def _dealt_out(self, batches: Iterator[Rows]) -> dict[str, Any] | None:
        """Rank 0 takes the last batch after all states are added up, so that its logs are global."""
        cluster, start = self._cluster, self._state()
        held = next(batches, None) if cluster.rank == 0 else None
        for rows in batches:
            if held is None:
                self._test(rows)
            else:
                self._test(held)
                held = rows
        if cluster.size > 1:
            self._set_state(start + cluster.sum(self._state() - start))
        return None if held is None else as_python(self._test(held))

    def _with_callbacks(self, batches: Iterator[Rows], caller: Caller) -> dict[str, Any] | None:
        cluster, logs = self._cluster, None
        self._model.stop_evaluating = False
        for index in itertools.count():
            rows = None if self._model.stop_evaluating else next(batches, None)
            if not cluster.broadcast(rows is not None):
                break
            caller.call("on_test_batch_begin", index)
            logs = cluster.broadcast(rows and as_python(self._test(rows)))
            caller.call("on_test_batch_end", index, logs=with_arrays(logs))
        return logs

    def __call__(self) -> dict[str, Any]:
        return self._own_evaluate.around(self._evaluate) if self._own_evaluate else self._evaluate()

    def _evaluate(self) -> dict[str, Any]:
        """Keras's logs, and the number of samples. Afterwards the metrics hold the training's again."""
        cluster, model = self._cluster, self._model
        training_state = self._state()
        model.reset_metrics()
        self._samples = 0
        self._takers = self._takers or self._count_takers()
        self._samples = 0
        span = self._span()
        batches = self._data.dealt(span, self._takers)
        logs = self._with_callbacks(batches, self._caller) if self._caller else self._dealt_out(batches)
        logs = cluster.broadcast(None if logs is None else logs_of_pass(model, logs))
        if logs is None:
            raise InputError("validation_data gives no more batches. Let its generator loop for ever.")
        self._data.end_epoch(span)
        self._place["done"] = span.epoch + 1
        self._set_state(training_state)
        return logs | {"samples": int(cluster.sum(self._samples))}

    def end_fit(self) -> None:
        self._data.end_fit(self._span())

    def score_names(self) -> list[str]:
        logs = self._example_logs
        if logs is None:  # An eager step cannot be looked into.
            logs = {"loss": tf.zeros([])}
            with suppress(Exception):
                logs = flat_logs(self._model.get_metrics_result())
            if overrides(self._model, "test_step"):
                return [name for name in logs if name == "loss"]
        return list(
            flat_scores(
                {name: np.zeros([size or 1 for size in value.shape or ()]) for name, value in logs.items()}
            )
        )

    def direction_of(self, score: str) -> Literal["min", "max"] | None:
        directions = {metric.name: metric_direction(metric) for metric in compiled_metrics(self._model)}
        if score == "loss" or directions.get(score) == "down":
            return "min"
        return "max" if directions.get(score) == "up" else None
