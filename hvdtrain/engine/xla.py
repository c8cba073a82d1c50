"""Whether to compile the forward and backward pass with XLA."""

import statistics
import time

import numpy as np
import tensorflow as tf

from hvdtrain.cluster.cluster import Cluster
from hvdtrain.engine.step import Step, model_seed

_WORTHWHILE = 0.95


def xla_works(step: Step, size: int, cluster: Cluster) -> bool:
    try:
        step.vector(step.stand_in(size), model_seed(0, 0, 0), stop=False)
    except tf.errors.OpError:  # XLA lacks an op.
        return not cluster.sum(1)
    return not cluster.sum(0)


def xla_wins(step: Step, size: int, cluster: Cluster) -> bool:
    """Time both ways in turns, on all ranks. The passes are pure, so this changes nothing."""
    batch = step.stand_in(size)
    seconds: dict[bool, list[float]] = {False: [], True: []}
    try:
        for _ in range(6):
            for step.gradients.xla in (False, True):
                start = time.perf_counter()
                step.vector(batch, model_seed(0, 0, 0), stop=False)[-1].numpy()
                seconds[step.gradients.xla].append(time.perf_counter() - start)
                cluster.tick()
        medians = [statistics.median(taken[1:]) for taken in seconds.values()]
    except tf.errors.OpError:  # XLA lacks an op.
        medians = [1, np.inf]
    plain, compiled = cluster.sum(medians)
    return bool(compiled < _WORTHWHILE * plain)
