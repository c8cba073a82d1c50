"""Loss and metrics over a whole data set, spread over the ranks and exact for uneven shards."""

import math
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import tensorflow as tf

from hvdtrain.cluster.cluster import Cluster
from hvdtrain.data.feeding.dataset_feeds import PassFeed
from hvdtrain.train.step.batch_signature import BatchSignature, guard_with
from hvdtrain.train.step.forward import forward
from hvdtrain.train.step.objective import Pair
from hvdtrain.train.task import Task
from hvdtrain.upstream.keras_internals import metric_direction
from hvdtrain.upstream.tensorflow_internals import Compiled


class _Sums(NamedTuple):
    """Everything that adds up over batches and ranks."""

    samples: Any
    parts: list[Pair]  # Of the loss.
    terms: dict[str, Pair]
    metric_states: dict[str, list[Any]]  # Of the metrics that the loss updates.


def _scalars(name: str, result: Any) -> Iterator[tuple[str, float]]:
    """A metric's result may be a dict or an array."""
    if isinstance(result, dict):
        for key, value in result.items():
            yield from _scalars(f"{name}_{key}", value)
        return
    values = np.ravel(result)
    if values.size == 1:
        yield name, float(values[0])
    else:
        for index, value in enumerate(values):
            yield f"{name}_{index}", float(value)


def flat_scores(scores: Mapping[str, Any]) -> dict[str, Any]:
    """With one number under each name."""
    flat: dict[str, Any] = {}
    for name, value in scores.items():
        flat |= {name: value} if isinstance(value, int | float) else dict(_scalars(name, value))
    return flat


class Scorer(Protocol):
    """What hooks need of an evaluation. Every rank calls it."""

    def score_names(self) -> list[str]: ...

    def direction_of(self, score: str) -> Literal["min", "max"] | None: ...

    def __call__(self) -> dict[str, Any]: ...


class Evaluator:
    def __init__(self, task: Task, feed: PassFeed, cluster: Cluster, batch_size: int) -> None:
        self.feed = feed
        # A loss that is a sum over the batch is scaled to a batch of the training's size.
        self._global_samples = min(batch_size, len(feed.loader.dataset))
        self._task = task
        self._cluster = cluster
        self._signature = signature = BatchSignature(feed.loader.fields)
        self._batches, self._batches_per_pass = feed.repeat_share()
        specs = signature.specs(None)
        # Metrics may make their variables on the first update, which must not be a stateless one.
        Compiled(lambda *values: task.loss(signature.as_batch(values), False)[0], specs)
        traced = Compiled(self._batch_sums, specs).concrete
        self._structure: _Sums = traced.structured_outputs
        self._flat_sums = Compiled(lambda *values: _flatten(traced(*values)), specs)
        (self._size,) = self._flat_sums.concrete.output_shapes
        guard_with(task, feed.loader)

    def _batch_sums(self, *values: tf.Tensor) -> _Sums:
        metrics = self._task.metrics
        variables = [variable for metric in metrics.values() for variable in metric.variables]
        seed = tf.constant([self.feed.loader.seed >> 2, 0], tf.int64)
        batch = self._signature.as_batch(values)
        result = forward(self._task, batch, seed, False, self._global_samples, variables)
        states = {}
        for name, metric in metrics.items():
            if any(id(variable) in result.scope.assigned for variable in metric.variables):
                states[name] = [
                    tf.ensure_shape(result.scope.get_current_value(variable), variable.shape)
                    for variable in metric.variables
                ]
        return _Sums(tf.shape(values[0])[0], result.parts, result.terms, states)

    def _scores(self, sums: _Sums) -> dict[str, float]:
        means = [float(total / weight) for total, weight in sums.parts if weight]
        scores = {"loss": sum(means) if means else math.nan}
        for name, (total, weight) in sums.terms.items():
            scores[name] = float(total / weight) if weight else math.nan
        for name, state in sums.metric_states.items():
            metric = self._task.metrics[name]
            for variable, value in zip(metric.variables, state, strict=True):
                variable.assign(value.astype(variable.dtype))
            scores.update(_scalars(name, metric.result()))
        return scores

    def score_names(self) -> list[str]:
        with warnings.catch_warnings(action="ignore"):  # A metric may object to these made-up sums.
            return list(self._scores(_unflatten(np.ones(self._size), self._structure)))

    def try_batch(self) -> None:
        samples = np.arange(min(self.feed.size, len(self.feed.loader.dataset)))
        self._flat_sums(*self._signature.as_arguments(self.feed.loader.read(samples)))

    def direction_of(self, score: str) -> Literal["min", "max"] | None:
        """Which way a score is better, where the loss or the metric says so. Names alone prove nothing."""
        if score == "loss" or (score in self._structure.terms and score.endswith("_loss")):
            return "min"
        # A metric with several results logs them under its name and a suffix.
        owners = [name for name in self._structure.metric_states if f"{score}_".startswith(f"{name}_")]
        direction = metric_direction(self._task.metrics[max(owners, key=len)]) if owners else None
        if direction is None:
            return None
        return "max" if direction == "up" else "min"

    def __call__(self) -> dict[str, float]:
        """The loss, its named terms, the metrics, and the number of samples that were seen."""
        own = np.zeros(self._size)
        for _ in range(self._batches_per_pass):
            own += self._flat_sums(*self._signature.as_arguments(next(self._batches))).numpy()
            self._cluster.tick()
        sums = _unflatten(self._cluster.sum(own), self._structure)
        return self._scores(sums) | {"samples": int(sums.samples)}

    def close(self) -> None:
        self._batches.close()


def _flatten(sums: _Sums) -> tf.Tensor:
    return tf.concat([tf.reshape(tf.cast(leaf, tf.float64), [-1]) for leaf in tf.nest.flatten(sums)], axis=0)


def _unflatten(flat: np.ndarray, structure: _Sums) -> _Sums:
    shapes = [tuple(leaf.shape or ()) for leaf in tf.nest.flatten(structure)]
    ends = np.cumsum([math.prod(shape) for shape in shapes])
    leaves = [piece.reshape(shape) for piece, shape in zip(np.split(flat, ends[:-1]), shapes, strict=True)]
    return tf.nest.pack_sequence_as(structure, leaves)
