"""Brings values to the GPU without holding up the host."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any

import numpy as np
import tensorflow as tf

from hvdtrain.cluster.cluster import Cluster
from hvdtrain.cluster.devices import own_gpu
from hvdtrain.data.feeding.feed import MicroBatch
from hvdtrain.formats.source import Rows

_copier = ThreadPoolExecutor(1, "to-gpu")


def way_off_gpu(cluster: Cluster, can_stay: bool) -> str:
    """Returns the end of a route's description, which says how a sum leaves the GPU.

    `can_stay` says whether the sum is asked of the tensor on its GPU.
    """
    if not own_gpu() or cluster.size == 1:
        return ""
    link = cluster.backend.gpu_link
    return f", by {link}" if link and can_stay else ", through the host"


def copied_to(device: str, rows: Rows) -> Rows:
    """Returns the rows with their numbers on the device. Text stays, since GPUs have no kernels for it."""
    with tf.device(device):
        return {
            name: tf.identity(values) if values.dtype.kind in "biuf" else values
            for name, values in rows.items()
        }


def on_their_way(device: str, micro_batches: Sequence[MicroBatch]) -> Iterator[MicroBatch]:
    """Returns the micro-batches, and starts at once to copy the first of them to the device.

    Copying the others would take the memory that cutting a batch is meant to save.
    """
    copies = [_copier.submit(copied_to, device, own.rows) for own in micro_batches[:1]]
    return (
        own if place else own._replace(rows=copies.pop().result()) for place, own in enumerate(micro_batches)
    )


@lru_cache(32)
def _made_on_gpu(number: float, dtype: np.dtype) -> tf.Tensor:
    stride = max(1, abs(number))
    with tf.device("CPU:0"):
        start, limit, delta = map(tf.constant, np.array([number, number + stride, 2 * stride], dtype))
    return tf.raw_ops.Range(start=start, limit=limit, delta=delta)


def as_argument(numbers: np.ndarray) -> Any:
    """Returns a few numbers in the form that a step takes without waiting.

    TensorFlow holds back any copy to a GPU until the GPU has done all its work. The bounds of a range are
    not copied, since they are the kernel's own arguments.
    """
    if not own_gpu():
        return numbers
    parts = [_made_on_gpu(number, numbers.dtype) for number in numbers.ravel().tolist()]
    return tf.concat(parts, 0) if numbers.ndim else tf.squeeze(parts[0])
