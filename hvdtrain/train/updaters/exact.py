"""The updater behind `exact: true`."""

import math
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import numpy as np
import tensorflow as tf

from hvdtrain.cluster.ranks import even_part
from hvdtrain.cluster.sums import Subtree, cover, merge_subtrees, tree_sum
from hvdtrain.data.feeding.shares import BatchShare
from hvdtrain.train.updaters.plain import Updater
from hvdtrain.upstream.tensorflow_internals import on_host


@lru_cache(32)
def covers_of(share: BatchShare, ranks: int, samples: int) -> list[list[tuple[int, int]]]:
    """Returns the subtrees of the sum's tree that each rank holds."""
    share = share.holding(samples)
    all_leaves = math.ceil(share.batch_size / share.largest_piece)
    filled_leaves = math.ceil(samples / share.largest_piece)
    covers = []
    for rank in range(ranks):
        owned = even_part(all_leaves, ranks, rank)
        covers.append(cover(range(owned.start, min(owned.stop, filled_leaves))))
    return covers


def own_subtrees(share: BatchShare, samples: int, vectors: Iterable[Any]) -> list[Any]:
    """Adds this rank's vectors along the sum's tree, and returns the total of each subtree that it holds."""
    share = share.holding(samples)
    first = share.slots.start // share.largest_piece
    with np.errstate(all="ignore"):
        leaves = (Subtree(leaf, 1, vector) for leaf, vector in enumerate(vectors, first))
        return [tree.total for tree in merge_subtrees(leaves)]


class ExactUpdater(Updater):
    """Sums along one binary tree whose leaves are the global batch's micro-batches, whoever computed them."""

    method = "a fixed tree"
    can_stay_on_gpu = False

    def add_own(self, vectors: Iterable[tf.Tensor], stop: bool, samples: int) -> Any:
        # NumPy adds here as it does across ranks; TensorFlow would flush tiny values to zero.
        return own_subtrees(self.share, samples, map(on_host, vectors))

    def add_ranks(self, own: Any, stop: bool, samples: int) -> Any:
        covers = covers_of(self.share, self.cluster.size, samples)
        like = np.broadcast_to(np.zeros(1, self.layout.dtype.as_numpy_dtype), self.layout.size)
        with np.errstate(all="ignore"):
            total = tree_sum(self.cluster.backend, own, covers, like)
        if not all(covers):  # A rank without a micro-batch has no vector to vote in.
            votes = self.cluster.control.sum(np.array([stop], total.dtype))
            total = self.layout.with_stop_votes(total, votes)
        return total
