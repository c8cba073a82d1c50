"""Embeddings' gradients as the rows that were looked up, beside an updater's flat vector.

Every rank gets all rows, in the order of the batch, so no sum depends on the ranks.
"""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from hvdtrain.cluster.cluster import Cluster
from hvdtrain.train.splitting.segments import Lookup
from hvdtrain.train.updaters.layout import Layout


def _end_to_end(parts: Sequence[Any], empty: np.ndarray) -> Any:
    return parts[0] if len(parts) == 1 else np.concatenate([empty, *parts])


class LookedUpRows:
    """`looked_up` has the embedding of each lookup in a step. One embedding may have several."""

    def __init__(self, layout: Layout, looked_up: Sequence[keras.Variable], cluster: Cluster) -> None:
        self._cluster = cluster
        dtype = layout.dtype.as_numpy_dtype
        self._empty = [(np.empty(0, np.int64), np.empty((0, *own.shape[1:]), dtype)) for own in looked_up]
        self._places = [
            [place for place, own in enumerate(looked_up) if own is weight] for weight in layout.by_rows
        ]

    def _of_all_ranks(self, pieces: Sequence[Sequence[Lookup | None]]) -> list[list[Any]]:
        own = [
            [
                _end_to_end([found[side] for piece in pieces if (found := piece[place])], empty[side])
                for side in (0, 1)
            ]
            for place, empty in enumerate(self._empty)
        ]
        cluster = self._cluster
        if cluster.size == 1 or not own:
            return own
        counts = np.zeros((cluster.size, len(own)))
        counts[cluster.rank] = [len(ids) for ids, _ in own]
        counts = cluster.sum(counts).astype(np.int64)
        return [
            [
                cluster.concatenate(np.asarray(part), own_counts) if own_counts.any() else part
                for part in lookup
            ]
            for lookup, own_counts in zip(own, counts.T, strict=True)
        ]

    def of_batch(
        self, pieces: Sequence[Sequence[Lookup | None]], whole: Sequence[Lookup | None]
    ) -> list[Any]:
        """Returns the ids and then the rows of each embedding. `whole` has the lookups that no piece has."""
        lookups: list[Any] = self._of_all_ranks(pieces)
        for place, found in enumerate(whole):
            if found:
                lookups[place] = [
                    np.asarray(part, like.dtype) for part, like in zip(found, self._empty[place], strict=True)
                ]
        return [
            _end_to_end([lookups[place][side] for place in places], self._empty[places[0]][side])
            for places in self._places
            for side in (0, 1)
        ]
