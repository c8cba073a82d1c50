"""Sums a rank's own gradients between two updates, for `backward_passes_per_step`."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from .collectives import as_tf
from .reduction import Gradient, divide


class Accumulator:
    """Holds the sum of each variable's gradients, and counts the passes since the last update.

    Its variables are not among the optimizer's, so that a saved model loads in plain Keras.
    """

    def __init__(self, passes: int, averages: bool) -> None:
        self.passes = passes
        self._averages = averages
        self._sums: dict[Any, tf.Variable] = {}
        with tf.init_scope():
            self.counter = tf.Variable(0, dtype=tf.int64, trainable=False)

    def _sum_for(self, variable: Any) -> tf.Variable:
        variable = as_tf(variable)
        if variable.ref() not in self._sums:
            with tf.init_scope():
                zeros = tf.zeros(variable.shape, variable.dtype)
                self._sums[variable.ref()] = tf.Variable(zeros, trainable=False)
        return self._sums[variable.ref()]

    def add(self, gradients: Sequence[Gradient], variables: Sequence[Any]) -> tf.Tensor:
        """Adds the gradients to the sums, and returns whether this pass was the last before an update."""
        for gradient, variable in zip(gradients, variables, strict=True):
            if isinstance(gradient, tf.IndexedSlices):
                self._sum_for(variable).scatter_add(gradient)
            elif gradient is not None:
                self._sum_for(variable).assign_add(gradient)
        return tf.equal(self.counter.assign_add(1), self.passes)

    def take(self, variables: Sequence[Any]) -> list[Gradient]:
        """Returns the sums or means of the gradients so far, and starts again from zero."""
        totals: list[Gradient] = []
        for variable in variables:
            held = self._sums.get(as_tf(variable).ref())
            if held is None:
                totals.append(None)
            else:
                totals.append(divide(held, self.passes) if self._averages else held.read_value())
        self.clear()
        return totals

    def clear(self) -> None:
        self.counter.assign(0)
        for held in self._sums.values():
            held.assign(tf.zeros(held.shape, held.dtype))
