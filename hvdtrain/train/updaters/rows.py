"""Embeddings' gradients as the rows that were looked up, beside another updater's flat vector."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from hvdtrain.train.step.gpu import way_off_gpu
from hvdtrain.train.step.gradients import Contribution
from hvdtrain.train.updaters.layout import Totals
from hvdtrain.train.updaters.plain import Updater
from hvdtrain.train.updaters.update_settings import Update


class WithRows:
    """Every rank gets all rows, in the order of the global batch, so no sum depends on the ranks."""

    def __init__(self, flat: Updater) -> None:
        self._flat = flat
        self._weights = flat.layout.by_rows
        self._dtype = np.dtype(flat.layout.dtype.as_numpy_dtype)
        self.layout = flat.layout
        self.applier = flat.applier
        self.route = f"{flat.route}, and embeddings by rows{way_off_gpu(flat.cluster, can_stay=False)}"
        self.sums_in_pass = flat.sums_in_pass

    def pack(self, contribution: Contribution) -> Any:
        gradients = [contribution.gradients[place] for place in self._weights]
        rows = [
            (tf.cast(gradient.indices, tf.int64), tf.cast(gradient.values, self.layout.dtype))
            for gradient in gradients
        ]
        return self._flat.pack(contribution), rows

    def send(self, packed: Any) -> Any:
        return self._flat.send(packed[0]), packed[1]

    def totals_of(self, packed: Any) -> Totals:
        return self._flat.totals_of(packed[0])

    def add_own(self, packed: Iterable[Any], stop: bool, samples: int) -> Any:
        all_rows = []

        def vectors() -> Iterator[tf.Tensor]:
            for vector, rows in packed:
                all_rows.append(rows)
                yield vector

        own = self._flat.add_own(vectors(), stop, samples)
        if len(all_rows) == 1:
            return own, all_rows[0]
        joined = []
        for number, weight in enumerate(self._weights.values()):
            numbers = [np.empty(0, np.int64), *(rows[number][0] for rows in all_rows)]
            values = [np.empty((0, *weight.shape[1:]), self._dtype), *(rows[number][1] for rows in all_rows)]
            joined.append((np.concatenate(numbers), np.concatenate(values)))
        return own, joined

    def add_ranks(self, own: Any, stop: bool, samples: int) -> Any:
        vector, rows = own
        summed = self._flat.add_ranks(vector, stop, samples)
        cluster = self._flat.cluster
        if cluster.size == 1:
            return summed, rows
        counts = np.zeros((cluster.size, len(rows)))
        counts[cluster.rank] = [len(numbers) for numbers, _ in rows]
        counts = cluster.sum(counts).astype(np.int64)
        gathered = [
            [cluster.concatenate(np.asarray(part), counts[:, number]) for part in parts]
            for number, parts in enumerate(rows)
        ]
        return summed, gathered

    def apply(self, summed: Any, rates: Sequence[float], loss_scale: float) -> Update:
        vector, rows = summed
        return self._flat.apply(vector, rates, loss_scale, [part for parts in rows for part in parts])
