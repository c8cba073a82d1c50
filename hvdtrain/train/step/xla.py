"""Whether to compile the forward and backward pass with XLA. Passes are pure, so trying changes nothing."""

import math
import re
import statistics
import time

import tensorflow as tf

from hvdtrain.cluster.cluster import Cluster
from hvdtrain.formats.source import Rows
from hvdtrain.train.step.gpu import own_gpu
from hvdtrain.train.step.gradients import Controls
from hvdtrain.train.step.step import Pass, Step, model_seed

_WORTHWHILE = 0.95
_TRIAL_TURNS = 6


def _seconds_of_a_pass(step: Step, rows: Rows, xla: bool) -> float:
    step.xla = xla
    start = time.perf_counter()
    step.one_pass(Pass(rows, model_seed(0, 0, 0), Controls()))
    tf.test.experimental.sync_devices()
    return time.perf_counter() - start


def pays_by_rule(op_types: set[str], is_on_gpu: bool) -> bool:
    """A rule, unlike a trial, repeats. XLA would drop assertions and printing, and lacks cuDNN's LSTM."""
    if any(re.search("PyFunc|While|Assert|Print|CudnnRNN", op) for op in op_types):
        return False
    if is_on_gpu:
        return True
    # On CPUs it wins with attention that our kernels do not serve, and loses with convolutions.
    has_attention = "Softmax" in op_types and bool(op_types & {"Einsum", "BatchMatMulV2"})
    return has_attention and not any("Conv" in op for op in op_types)


def suits_xla(step: Step, cluster: Cluster) -> bool:
    if not pays_by_rule(step.op_types, bool(own_gpu())):
        return False
    try:
        _seconds_of_a_pass(step, step.feed.example(step.feed.share.largest_piece), xla=True)
        failures = 0
    except tf.errors.OpError:  # XLA lacks an op.
        failures = 1
    return not cluster.sum(failures)


def xla_wins_trial(step: Step, cluster: Cluster) -> bool:
    """Time both ways in turns, on all ranks."""
    rows = step.feed.example(step.feed.share.largest_piece)
    plain, compiled = [], []
    try:
        for _ in range(_TRIAL_TURNS):
            plain.append(_seconds_of_a_pass(step, rows, xla=False))
            compiled.append(_seconds_of_a_pass(step, rows, xla=True))
            cluster.tick()
        # The first turn compiles.
        medians = [statistics.median(plain[1:]), statistics.median(compiled[1:])]
    except tf.errors.OpError:  # XLA lacks an op.
        medians = [1, math.inf]
    all_plain, all_compiled = cluster.sum(medians)
    return bool(all_compiled < _WORTHWHILE * all_plain)
