"""Carries out a wave's exchanges: all its sums in one message, and all that it gathers in another."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from hvdtrain.cluster.cluster import Cluster
from hvdtrain.train.splitting.labels import Split
from hvdtrain.train.splitting.nodes import Emitter, Exchange, Node

_MOST_WIDENED_VALUES = 1 << 16  # Larger sums travel in 32 bits, like gradients.


def _joined(parts: Sequence[np.ndarray], split: Split) -> np.ndarray:
    """Returns the whole tensor, from the pieces' parts in the order of the batch."""
    axis, groups = split.axis, split.groups
    before, after = parts[0].shape[:axis], parts[0].shape[axis + 1 :]
    by_group = [part.reshape(*before, groups, part.shape[axis] // groups, *after) for part in parts]
    return np.concatenate(by_group, axis + 1).reshape(
        *before, sum(part.shape[axis] for part in parts), *after
    )


def _widened(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind == "c":
        return values.astype(np.complex128)
    is_large = values.size > _MOST_WIDENED_VALUES and values.dtype.kind not in "iu" and values.itemsize <= 4
    return values.astype(np.float32 if is_large else np.float64)


def _summed_over_ranks(arrays: Sequence[np.ndarray], cluster: Cluster) -> list[np.ndarray]:
    sums = list(arrays)
    for dtype in sorted({array.dtype for array in arrays}, key=str):
        places = [place for place, array in enumerate(arrays) if array.dtype == dtype]
        flat = np.concatenate([arrays[place].ravel() for place in places])
        with cluster.waiting():
            total = cluster.control.sum(flat.view(flat.real.dtype)).view(dtype)
        for place in places:
            shape = arrays[place].shape
            sums[place], total = total[: math.prod(shape)].reshape(shape), total[math.prod(shape) :]
    return sums


def can_stay_on_gpu(node: Node) -> bool:
    value = node.value
    is_number = value.dtype.is_floating or value.dtype == tf.int64  # TensorFlow keeps int32 on the host.
    return node.exchange == Exchange.SUM and is_number and not value.is_open


def add_sums_on_gpu(
    emitter: Emitter, nodes: Sequence[Node], cluster: Cluster, after: tf.Tensor | None
) -> tf.Tensor:
    """Adds one message for a wave's sums to the trace, and returns its end mark."""
    own = [emitter[node.inputs[0]] for node in nodes]
    if not emitter.piece.counts:
        own = [tf.zeros(node.value.shape, node.value.dtype) for node in nodes]
    sizes = [tf.TensorShape(node.value.shape).num_elements() for node in nodes]
    is_narrow = sum(sizes) > _MOST_WIDENED_VALUES and all(tensor.dtype.size <= 4 for tensor in own)
    dtype = tf.float32 if is_narrow else tf.float64
    name = f"sums_{nodes[0].wave}_of_{sum(sizes)}_{dtype.name}"
    total, end = cluster.backend.sum_in_graph(own, dtype, name, after)
    for node, part in zip(nodes, tf.split(total, sizes), strict=True):
        emitter.known[node.ports[0]] = tf.cast(tf.reshape(part, node.value.shape), node.value.dtype)
    return end


class Collection:
    """Collects what this rank's pieces give to the exchanges of one wave, and then exchanges it.

    With `in_fixed_order` the pieces' sums are added one by one, so that the bits do not depend on the ranks.
    """

    def __init__(self, nodes: Sequence[Node], cluster: Cluster, in_fixed_order: bool) -> None:
        self._nodes = nodes
        self._cluster = cluster
        self._summed = [node for node in nodes if node.exchange == Exchange.SUM and not in_fixed_order]
        self._sums: dict[Node, np.ndarray] = {}
        self._parts: dict[Node, list[np.ndarray]] = {node: [] for node in nodes if node not in self._summed}

    def add(self, values: Sequence[Any], counts: bool) -> None:
        for node, given in zip(self._nodes, values, strict=True):
            array = np.asarray(given, object if node.value.dtype == tf.string else None)
            if node.exchange == Exchange.FIRST:
                self._parts[node] = [array] if self._cluster.rank == 0 else []
            elif node in self._parts:
                self._parts[node] += [array] if counts else []
            else:
                own = _widened(array if counts else np.zeros_like(array))
                with np.errstate(all="ignore"):
                    self._sums[node] = np.asarray(self._sums[node] + own) if node in self._sums else own

    def _gathered(self) -> dict[Node, np.ndarray]:
        if not self._parts:
            return {}
        counts = np.array([len(parts) for parts in self._parts.values()])
        own = [counts, *(part for parts in self._parts.values() for part in parts)]
        everyones: dict[Node, list[np.ndarray]] = {node: [] for node in self._parts}
        for counts, *arrays in self._cluster.gather_arrays(own):
            for parts, count in zip(everyones.values(), counts, strict=True):
                parts += arrays[:count]
                arrays = arrays[count:]
        with np.errstate(all="ignore"):
            return {node: _combined(node, parts) for node, parts in everyones.items()}

    def finish(self) -> list[np.ndarray]:
        """Does the exchanges, and returns the whole value of each node. Every rank must call it."""
        sums = _summed_over_ranks([self._sums[node] for node in self._summed], self._cluster)
        whole = dict(zip(self._summed, sums, strict=True)) | self._gathered()
        with np.errstate(all="ignore"):
            return [np.asarray(whole[node], node.value.dtype.as_numpy_dtype) for node in self._nodes]


def _combined(node: Node, parts: list[np.ndarray]) -> np.ndarray:
    if node.exchange == Exchange.GATHER:
        return _joined(parts, node.split)
    return parts[0] if node.exchange == Exchange.FIRST else np.asarray(sum(map(_widened, parts)))
