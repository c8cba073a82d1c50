"""Whether to compile the work of the pieces with XLA."""

import math
import re
import statistics
import time

import tensorflow as tf

from hvdtrain.cluster.cluster import Cluster
from hvdtrain.train.step.step import Step

_WORTHWHILE = 0.95
_TRIAL_TURNS = 6


def _seconds_of_a_step(step: Step, xla: bool) -> float:
    step.batches.xla = xla
    start = time.perf_counter()
    step.dry_run()
    tf.test.experimental.sync_devices()
    return time.perf_counter() - start


def pays_by_rule(op_types: set[str], is_on_gpu: bool) -> bool:
    """A rule, unlike a trial, repeats. XLA is slow at loops, and lacks cuDNN's LSTM."""
    if any(re.search("PyFunc|While|Print|CudnnRNN", op) for op in op_types):
        return False
    if is_on_gpu:
        return True
    # On CPUs it wins with attention that our kernels do not serve, and loses with convolutions.
    has_attention = "Softmax" in op_types and bool(op_types & {"Einsum", "BatchMatMulV2"})
    return has_attention and not any("Conv" in op for op in op_types)


def xla_compiles(step: Step, cluster: Cluster) -> bool:
    try:
        _seconds_of_a_step(step, xla=True)
        failures = 0
    except tf.errors.OpError:  # XLA lacks an op.
        failures = 1
    return not cluster.sum(failures)


def xla_wins_trial(step: Step, cluster: Cluster) -> bool:
    """Times both ways in turns, on all ranks."""
    plain, compiled = [], []
    try:
        for _ in range(_TRIAL_TURNS):
            plain.append(_seconds_of_a_step(step, xla=False))
            compiled.append(_seconds_of_a_step(step, xla=True))
            cluster.tick()
        # The first turn compiles.
        medians = [statistics.median(plain[1:]), statistics.median(compiled[1:])]
    except tf.errors.OpError:  # XLA lacks an op.
        medians = [1, math.inf]
    all_plain, all_compiled = cluster.sum(medians)
    return bool(all_compiled < _WORTHWHILE * all_plain)
