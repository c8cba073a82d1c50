"""`micro_batch_size: auto`: the most samples whose pass fits into memory, found by trying passes."""

import math
from collections.abc import Callable
from functools import partial

import keras
import numpy as np
import tensorflow as tf

from hvdtrain.cluster.cluster import Cluster
from hvdtrain.cluster.free_memory import PeakMeter, free_bytes, release_freed_memory
from hvdtrain.data.feeding.feed import Feed
from hvdtrain.train.step.gpu import own_gpu
from hvdtrain.train.step.gradients import Controls, Gradients

_USABLE = 0.8  # Of the free memory. A heap fragments as a run goes on.
_LATER_COPIES = 3  # Of the weights: the sum over micro-batches, that over ranks, and a checkpoint's.
_MOST_GROWTH, _LEAST_GROWTH = 16, 1.25
_MOST_LOSS_PARTS = 1024


def largest_within(room: float, most: int, bytes_of: Callable[[int], int]) -> int:
    """Running out of a host's memory kills the job, so each size that it tries is known to fit.

    A pass needs at most twice the memory for twice the samples.
    """
    size = 1
    while size < most:
        safe = int(size * min(room / max(bytes_of(size), 1), _MOST_GROWTH))
        if safe >= most or safe < _LEAST_GROWTH * size:
            return min(max(safe, 1), most)
        size = safe
    return most


def largest_that_runs(most: int, run: Callable[[int], object]) -> int:
    """Running out of a GPU's memory is an error like any other."""
    size = most
    while size > 1:
        try:
            run(size)
            break
        except tf.errors.ResourceExhaustedError:
            size = math.ceil(size / 2)
    return size


def evened(size: int, samples: int) -> int:
    """The smallest size that cuts the samples into as few pieces."""
    return math.ceil(samples / math.ceil(samples / size))


def fitting_size(
    gradients: Gradients, model: keras.Model, feed: Feed, most: int, for_data: int, cluster: Cluster
) -> int:
    """The same on all ranks. `for_data` is the bytes that a rank's readers may yet take."""
    dtype = gradients.dtype.as_numpy_dtype
    later = _LATER_COPIES * gradients.dtype.size * sum(math.prod(weight.shape) for weight in model.weights)

    def pass_of(size: int) -> Callable[[], object]:
        cluster.tick()
        arguments = gradients.signature.as_arguments(feed.example(size))
        traced = gradients.traced(gradients.signature.shape_key(arguments))
        numbers = np.zeros(2, np.int64), np.array(Controls(size), dtype), np.ones(_MOST_LOSS_PARTS, dtype)
        return partial(traced, *numbers, *arguments)

    if own_gpu():
        held_back = tf.zeros([later // 4])
        size = largest_that_runs(most, lambda size: pass_of(size)())
        del held_back
    else:
        # No rank tries a pass until all have looked.
        free = min(cluster.gather(free_bytes() / cluster.local_size))
        room = _USABLE * free - later - for_data
        meter = PeakMeter()
        size = largest_within(room, most, lambda size: meter.bytes_after(pass_of(size)))
        release_freed_memory()
    return evened(min(cluster.gather(size)), most)
