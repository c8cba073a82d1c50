"""Loss and metrics over a whole data set, spread over the ranks and exact for uneven shards."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from hvdtrain.cluster.cluster import Cluster
from hvdtrain.data.feeds import PassFeed
from hvdtrain.data.selection import nest
from hvdtrain.engine.compiled import Compiled, batch_specs
from hvdtrain.engine.forward import forward
from hvdtrain.engine.task import Task


def _scalars(name: str, result: Any) -> Iterator[tuple[str, float]]:
    if isinstance(result, dict):
        for key, value in result.items():
            yield from _scalars(f"{name}_{key}", value)
    elif (values := np.ravel(result)).size == 1:
        yield name, float(values[0])
    else:
        yield from ((f"{name}_{index}", float(value)) for index, value in enumerate(values))


class Evaluator:
    def __init__(self, task: Task, feed: PassFeed, cluster: Cluster) -> None:
        self._task, self._cluster, self._fields = task, cluster, feed.loader.fields
        self.feed, self.samples = feed, len(feed.loader.dataset)
        self._batches, self._batches_per_pass = feed.repeat_share()
        # Metrics may make their variables on the first update, which must not be a stateless one.
        Compiled(lambda *values: task.loss(self._nested(values), False)[0], batch_specs(self._fields, None))
        self._variables = [variable for metric in task.metrics.values() for variable in metric.variables]
        self._sums = Compiled(self._batch_sums, batch_specs(self._fields, None))

    def _nested(self, values: tuple[tf.Tensor, ...]) -> dict[str, Any]:
        return nest(dict(zip(self._fields, values, strict=True)))

    def _batch_sums(self, *values: tf.Tensor) -> tf.Tensor:
        seed = tf.constant([self.feed.loader.seed >> 2, 0], tf.int64)
        done = forward(self._task, self._nested(values), seed, training=False, zeroed=self._variables)
        self._names = list(done.pairs)
        assigned = {id(variable) for variable in done.assigned}
        self._updated = [
            name
            for name, metric in self._task.metrics.items()
            if any(id(variable) in assigned for variable in metric.variables)
        ]
        pieces = [tf.shape(values[0])[0], *(part for pair in done.pairs.values() for part in pair)]
        pieces += [done.scope.get_current_value(variable) for variable in self._variables]
        return tf.concat([tf.reshape(tf.cast(piece, tf.float64), [-1]) for piece in pieces], axis=0)

    def _scores(self, sums: np.ndarray) -> dict[str, float]:
        sizes = [1, 2 * len(self._names), *(math.prod(variable.shape) for variable in self._variables)]
        _, pairs, *states = np.split(sums, np.cumsum(sizes)[:-1])
        scores = {
            name: float(total / weight) if weight else math.nan
            for name, (total, weight) in zip(self._names, pairs.reshape(-1, 2), strict=True)
        }
        for variable, state in zip(self._variables, states, strict=True):
            variable.assign(state.reshape(variable.shape).astype(variable.dtype))
        for name in self._updated:
            scores.update(_scalars(name, self._task.metrics[name].result()))
        return scores

    def score_names(self) -> list[str]:
        return list(self._scores(np.ones(self._sums.concrete.output_shapes[0])))

    def __call__(self) -> dict[str, float]:
        """The loss, its named terms, the metrics, and the number of samples that were seen."""
        sums = np.zeros(self._sums.concrete.output_shapes[0])
        for _ in range(self._batches_per_pass):
            batch = next(self._batches)
            sums += self._sums(*(batch[key] for key in self._fields)).numpy()
            self._cluster.tick()
        sums = self._cluster.sum(sums)
        return self._scores(sums) | {"samples": int(sums[0])}

    def close(self) -> None:
        self._batches.close()
