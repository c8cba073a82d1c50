"""Sums over ranks that start inside the backward pass, as soon as some gradients are there."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from hvdtrain.cluster.background_sums import BackgroundSums, StreamedSums
from hvdtrain.cluster.cluster import Cluster
from hvdtrain.cluster.mpi_transport import MpiTransport
from hvdtrain.data.feeding.shares import BatchShare
from hvdtrain.train.splitting.segments import Contribution
from hvdtrain.train.step.op_order import run_in_turn
from hvdtrain.train.updaters.layout import Layout, flattened
from hvdtrain.train.updaters.plain import Updater
from hvdtrain.train.updaters.shared_adam import SharedAdam
from hvdtrain.train.updaters.update_settings import Applier, UpdateSettings
from hvdtrain.upstream.tensorflow_internals import on_host, weakly

LEAST_BUCKET = 1 << 20  # So many values are large beside a link's latency, and small beside a model.
_PER_RANK = 1 << 16  # The least that each rank's part of a bucket should have.


def buckets_of(sizes: list[int], least: int) -> Iterator[slice]:
    """Yields slices of neighbouring gradients, each but the last with at least `least` values.

    It begins at the model's end, where the backward pass starts.
    """
    stop = len(sizes)
    for start in reversed(range(len(sizes))):
        if start == 0 or sum(sizes[start:stop]) >= least:
            yield slice(start, stop)
            stop = start


class OverlappedUpdater(Updater):
    """Sums the gradients in buckets on the host during the backward pass.

    Each rank must take one pass. A rank without samples takes a pass that does not count.
    """

    method = "allreduces during the backward pass"
    can_stay_on_gpu = False
    sums_in_pass = True

    def __init__(
        self, layout: Layout, applier: Applier, settings: UpdateSettings, cluster: Cluster, share: BatchShare
    ) -> None:
        super().__init__(layout, applier, settings, cluster, share)
        self._sizes = layout.array_sizes[:-1]
        self._buckets = list(buckets_of(self._sizes, max(LEAST_BUCKET, _PER_RANK * cluster.size)))
        can_stream = isinstance(cluster.control, MpiTransport)
        self._sums = (StreamedSums if can_stream else BackgroundSums)(cluster)
        self._called_by_graphs = self._start_sum

    def pack(self, contribution: Contribution) -> Any:
        return self.layout.pack_apart(contribution)

    def send(self, packed: Any) -> Any:
        *gradients, rest = packed
        buckets = [flattened(gradients[bucket], self.layout.dtype) for bucket in self._buckets]
        run_in_turn(weakly(self._called_by_graphs), buckets)
        return rest

    def _start_sum(self, bucket: tf.Tensor) -> None:
        self._sums.start(on_host(bucket))

    def add_ranks(self, own: Any, stop: bool, samples: int) -> Any:
        if stop:  # A rank without samples has packed nothing but zeros.
            own = self.layout.with_stop_votes(on_host(own), np.ones(1, self.layout.dtype.as_numpy_dtype))
            own = tf.constant(own)
        self._start_sum(own)
        *buckets, rest = self._sums.finish()
        if not isinstance(self.applier, SharedAdam):
            return [*reversed(buckets), rest]
        gradients: list[np.ndarray] = []
        for summed, bucket in zip(buckets, self._buckets, strict=True):
            gradients[:0] = np.split(summed, np.cumsum(self._sizes[bucket][:-1], dtype=int))
        return [*gradients, rest]
