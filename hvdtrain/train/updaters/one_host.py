"""The sum over ranks that share a host. No gradient is packed, and only other ranks' shares are copied."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

import numpy as np

from hvdtrain.cluster.cluster import Cluster
from hvdtrain.cluster.sums import additions_after_each
from hvdtrain.data.feeding.shares import BatchShare
from hvdtrain.kernels.blocks import BLOCK, Blocks, addresses_of, run_kernel
from hvdtrain.train.splitting.segments import Contribution
from hvdtrain.train.updaters.exact import covers_of, own_subtrees
from hvdtrain.train.updaters.layout import Layout
from hvdtrain.train.updaters.plain import Updater
from hvdtrain.train.updaters.shared_adam import SharedAdam
from hvdtrain.train.updaters.update_settings import UpdateSettings
from hvdtrain.upstream.tensorflow_internals import on_host

_MOST_SUBTREES = 64  # One rank holds at most two for each binary digit of a batch's size.


@dataclass
class _Vector:
    arrays: list[np.ndarray]
    is_ours: bool = False  # A pass's outputs may be constants, or one tensor twice.

    def __add__(self, other: Self) -> Self:
        """Adds `other` to this vector and uses both up, so that their memory is freed early."""
        for index, array in enumerate(self.arrays):
            self.arrays[index] = np.add(array, other.arrays[index], out=array if self.is_ours else None)
        other.arrays.clear()
        self.is_ours = True
        return self


class OneHostUpdater(Updater):
    """Sums through shared memory, along a binary tree.

    The leaves are the micro-batches in an exact run, and otherwise the ranks.
    """

    method = "shared memory"
    can_stay_on_gpu = False

    def __init__(
        self,
        layout: Layout,
        applier: SharedAdam,
        settings: UpdateSettings,
        cluster: Cluster,
        share: BatchShare,
    ) -> None:
        super().__init__(layout, applier, settings, cluster, share)
        host = applier.host
        # The dense gradients come first in the applier's blocks too, so each has one owner in both.
        self._blocks = Blocks(layout.array_sizes, host.rank, host.size)
        trays = host.zeros(_MOST_SUBTREES * 2 * host.size**2 * self._blocks.run * BLOCK)
        totals = host.zeros(self._blocks.floats)
        self._memory = (host.zeros(2), trays, totals)
        self._totals = self._blocks.arrays_in(totals)
        self._terms = cache(self._terms_of)

    def pack(self, contribution: Contribution) -> Any:
        return self.layout.pack_apart(contribution)

    def add_own(self, packed: Iterable[Any], stop: bool, samples: int) -> Any:
        vectors = map(_as_vector, packed)
        if self.settings.exact:
            return own_subtrees(self.share, samples, vectors)
        with np.errstate(all="ignore"):
            total = next(vectors, None) or self._vote_alone(stop)
            return [sum(vectors, total)]

    def _vote_alone(self, stop: bool) -> _Vector:
        arrays = [np.zeros(size, np.float32) for size in self.layout.array_sizes]
        arrays[-1][-1] = stop
        return _Vector(arrays)

    def _terms_of(self, samples: int) -> np.ndarray:
        """Returns the order of the additions, as rows of `Addend` in host_sum.cc."""
        if self.settings.exact:
            covers = covers_of(self.share, self.cluster.size, samples)
        else:
            covers = [[(rank, 1)] for rank in range(self.cluster.size)]
        holders = [(rank, index) for rank, cover in enumerate(covers) for index in range(len(cover))]
        additions = additions_after_each([subtree for cover in covers for subtree in cover])
        return np.column_stack([holders, additions]).astype(np.int64)

    def add_ranks(self, own: Any, stop: bool, samples: int) -> Any:
        terms = self._terms(samples)
        if self.cluster.size == 1 and len(terms) == 1:
            return own[0].arrays
        arrays = addresses_of(*(array for vector in own for array in vector.arrays))
        run_kernel("sum_on_host", *self._blocks.for_kernel, terms, arrays, addresses_of(*self._memory))
        *gradients, rest = self._totals
        # A rank without a micro-batch has no vector to vote in.
        if len(set(terms[:, 0])) < self.cluster.size:
            rest = self.layout.with_stop_votes(rest, self.cluster.control.sum(np.array([stop], rest.dtype)))
        return [*gradients, rest]


def _as_vector(tensors: list[Any]) -> _Vector:
    return _Vector([on_host(tensor).ravel() for tensor in tensors])
