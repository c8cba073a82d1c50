"""Combines the ranks' gradients, for both the tape and the optimizer."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import horovod.tensorflow as hvd
import tensorflow as tf
from horovod.common.util import split_list

from .collectives import as_tf, next_name, refuse_xla

Gradient = Any  # A gradient is a tensor, IndexedSlices or None.


class VariableSet:
    """Holds variables by identity. A Keras 3 variable counts as the TensorFlow variable inside it."""

    def __init__(self, variables: Sequence[Any] = ()) -> None:
        self._members = {id(as_tf(variable)): variable for variable in variables}

    def add(self, variable: Any) -> None:
        self._members[id(as_tf(variable))] = variable

    def __contains__(self, variable: Any) -> bool:
        return id(as_tf(variable)) in self._members

    def __len__(self) -> int:
        return len(self._members)


def is_elastic() -> bool:
    return bool(int(os.environ.get("HOROVOD_ELASTIC", 0)))


def divide(gradient: Gradient, divisor: Any) -> Gradient:
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(divide(gradient.values, divisor), gradient.indices, gradient.dense_shape)
    return gradient / tf.cast(divisor, gradient.dtype)


@dataclass(frozen=True)
class Reduction:
    """Combines gradients over the ranks when called. Its fields are named after Horovod's arguments."""

    op: int
    compression: Any
    process_set: Any
    device_dense: str = ""
    device_sparse: str = ""
    sparse_as_dense: bool = False
    gradient_predivide_factor: float = 1.0
    groups: int | list[list[Any]] | None = None
    scale_local_gradients: bool = True

    def __post_init__(self) -> None:
        if self.gradient_predivide_factor != 1.0 and self.op != hvd.Average:
            raise ValueError("gradient_predivide_factor needs op=hvd.Average.")
        if not (self.groups is None or isinstance(self.groups, list) or self.groups > 0):
            raise ValueError(f"groups must be above 0, or a list of lists of variables, not {self.groups}.")

    @property
    def has_peers(self) -> bool:
        """Returns whether there are other ranks to combine with.

        An elastic job always counts as having some, since it may gain them after the step is traced.
        """
        if not hvd.is_initialized():
            raise ValueError("Horovod has not been initialized; use hvd.init().")
        return is_elastic() or (self.process_set.included() and self.process_set.size() > 1)

    def _size(self) -> Any:
        return hvd.size_op(self.process_set.process_set_id) if is_elastic() else self.process_set.size()

    def __call__(
        self, gradients: Sequence[Gradient], variables: Sequence[Any], local: VariableSet
    ) -> list[Gradient]:
        """Returns the gradients, each combined over the ranks unless its variable is in `local`."""
        results = [self._densified(gradient) for gradient in gradients]
        if not self.has_peers:
            return results
        refuse_xla()
        dense = []
        for index, (gradient, variable) in enumerate(zip(results, variables, strict=True)):
            if gradient is None:
                continue
            if variable in local:
                if self.scale_local_gradients:
                    results[index] = divide(gradient, self._size())
            elif isinstance(gradient, tf.IndexedSlices):
                results[index] = self._gather_rows(gradient)
            else:
                dense.append(index)
        for group in self._group(dense, variables):
            for dtype in dict.fromkeys(results[index].dtype for index in group):
                indices = [index for index in group if results[index].dtype == dtype]
                reduced = self._allreduce([results[index] for index in indices])
                for index, gradient in zip(indices, reduced, strict=True):
                    results[index] = gradient
        return results

    def _densified(self, gradient: Gradient) -> Gradient:
        if self.sparse_as_dense and isinstance(gradient, tf.IndexedSlices):
            return tf.convert_to_tensor(gradient)
        return gradient

    def _group(self, indices: list[int], variables: Sequence[Any]) -> list[list[int]]:
        if self.op == hvd.Adasum:
            return [[index] for index in indices]
        if isinstance(self.groups, int):
            return split_list(indices, self.groups)
        if self.groups is None and tf.executing_eagerly():
            # Eager operations wait for each other, so single ones would never be fused.
            return [indices]
        groups = []
        for members in map(VariableSet, self.groups or []):
            groups.append([index for index in indices if variables[index] in members])
            indices = [index for index in indices if variables[index] not in members]
        return groups + [[index] for index in indices]

    def _allreduce(self, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        if tensors[0].dtype == tf.bfloat16:  # Horovod has no kernel for bfloat16.
            widened = self._allreduce([tf.cast(tensor, tf.float32) for tensor in tensors])
            return [tf.cast(tensor, tf.bfloat16) for tensor in widened]
        options = {
            "op": self.op,
            "compression": self.compression,
            "process_set": self.process_set,
            "device_dense": self.device_dense,
            "prescale_factor": 1.0 / self.gradient_predivide_factor,
            "postscale_factor": self.gradient_predivide_factor,
            "name": next_name("Allreduce", self.process_set),
            "ignore_name_scope": True,
        }
        if len(tensors) == 1:
            return [hvd.allreduce(tensors[0], **options)]
        return hvd.grouped_allreduce(tensors, **options)

    def _gather_rows(self, gradient: tf.IndexedSlices) -> tf.IndexedSlices:
        if self.op not in (hvd.Average, hvd.Sum):
            raise NotImplementedError(
                "Sparse gradients can only be averaged or summed. Pass sparse_as_dense=True."
            )

        def gather(tensor: tf.Tensor) -> tf.Tensor:
            name = next_name("Allgather", self.process_set)
            return hvd.allgather(tensor, name, ignore_name_scope=True, process_set=self.process_set)

        with tf.device(self.device_sparse):
            values = gradient.values
            if values.dtype == tf.bfloat16:
                values = tf.cast(values, tf.float32)
            compressed, context = self.compression.compress(values)
            values = tf.cast(self.compression.decompress(gather(compressed), context), gradient.dtype)
            rows = tf.IndexedSlices(values, gather(gradient.indices), gradient.dense_shape)
            return divide(rows, self._size()) if self.op == hvd.Average else rows
