"""Whether to compile the work of the pieces with XLA."""

import math
import re
import statistics
import time

import tensorflow as tf

from hvdtrain.cluster.cluster import Cluster
from hvdtrain.cluster.devices import own_gpu
from hvdtrain.config.settings import Config
from hvdtrain.errors import one_line
from hvdtrain.kernels.library import OP_TYPE, served_types
from hvdtrain.runs.reporter import Reporter
from hvdtrain.train.splitting.graph import Graph
from hvdtrain.train.step.step import Step
from hvdtrain.upstream.tensorflow_internals import is_deterministic

_WORTHWHILE = 0.95
_WEIGHTS_FOR_A_SCORE = 500  # With twice as many, a Llama took as long under XLA as with the kernels.
_TRIAL_TURNS = 6
_MOST_QUOTED = 300  # This counts characters.


def _seconds_of_a_step(step: Step, xla: bool) -> float:
    step.batches.xla = xla
    start = time.perf_counter()
    step.dry_run()
    tf.test.experimental.sync_devices()
    return time.perf_counter() - start


def xla_setting(config: Config, keras_compiles: bool) -> str | bool:
    """Returns the `xla` setting, with "auto" turned into "as Keras" where Keras would use XLA.

    On a GPU, "auto" goes by Keras alone.
    """
    if config.xla != "auto":
        return config.xla
    if config.recompute or is_deterministic():  # Keras too does without XLA then.
        return False
    if keras_compiles:
        return "as Keras"
    return False if own_gpu() else "auto"


def pays_on_cpu(op_types: set[str]) -> bool:
    """Returns whether XLA is likely to be faster on a CPU, judging by the step's ops.

    A rule, unlike a trial, repeats. XLA wins with attention that our kernels do not serve.
    """
    if any(re.search("PyFunc|While|Print|Conv", op) for op in op_types):
        return False
    return "Softmax" in op_types and bool(op_types & {"Einsum", "BatchMatMulV2"})


def is_mostly_products(graph: Graph, samples: int) -> bool:
    """Returns whether attention is so small a part that XLA would gain less than our kernels do."""
    # An embedding that is only looked up costs no products.
    used = {value for op in graph.ops if op.type != "GatherV2" for value in op.inputs}
    reads = (op for op in graph.ops if op.type == "ReadVariableOp" and op.outputs[0] in used)
    weights = sum({op.inputs[0]: op.outputs[0].rough_size for op in reads}.values())
    scores = [op.outputs[0] for op in graph.ops if op.type == "Softmax"]
    if any(own.is_open for own in scores):
        return False
    of_a_position = sum(
        own.rough_size / (own.shape[-2] or 1) for own in scores if own.shape and own.shape[2:]
    )
    return weights > _WEIGHTS_FOR_A_SCORE * of_a_position / samples


def has_fast_bfloat16(graph: Graph) -> bool:
    """Returns whether the step gains from bfloat16, which XLA would widen to float32."""
    uses_it = any(value.dtype == tf.bfloat16 for op in graph.ops for value in op.outputs)
    return uses_it and tf.bfloat16 in served_types()


def _compiles(step: Step, cluster: Cluster, reporter: Reporter) -> bool:
    samples = step.batches.signature.usual_samples
    if cluster.size > 1 and cluster.max(
        not (step.batches.is_cut(samples) and step.feed.share.pieces(samples))
    ):
        return False  # A rank without samples would not meet the others' error, and would wait for them.
    fault = None
    try:
        _seconds_of_a_step(step, xla=True)
    except tf.errors.OpError as error:  # XLA lacks an op.
        fault = one_line(error)
    fault = next(filter(None, cluster.gather(fault)), None)
    if fault and own_gpu():
        reporter.note(f"The step runs without XLA, which cannot compile it: {fault[:_MOST_QUOTED]}")
    return fault is None


def _wins_trial(step: Step, cluster: Cluster) -> bool:
    """Times the step with and without XLA in turns, on all ranks, and returns whether XLA clearly won."""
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


def uses_xla(
    setting: str | bool, earlier: bool | None, step: Step, cluster: Cluster, reporter: Reporter
) -> bool:
    """Returns whether the step is to be compiled with XLA.

    `earlier` is the run's choice so far. It holds for a trial only, since the device may have changed.
    """
    signature = step.batches.signature
    if setting and any(None in slot.shape for slot in signature.slots):
        if setting in (True, "trial"):
            reporter.note(
                "xla is not used, since it would compile anew for each padded length.", warning=True
            )
        return False
    if isinstance(setting, bool):
        return setting
    if setting == "as Keras":
        return _compiles(step, cluster, reporter)
    if setting == "auto":
        pays = signature.has_fixed_shapes and pays_on_cpu(step.op_types)
        pays = pays and not has_fast_bfloat16(step.trace.graph)
        if pays and OP_TYPE in step.op_types:
            pays = not is_mostly_products(step.trace.graph, signature.usual_samples)
        return pays and _compiles(step, cluster, reporter)
    if earlier is not None:
        return earlier
    wins = _wins_trial(step, cluster)
    reporter.note(f"XLA {'won' if wins else 'did not win'} its trial; this run keeps that choice.")
    return wins
