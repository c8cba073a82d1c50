"""Sums over ranks that start inside the backward pass, as soon as some gradients are there."""

import math
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import tensorflow as tf

from hvdtrain.cluster.cluster import Cluster
from hvdtrain.data.shares import BatchShare
from hvdtrain.engine.gradients import Contribution
from hvdtrain.engine.op_order import run_in_turn
from hvdtrain.engine.updaters.layout import Layout, flattened
from hvdtrain.engine.updaters.plain import Updater
from hvdtrain.engine.updaters.settings import Applier, UpdateSettings
from hvdtrain.engine.updaters.shared_adam import SharedAdam
from hvdtrain.internals.tensorflow_internals import on_host

_BUCKET = 1 << 20  # Values. A bucket is large beside a link's latency, and small beside a model.


def _buckets(sizes: list[int]) -> Iterator[slice]:
    """Neighbours, from the model's end, where the backward pass starts."""
    stop = len(sizes)
    for start in reversed(range(len(sizes))):
        if start == 0 or sum(sizes[start:stop]) >= _BUCKET:
            yield slice(start, stop)
            stop = start


class OverlappedUpdater(Updater):
    """For one pass on each rank. A rank without samples takes one that does not count."""

    route = "allreduces during the backward pass"
    sums_in_pass = True

    def __init__(
        self, layout: Layout, applier: Applier, settings: UpdateSettings, cluster: Cluster, share: BatchShare
    ) -> None:
        super().__init__(layout, applier, settings, cluster, share)
        self._sizes = [math.prod(weight.shape) for weight in layout.trained.values()]
        self._buckets = list(_buckets(self._sizes))
        # One sum at a time, so that all ranks take them in one order and the bits repeat.
        self._sender = ThreadPoolExecutor(1, "sums")
        self._sums: list[Future[Any]] = []

    def pack(self, contribution: Contribution) -> Any:
        return self.layout.pack_apart(contribution)

    def send(self, packed: Any) -> Any:
        *gradients, rest = packed
        buckets = [flattened(gradients[bucket], self.layout.dtype) for bucket in self._buckets]
        run_in_turn(self._start_sum, buckets)
        return rest

    def _start_sum(self, bucket: tf.Tensor) -> None:
        self._sums.append(self._sender.submit(self._sum, bucket))

    def _sum(self, bucket: tf.Tensor) -> Any:
        backend = self.cluster.backend
        stays_on_device = "GPU" in bucket.device and backend.name == "horovod"
        return backend.sum_gradients(bucket) if stays_on_device else backend.sum(on_host(bucket))

    def add_ranks(self, own: Any, stop: bool, samples: int) -> Any:
        self._start_sum(own)
        started, self._sums = self._sums, []
        *buckets, rest = (future.result() for future in started)
        if not isinstance(self.applier, SharedAdam):
            return [*reversed(buckets), rest]
        gradients: list[np.ndarray] = []
        for summed, bucket in zip(buckets, self._buckets, strict=True):
            gradients[:0] = np.split(summed, np.cumsum(self._sizes[bucket][:-1], dtype=int))
        return [*gradients, rest]
