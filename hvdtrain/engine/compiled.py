"""Compiled functions that are cheap to call."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from hvdtrain.data.source import Field


def as_tensor(value: Any) -> tf.Tensor:
    """Unlike tf.constant, it shares an aligned array's memory instead of copying it."""
    return tf.__internal__.EagerTensor(value, "") if isinstance(value, np.ndarray) else value


class Compiled:
    """A function of tensors, traced once. It skips tf.function's argument matching, which costs as much
    as a small model's whole step."""

    def __init__(
        self, function: Callable[..., Any], specs: Sequence[tf.TensorSpec], xla: bool = False
    ) -> None:
        self.concrete = tf.function(function, jit_compile=xla, autograph=False).get_concrete_function(*specs)
        self._captured = self.concrete.captured_inputs

    def __call__(self, *arguments: Any) -> Any:
        return self.concrete._call_flat([*map(as_tensor, arguments)], self._captured)

    def op_types(self) -> set[str]:
        """The kinds of op in the graph and in the functions that it calls."""
        graph = self.concrete.graph.as_graph_def()
        nodes: Iterable[Any] = (
            *graph.node,
            *(node for called in graph.library.function for node in called.node_def),
        )
        return {node.op for node in nodes}


def batch_specs(fields: Mapping[str, Field], size: int | None) -> list[tf.TensorSpec]:
    return [tf.TensorSpec((size, *found.shape), found.dtype) for found in fields.values()]
