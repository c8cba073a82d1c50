"""Finding a pattern as its last op is traced, and handing on a kernel's result in the place of that op's.

The pattern's own ops stay. They are dropped if nothing else reads them, and otherwise they still give their
values and gradients. So a kernel need not know what the code goes on to do.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from hvdtrain.kernels.library import OP_TYPE, is_served
from hvdtrain.upstream.tensorflow_tracing import (
    differentiation_within,
    is_among_first,
    op_count,
    recording_changes_reported,
    results_passed_through,
)

_MOST_ANCESTORS = 100


class Lookback:
    """One attempt to match a pattern."""

    def __init__(self, settled_ops: int) -> None:
        self._settled_ops = settled_ops
        self.passed: list[tf.Operation] = []

    def through(self, tensor: tf.Tensor, *types: str) -> tf.Operation | None:
        """Returns the op that made the tensor, and notes it as passed.

        It returns None unless the op is of one of these types and no tape has started or stopped since.
        """
        if tensor.op.type not in types or is_among_first(tensor.op, self._settled_ops):
            return None
        self.passed.append(tensor.op)
        return tensor.op

    def through_kernel(self, tensor: tf.Tensor, kernel: str) -> tf.Operation | None:
        is_that = tensor.op.type == OP_TYPE and tensor.op.get_attr("kernel") == kernel.encode()
        return self.through(tensor, OP_TYPE) if is_that else None

    def before_transpose(self, tensor: tf.Tensor) -> tuple[tf.Tensor, list[int]]:
        """Returns the tensor before its transpose and the order of the axes, or else the tensor as it is."""
        op = self.through(tensor, "Transpose")
        if op and (order := tf.get_static_value(op.inputs[1])) is not None:
            return op.inputs[0], order.tolist()
        return tensor, list(range(tensor.shape.rank or 0))

    def needs_no_gradient(self, tensor: tf.Tensor) -> bool:
        """Returns whether no variable has a gradient through a tensor, whose sources then count as passed."""
        found = _ancestors(tensor, _may_pass_gradients)
        if found is None or any(given.dtype == tf.resource for op in found for given in op.inputs):
            return False
        self.passed += found
        return True

    def as_float32(self, weights: tf.Tensor) -> tf.Tensor:
        """Returns the weights in float32, from before their cast where there is one.

        The kernels round weights as they read them, which spares a cast each way.
        """
        if weights.dtype == tf.float32:
            return weights
        if (op := self.through(weights, "Cast")) and op.inputs[0].dtype == tf.float32:
            return op.inputs[0]
        if op := self.through(weights, "Reshape"):
            return tf.reshape(self.as_float32(op.inputs[0]), op.inputs[1])
        return tf.cast(weights, tf.float32)


Pattern = Callable[[Lookback, tf.Operation], tf.Tensor | None]


def _may_pass_gradients(op: tf.Operation) -> bool:
    is_discrete = all(output.dtype.is_integer or output.dtype.is_bool for output in op.outputs)
    return not is_discrete and op.type != "StopGradient"


def _ancestors(tensor: tf.Tensor, goes_on: Callable[[tf.Operation], bool]) -> list[tf.Operation] | None:
    """Returns the ops that a tensor comes from, as far as `goes_on` allows, or None if they are many."""
    found = [tensor.op]
    for op in found:
        if len(found) > _MOST_ANCESTORS:
            return None
        if goes_on(op):
            found += {given.op for given in op.inputs}.difference(found)
    return found


def is_of_weights(tensor: tf.Tensor) -> bool:
    """Returns whether a tensor comes from variables and constants alone, and so is alike for all samples."""
    found = _ancestors(tensor, lambda op: op.type != "ReadVariableOp")
    return found is not None and all(op.inputs or op.type == "Const" for op in found)


def number_in(tensor: tf.Tensor) -> float | None:
    """Returns a tensor's value if it is one constant number, and otherwise None."""
    value = tf.get_static_value(tensor) if tensor.shape.rank == 0 else None
    return None if value is None else float(value)


def both_orders(op: tf.Operation) -> Sequence[tuple[tf.Tensor, tf.Tensor]]:
    """Returns the op's two inputs, and then the same the other way round if their order does not matter."""
    first, second = op.inputs
    return [(first, second), (second, first)] if op.type in ("AddV2", "Mul") else [(first, second)]


class _Matcher:
    def __init__(self, patterns: Mapping[str, Sequence[Pattern]]) -> None:
        self._patterns = patterns
        self._graph = tf.compat.v1.get_default_graph()
        self._settled_ops = 0
        self._bypassed: set[tf.Operation] = set()
        self._is_idle = False

    def settle(self) -> None:
        self._settled_ops = op_count(self._graph)

    @contextmanager
    def _idle(self) -> Iterator[None]:
        was_idle, self._is_idle = self._is_idle, True
        try:
            yield
        finally:
            self._is_idle = was_idle

    def differentiating(self, sources: list[Any]) -> Any:
        if any(tf.is_symbolic_tensor(source) and source.op in self._bypassed for source in sources):
            raise LookupError("A kernel has no gradient for a tensor within its pattern.")
        return self._idle()

    def best_for(self, result: Any) -> Any:
        """Returns a kernel's result for the first pattern that ends in this tensor, or else the tensor.

        A function inside the graph may be kept, exported or given to XLA, so it stays plain.
        """
        if self._is_idle or not (tf.is_symbolic_tensor(result) and result.graph is self._graph):
            return result
        for pattern in self._patterns.get(result.op.type, ()) if is_served(result) else ():
            back = Lookback(self._settled_ops)
            with self._idle():
                found = pattern(back, result.op)
            if found is not None:
                self._bypassed.update(back.passed)
                found.set_shape(result.shape)
                return found
        return result


@contextmanager
def patterns_replaced(patterns: Mapping[str, Sequence[Pattern]]) -> Iterator[None]:
    """Replaces the patterns in the graph that is being traced. The keys are the types of their last ops."""
    matcher = _Matcher(patterns)
    with (
        results_passed_through(patterns, matcher.best_for),
        recording_changes_reported(matcher.settle),
        differentiation_within(matcher.differentiating),
    ):
        yield
