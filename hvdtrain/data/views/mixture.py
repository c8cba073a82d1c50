"""Several data sets as one, each with its share of an epoch."""

import itertools
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor

import numpy as np

from hvdtrain.config.units import counted
from hvdtrain.data.dataset import Dataset, Take, room_for
from hvdtrain.data.order import Order, block_samples
from hvdtrain.data.seeds import Purpose, derive
from hvdtrain.data.views.view import View
from hvdtrain.errors import InputError
from hvdtrain.formats.source import Rows


def _shares_of(total: int, weights: Sequence[float]) -> list[int]:
    edges = np.round(np.cumsum([0, *weights]) / sum(weights) * total).astype(np.int64)
    return np.diff(edges).tolist()


class Mixture(View):
    """Draws samples from several data sets by their weights. Without weights, the members are just joined.

    An epoch has as many samples as all the members together.

    Each member is an endless stream of shuffled passes, and an epoch takes the next stretch of each. So no
    sample comes again before all the others of its member have come.
    """

    def __init__(
        self, members: Sequence[Dataset], weights: Sequence[float] | None, seed: int = 0, window: int = 1
    ) -> None:
        self._members = members
        lengths = [len(member) for member in members]
        self._counts = _shares_of(sum(lengths), weights) if weights else lengths
        if 0 in self._counts:
            raise InputError(
                f"data.mix: entry {self._counts.index(0) + 1} would get no sample. Raise its weight."
            )
        self._edges = np.cumsum([0, *self._counts])
        self._orders = []
        chunks: list[int] = []
        for number, member in enumerate(members):
            edges = member.block_edges(block_samples(len(member), member.sample_bytes, window))
            chunks += range(self._edges[number], self._edges[number + 1], int(np.diff(edges).max()))
            if weights:
                self._orders.append(Order(edges, 1, 1, derive(seed, Purpose.MIXTURE, number)))
        super().__init__(members[0], sum(lengths), chunks, members[0].fields)
        self.sample_bytes = max(member.sample_bytes for member in members)

    @property
    def gathered_bytes(self) -> int:
        return max(member.gathered_bytes for member in self._members)

    @property
    def basis(self) -> Dataset:
        return Mixture([member.basis for member in self._members], None)

    @property
    def summary(self) -> str:
        shares = (
            f"{count:,} of entry {number}'s {len(member):,}"
            for number, (count, member) in enumerate(zip(self._counts, self._members, strict=True), 1)
        )
        return f"{counted(len(self), 'sample')} per epoch: {', '.join(shares)}"

    def read_factor(self, run: float) -> float:
        return max(member.read_factor(run) for member in self._members)

    def _drawn(self, number: int, positions: np.ndarray, epoch: int) -> np.ndarray:
        if not self._orders:
            return positions
        passes, positions = np.divmod(epoch * self._counts[number] + positions, len(self._members[number]))
        for own in np.unique(passes).tolist():
            positions[passes == own] = self._orders[number].samples_at(own, positions[passes == own])
        return positions

    def _by_member(self, samples: np.ndarray, epoch: int) -> Iterator[tuple[Dataset, np.ndarray, np.ndarray]]:
        """Yields each member with the places of its samples in `samples`, and their numbers within it."""
        for number, (first, stop) in enumerate(itertools.pairwise(self._edges)):
            if len(places := np.flatnonzero((first <= samples) & (samples < stop))):
                yield self._members[number], places, self._drawn(number, samples[places] - first, epoch)

    def places_in_files(self, samples: np.ndarray) -> tuple[list[str], list[int]]:
        names, numbers = np.empty(len(samples), object), np.empty(len(samples), np.int64)
        for member, places, own in self._by_member(samples, epoch=0):
            names[places], numbers[places] = member.places_in_files(own)
        return names.tolist(), numbers.tolist()

    def stored_rows(self, samples: np.ndarray) -> np.ndarray:
        rows = np.empty(len(samples), np.int64)
        for member, places, own in self._by_member(samples, epoch=0):
            rows[places] = member.stored_rows(own)
        return rows

    def locate(self, sample: int, epoch: int = 0) -> str:
        ((member, _, (own,)),) = self._by_member(np.array([sample]), epoch)
        return member.locate(int(own), epoch)

    def hold(self, samples: np.ndarray, readers: Executor | None, epoch: int) -> Take:
        held = [
            (places, member.hold(own, readers, epoch))
            for member, places, own in self._by_member(samples, epoch)
        ]

        def take(chosen: slice | np.ndarray) -> Rows:
            wanted = np.arange(*chosen.indices(len(samples))) if isinstance(chosen, slice) else chosen
            out = {key: room_for(len(wanted), found) for key, found in self.fields.items()}
            for places, take_own in held:
                found = np.minimum(np.searchsorted(places, wanted), len(places) - 1)
                is_own = places[found] == wanted
                for key, values in take_own(found[is_own]).items():
                    out[key][is_own] = values
            return out

        return take
