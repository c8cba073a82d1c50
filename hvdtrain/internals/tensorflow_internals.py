"""The private parts of TensorFlow that we rely on. tests/test_internals.py holds their contracts."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf


def as_tensor(value: Any) -> tf.Tensor:
    """Unlike tf.constant, it shares an aligned array's memory instead of copying it."""
    if isinstance(value, np.ndarray):
        return tf.__internal__.EagerTensor(value, "")
    return value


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


def listed_variable_key(list_name: str, index: int) -> str:
    """Where tf.train.Checkpoint stores an item of a list of variables."""
    return f"{list_name}/{index}/.ATTRIBUTES/VARIABLE_VALUE"
