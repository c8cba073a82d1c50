"""Finding patterns in a traced graph, and putting other tensors in their place."""

from collections import defaultdict
from typing import Any, TypeVar

import tensorflow as tf

from hvdtrain.kernels.library import is_served
from hvdtrain.upstream.tensorflow_graphs import has_effects, reroute

T = TypeVar("T")

SUMS = ("AddV2", "Add", "AddN")
RESHAPES = ("Reshape", "Squeeze", "ExpandDims")


def is_known(*tensors: tf.Tensor) -> bool:
    """Returns whether the tensors are not empty, and have a known shape and a dtype that kernels serve."""
    return all(is_served(tensor) and tensor.shape.num_elements() for tensor in tensors)


def has_channels_last(op: tf.Operation) -> bool:
    return op.get_attr("data_format") in (b"NHWC", b"NDHWC")


class Rewriting:
    """A traced graph in which patterns are found and replaced.

    Patterns are sought in the graph as it was traced. It changes only in `finish`.
    """

    def __init__(self, results: Any) -> None:
        given = [leaf for leaf in _leaves_of(results) if tf.is_symbolic_tensor(leaf)]
        ops = given[0].graph.get_operations() if given else []
        self._places = {op: place for place, op in enumerate(ops)}
        self._readers: dict[int, list[tf.Operation | None]] = defaultdict(list)  # None is the caller.
        self._replacements: dict[int, tuple[tf.Tensor, tf.Tensor]] = {}
        self._taken: set[tf.Operation] = set()
        for tensor in given:
            self._readers[id(tensor)].append(None)
        needed = {tensor.op for tensor in given} | set(filter(has_effects, ops))
        waiting = list(needed)
        while waiting:
            op = waiting.pop()
            if op.control_inputs:  # A replacement would not wait for the control inputs.
                self._taken.add(op)
            if op.type not in ("Shape", "ShapeN"):  # Known shapes become constants.
                for tensor in op.inputs:
                    self._readers[id(tensor)].append(op)
            earlier = {tensor.op for tensor in op.inputs}.union(op.control_inputs) - needed
            needed |= earlier
            waiting += earlier
        self._ops = [op for op in ops if op in needed]

    def ops(self, *types: str) -> list[tf.Operation]:
        """Returns the ops of these types that the results need and that no pattern has taken."""
        return [op for op in self._ops if self.is_free(op, *types)]

    def is_free(self, op: tf.Operation | None, *types: str) -> bool:
        return op is not None and op.type in types and op not in self._taken

    def reader_count(self, tensor: tf.Tensor) -> int:
        return len(self._readers[id(tensor)])

    def readers(self, tensor: tf.Tensor, *types: str) -> list[tf.Operation]:
        found = [op for op in self._readers[id(tensor)] if self.is_free(op, *types)]
        return sorted(found, key=self._places.__getitem__)

    def only_reader(self, tensor: tf.Tensor, *types: str) -> tf.Operation | None:
        found = self.readers(tensor, *types)
        return found[0] if found and self.reader_count(tensor) == 1 else None

    def is_earlier(self, op: tf.Operation, other: tf.Operation) -> bool:
        """Returns whether `op` was made before `other`, and so does not depend on it."""
        return self._places[op] < self._places[other]

    def take(self, op: tf.Operation) -> tf.Tensor:
        """Keeps the op out of other patterns, and returns its first output."""
        self._taken.add(op)
        return op.outputs[0]

    def before_reshape(self, tensor: tf.Tensor) -> tf.Tensor:
        """Returns what a tensor was reshaped from, if it has only one reader, and otherwise the tensor."""
        is_reshaped = tensor.op.type == "Reshape" and self.reader_count(tensor) == 1
        return tensor.op.inputs[0] if is_reshaped else tensor

    def after_reshape(self, tensor: tf.Tensor) -> tf.Tensor:
        """Returns what a tensor is reshaped to, if nothing else reads it, and otherwise the tensor."""
        reshape = self.only_reader(tensor, *RESHAPES)
        return reshape.outputs[0] if reshape and is_known(reshape.outputs[0]) else tensor

    def take_sum(
        self, tensor: tf.Tensor, before: tf.Operation | None = None
    ) -> tuple[tf.Tensor, tf.Tensor | None]:
        """Takes a sum that is the tensor's only reader, and returns that sum and its other term.

        The other term must have the same shape. Without such a sum, it returns the tensor and None.
        An op with further outputs, on which the other might depend, gives itself as `before`.
        """
        op = self.only_reader(tensor, *SUMS)
        if op is None or len(op.inputs) != 2 or op.inputs[0].shape != op.inputs[1].shape:
            return tensor, None
        other = op.inputs[op.inputs[0] is tensor]
        is_ready = before is None or self.is_earlier(other.op, before)
        return (self.take(op), other) if is_known(other) and is_ready else (tensor, None)

    def replace(self, old: tf.Tensor, new: tf.Tensor) -> None:
        self._replacements[id(old)] = (old, new)

    def finish(self, results: T) -> T:
        """Makes the replacements, and returns the new results. TensorFlow drops ops that nothing reads."""
        if not self._replacements:
            return results
        for old, new in self._replacements.values():
            reroute(old, new)
        leaves = [self._replacements.get(id(leaf), (leaf, leaf))[1] for leaf in _leaves_of(results)]
        return tf.nest.pack_sequence_as(results, leaves, expand_composites=True)


def _leaves_of(results: Any) -> list[Any]:
    return tf.nest.flatten(results, expand_composites=True)
