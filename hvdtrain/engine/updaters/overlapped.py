"""Sums over ranks that start inside the backward pass, as soon as some gradients are there."""

import math
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from hvdtrain.engine.gradients import Contribution
from hvdtrain.engine.updaters.layout import flattened, shaped_like
from hvdtrain.engine.updaters.plain import Updater
from hvdtrain.engine.updaters.shared_adam import SharedAdam

_BUCKET = 1 << 20  # Values. A bucket is large beside a link's latency, and small beside a model.


def _buckets(sizes: list[int]) -> Iterator[list[int]]:
    """Neighbours, from the model's end, where the backward pass starts."""
    bucket: list[int] = []
    for index in reversed(range(len(sizes))):
        bucket.append(index)
        if index == 0 or sum(sizes[member] for member in bucket) >= _BUCKET:
            yield bucket
            bucket = []


def _time_after(tensors: list[tf.Tensor]) -> tf.Tensor:
    with tf.control_dependencies(tensors):
        last = tensors[-1][-1]
    # A GPU's ops return before they are done, unless their result has to reach the host.
    with tf.device("CPU"), tf.control_dependencies([tf.math.sign(last)]):
        return tf.timestamp()


class OverlappedUpdater(Updater):
    """For one pass on each rank. A rank without samples takes one that does not count."""

    route = "allreduces during the backward pass"
    sums_in_pass = True

    def pack(self, contribution: Contribution) -> Any:
        return self.layout.pack_apart(contribution)

    def send(self, packed: Any) -> tuple[Any, tf.Tensor]:
        *gradients, rest = packed
        total = self.cluster.backend.sum_in_graph
        computed = _time_after(packed)
        for number, bucket in enumerate(_buckets([math.prod(gradient.shape) for gradient in gradients])):
            members = [gradients[index] for index in bucket]
            summed = total(flattened(members, self.layout.dtype), f"bucket_{number}")
            for index, gradient in zip(bucket, shaped_like(summed, members), strict=True):
                gradients[index] = gradient
        arrays = [*gradients, total(rest, "after_buckets")]
        waited = _time_after(arrays) - computed
        takes_arrays = isinstance(self.applier, SharedAdam)
        return arrays if takes_arrays else flattened(arrays, self.layout.dtype), waited

    def add_ranks(self, own: Any, stop: bool, samples: int) -> Any:
        return own
