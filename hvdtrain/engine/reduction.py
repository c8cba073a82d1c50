"""Adding up the vectors of all micro-batches on all ranks."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from hvdtrain.cluster.cluster import Cluster
from hvdtrain.cluster.sums import Subtree, bfloat16_sum, cover, merge_subtrees, tree_sum
from hvdtrain.data.shares import BatchShare
from hvdtrain.engine.gradients import Layout
from hvdtrain.system.ranks import even_part


def _on_host(vector: tf.Tensor) -> np.ndarray:
    return np.asarray(memoryview(vector) if "CPU" in vector.device else vector)


class Reduction:
    """In the order that is fastest. It repeats on the same number of ranks."""

    def __init__(self, cluster: Cluster, layout: Layout, batch_share: BatchShare) -> None:
        self.cluster, self.layout, self.share = cluster, layout, batch_share

    def _nothing(self, stop: bool) -> tf.Tensor:
        return tf.pad(tf.constant([float(stop)], self.layout.dtype), [[self.layout.size - 1, 0]])

    def locally(self, vectors: Iterable[tf.Tensor], stop: bool) -> Any:
        total = None
        for vector in vectors:
            total = vector if total is None else total + vector
        return self._nothing(stop) if total is None else total

    def globally(self, own: Any, stop: bool, batch_length: int) -> Any:
        return self.cluster.backend.sum_gradients(own)


class CompressedReduction(Reduction):
    def globally(self, own: Any, stop: bool, batch_length: int) -> Any:
        values, size, backend = _on_host(own), self.layout.gradient_size, self.cluster.backend
        return np.concatenate([bfloat16_sum(backend, values[:size]), backend.sum(values[size:])])


class ExactReduction(Reduction):
    """Along one binary tree over the micro-batches of the global batch, whoever computed them."""

    def _covers_of(self, batch_length: int) -> list[list[tuple[int, int]]]:
        size, ranks = self.share.largest_piece, self.cluster.size
        owned = (even_part(-(-self.share.batch_size // size), ranks, rank) for rank in range(ranks))
        return [cover(range(leaves.start, min(leaves.stop, -(-batch_length // size)))) for leaves in owned]

    @cached_property
    def _usual_covers(self) -> list[list[tuple[int, int]]]:
        return self._covers_of(self.share.batch_size)

    def locally(self, vectors: Iterable[tf.Tensor], stop: bool) -> Any:
        first = self.share.slots.start // self.share.largest_piece
        # NumPy adds here as it does across ranks; TensorFlow would flush tiny values to zero.
        with np.errstate(all="ignore"):
            leaves = (Subtree(leaf, 1, _on_host(vector)) for leaf, vector in enumerate(vectors, first))
            return [tree.total for tree in merge_subtrees(leaves)]

    def globally(self, own: Any, stop: bool, batch_length: int) -> Any:
        covers = (
            self._usual_covers if batch_length == self.share.batch_size else self._covers_of(batch_length)
        )
        like = np.broadcast_to(np.zeros(1, self.layout.dtype.as_numpy_dtype), self.layout.size)
        with np.errstate(all="ignore"):
            total = tree_sum(self.cluster.backend, own, covers, like)
        if not all(covers):  # A rank without a micro-batch has no vector to vote in.
            total = np.concatenate([total[:-1], self.cluster.control.sum(np.array([stop], total.dtype))])
        return total
