"""The sums over ranks inside a user's `train_step`: of gradients, of metrics, and of what else it assigns."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import keras
import tensorflow as tf

from hvdtrain.cluster.cluster import Cluster
from hvdtrain.fitting.discovery import Findings
from hvdtrain.train.updaters.layout import dense, flattened, shaped_like
from hvdtrain.upstream.keras_internals import stored, weights_of
from hvdtrain.upstream.patching import wrapped, wrapped_in_subclasses
from hvdtrain.upstream.tensorflow_internals import is_in_loop, is_under_tape


def _is_variable(value: Any) -> bool:
    return isinstance(value, keras.Variable | tf.Variable)


class Exchange:
    """Its collectives are ops of the step, in the order in which the user's code comes to them."""

    def __init__(self, findings: Findings, dtype: tf.DType, cluster: Cluster) -> None:
        self.seconds = tf.Variable(0, dtype=tf.float64, trainable=False)  # Spent in them during this step.
        self._dtype = dtype
        self._cluster = cluster
        self._edits_gradients = findings.edits_gradients
        self._by_rows = findings.by_rows
        self._metrics = findings.metrics
        self._has_unshared_updates = False
        # The metrics' state as all ranks last shared it.
        self._shared = tf.Variable(self._metric_state(), trainable=False)

    def sum(self, own: tf.Tensor) -> tf.Tensor:
        """A rank without samples takes part with zeros."""
        own = tf.math.multiply_no_nan(own, tf.cast(self._counts, own.dtype))
        return self.sum_of_all(own)

    def sum_of_all(self, own: tf.Tensor) -> tf.Tensor:
        if self._cluster.size == 1:
            return own
        self._sums += 1
        with tf.control_dependencies([own]):
            began = tf.timestamp()
        with tf.control_dependencies([began]):
            total = self._cluster.backend.sum_in_graph(own, f"train_step_sum_{self._sums}")
        with tf.control_dependencies([total]):
            self.seconds.assign_add(tf.timestamp() - began)
        return total

    def _all_rows(self, gradient: tf.IndexedSlices) -> tf.IndexedSlices:
        """Of all ranks, end to end: each puts its own among zeros."""
        cluster = self._cluster
        own_count = tf.size(gradient.indices) * tf.cast(self._counts, tf.int32)
        counts = self.sum_of_all(tf.one_hot(cluster.rank, cluster.size, own_count, 0))
        around = [tf.reduce_sum(counts[: cluster.rank]), tf.reduce_sum(counts[cluster.rank + 1 :])]
        numbers = tf.pad(tf.cast(gradient.indices[:own_count], tf.int64), [around])
        values = tf.cast(gradient.values[:own_count], self._dtype) * self._share
        values = tf.pad(values, [around] + [[0, 0]] * (values.shape.rank - 1))
        all_values = tf.cast(self.sum_of_all(values), gradient.dtype)
        return tf.IndexedSlices(all_values, self.sum_of_all(numbers), tf.cast(gradient.dense_shape, tf.int64))

    def _averaged(
        self, gradients: Sequence[Any], weights: Sequence[Any], rows_are_global: bool = False
    ) -> list[Any]:
        """By samples. Those that are None stay so."""
        averaged = list(gradients)
        tensors = {}
        for place, (gradient, weight) in enumerate(zip(gradients, weights, strict=True)):
            if isinstance(gradient, tf.IndexedSlices) and id(stored(weight)) in self._by_rows:
                averaged[place] = gradient if rows_are_global else self._all_rows(gradient)
            elif gradient is not None:
                tensors[place] = tf.ensure_shape(dense(gradient, weight), weight.shape)
        if tensors:
            own = tf.math.multiply_no_nan(flattened(list(tensors.values()), self._dtype), self._share)
            for place, mean in zip(
                tensors, shaped_like(self.sum_of_all(own), list(tensors.values())), strict=True
            ):
                averaged[place] = tf.cast(mean, tensors[place].dtype)
        return averaged

    def _apply(
        self,
        original: Callable[..., Any],
        optimizer: keras.Optimizer,
        grads: Any,
        trainable_variables: Any = None,
    ) -> Any:
        weights = list(weights_of(optimizer) if trainable_variables is None else trainable_variables)
        return original(optimizer, self._averaged(list(grads), weights, self._edits_gradients), weights)

    def _gradient(
        self, original: Callable[..., Any], tape: Any, target: Any, sources: Any, *more: Any, **keywords: Any
    ) -> Any:
        """Where the user clips or scales gradients, those must already be the whole batch's."""
        gradients = original(tape, target, sources, *more, **keywords)
        weights = tf.nest.flatten(sources)
        # Not one of many, as for each sample, nor one that is itself to be differentiated.
        if not all(map(_is_variable, weights)) or is_in_loop() or is_under_tape():
            return gradients
        return tf.nest.pack_sequence_as(gradients, self._averaged(tf.nest.flatten(gradients), weights))

    def _metric_state(self) -> tf.Tensor:
        return flattened([*self._metrics, tf.zeros([0])], tf.float64)

    def _share_metrics(self) -> None:
        if not self._has_unshared_updates:
            return
        self._has_unshared_updates = False
        state = self._shared + self.sum(self._metric_state() - self._shared)
        for variable, value in zip(self._metrics, shaped_like(state, self._metrics), strict=True):
            variable.assign(tf.cast(value, variable.dtype))
        self._shared.assign(self._metric_state())

    def _update_state(self, original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        result = original(*arguments, **keywords)
        self._has_unshared_updates = True
        return result

    def _reset_state(self, original: Callable[..., Any], metric: keras.Metric) -> None:
        self._share_metrics()
        original(metric)
        self._shared.assign(self._metric_state())

    def _result(self, original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        self._share_metrics()
        return original(*arguments, **keywords)

    @contextmanager
    def during_step(self, counts: tf.Tensor, share: tf.Tensor) -> Iterator[None]:
        """`counts` is 0 on a rank without samples, and otherwise 1. `share` is its part of the batch."""
        self._counts, self._share = counts, share
        self._sums = 0
        self._has_unshared_updates = False
        if self._cluster.size == 1:
            yield
            return
        self.seconds.assign(0)
        self._shared.assign(self._metric_state())
        with ExitStack() as patches:
            patches.enter_context(wrapped_in_subclasses(keras.Optimizer, "apply", self._apply))
            patches.enter_context(wrapped_in_subclasses(keras.Metric, "update_state", self._update_state))
            patches.enter_context(wrapped_in_subclasses(keras.Metric, "reset_state", self._reset_state))
            patches.enter_context(wrapped_in_subclasses(keras.Metric, "result", self._result))
            if self._edits_gradients:
                patches.enter_context(wrapped(tf.GradientTape, "gradient", self._gradient))
            yield
        self._share_metrics()
