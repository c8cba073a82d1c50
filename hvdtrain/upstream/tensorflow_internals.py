"""The private parts of TensorFlow that we rely on. tests/upstream/test_internals.py holds their contracts."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework import ops
from tensorflow.python.ops import resource_variable_ops


def as_tensor(value: Any) -> tf.Tensor:
    """Unlike tf.constant, it shares an aligned array's memory instead of copying it."""
    if isinstance(value, np.ndarray):
        return tf.__internal__.EagerTensor(value, "")
    return value


def on_host(values: Any) -> np.ndarray:
    """Unlike `numpy()`, it shares the memory of a tensor on the CPU."""
    if isinstance(values, np.ndarray) or "CPU" not in values.device or values.dtype == tf.bfloat16:
        return np.asarray(values)
    return np.asarray(memoryview(values))


class Compiled:
    """A function of tensors, traced once.

    It skips tf.function's argument matching, which costs as much as a small model's whole step.
    """

    def __init__(
        self, function: Callable[..., Any], specs: Sequence[tf.TensorSpec], xla: bool = False
    ) -> None:
        self.concrete = tf.function(function, jit_compile=xla, autograph=False).get_concrete_function(*specs)
        self._captured = self.concrete.captured_inputs

    def __call__(self, *arguments: Any) -> Any:
        return self.concrete._call_flat([as_tensor(value) for value in arguments], self._captured)

    def op_types(self) -> set[str]:
        """The kinds of op in the graph and in the functions that it calls."""
        graph = self.concrete.graph.as_graph_def()
        kinds = {node.op for node in graph.node}
        for called in graph.library.function:
            kinds.update(node.op for node in called.node_def)
        return kinds

    def variables(self) -> list[tf.Variable]:
        """In the order of their first use. TensorFlow's own list differs from process to process."""
        by_handle = {id(variable.handle): variable for variable in self.concrete.variables}
        return [by_handle[id(handle)] for handle in self._captured if id(handle) in by_handle]


TracedFunction = tf.__internal__.function.Function  # The class of what `tf.function` returns.


def untraced_copy(function: Any) -> Any:
    """A `tf.function` of the same code, without the traces that it has cached, and without XLA."""
    return tf.function(function.python_function, function.input_signature, function._autograph)


def variable_outside_trace(**arguments: Any) -> tf.Variable:
    """Makes a variable of what a variable creator is given, without `tf.function` hearing of it."""
    with tf.init_scope():
        return resource_variable_ops.default_variable_creator_v2(**arguments)


@contextmanager
def differentiations_of(op_type: str) -> Iterator[list[tf.Operation]]:
    """A context whose list gets each op of this type that a gradient is taken through."""
    entry, found = ops._gradient_registry._registry[op_type], []
    gradient = entry["type"]

    def noted(op: tf.Operation, *upstream: tf.Tensor) -> Any:
        found.append(op)
        return gradient(op, *upstream)

    entry["type"] = noted
    try:
        yield found
    finally:
        entry["type"] = gradient


def is_in_control_flow() -> bool:
    """Whether this is being traced into the body of a loop or a branch."""
    graph = tf.compat.v1.get_default_graph()
    while graph is not None:
        if getattr(graph, "is_control_flow_graph", False):
            return True
        graph = getattr(graph, "outer_graph", None)
    return False


def global_seed() -> int:
    """What `tf.random.set_seed` or `keras.utils.set_random_seed` was last given, or 0."""
    return context.global_seed() or 0


def source_of_op_seeds() -> random.Random | None:
    """Each eager draw of `tf.random` without a seed takes one from it. A global seed makes it."""
    return None if context.global_seed() is None else context.context()._rng


def listed_variable_key(list_name: str, index: int) -> str:
    """Where tf.train.Checkpoint stores an item of a list of variables."""
    return f"{list_name}/{index}/.ATTRIBUTES/VARIABLE_VALUE"
