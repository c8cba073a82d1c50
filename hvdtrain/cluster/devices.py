"""Starts TensorFlow quietly, on this rank's GPU and its share of the cores."""

import gc
import os
import socket
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from hvdtrain.cluster.garbage import without_garbage_collection
from hvdtrain.cluster.granted_gpus import bus_address, gpu_grant, preload_libraries, why_no_gpu
from hvdtrain.cluster.placement import usable_cores
from hvdtrain.cluster.simulated_gpu import SIMULATED_DEVICE, simulates_gpu, start_simulation
from hvdtrain.cluster.tensor_memory import keep_freed_memory
from hvdtrain.errors import InputError
from hvdtrain.upstream.installed_versions import require_supported_versions


@contextmanager
def quiet_stderr() -> Iterator[None]:
    """Discards stderr within the block, since TensorFlow's C++ side prints before any log level applies."""
    if os.environ.get("TF_CPP_MIN_LOG_LEVEL") == "0":
        yield
        return
    sys.stderr.flush()
    original = os.dup(2)
    with tempfile.TemporaryFile() as sink:
        os.dup2(sink.fileno(), 2)
        try:
            yield
        finally:
            sys.stderr.flush()
            os.dup2(original, 2)
            os.close(original)


def core_quota() -> float:
    """Returns how many cores' worth of time a container allows."""
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return int(quota) / int(period)
    return float("inf")


def import_tensorflow() -> None:
    require_supported_versions()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    preload_libraries()
    is_first = "keras" not in sys.modules
    if is_first:
        os.environ["KERAS_BACKEND"] = "tensorflow"
    with quiet_stderr(), without_garbage_collection():
        import keras
        import tensorflow as tf

        if is_first:
            gc.freeze()  # Modules never become garbage.
    if keras.backend.backend() != "tensorflow":
        raise InputError(f"Keras is set to {keras.backend.backend()}. Start with KERAS_BACKEND=tensorflow.")
    tf.get_logger().setLevel("ERROR")


def start_tensorflow(threads: int, local_rank: int, local_size: int) -> int:
    """Starts TensorFlow on this rank's GPU, and returns the thread count in force.

    The count is 0 (all cores) if TensorFlow had started before.
    """
    import_tensorflow()
    keep_freed_memory()
    import tensorflow as tf

    with quiet_stderr():
        gpus = tf.config.list_physical_devices("GPU")
    try:
        if gpus:
            tf.config.set_visible_devices(gpus[local_rank % len(gpus)], "GPU")
            tf.config.experimental.set_memory_growth(gpus[local_rank % len(gpus)], True)
        tf.config.threading.set_intra_op_parallelism_threads(threads)
        # One op at a time: with several, the order of some sums depends on timing.
        tf.config.threading.set_inter_op_parallelism_threads(1)
    except RuntimeError:
        remedy = "Call hvdtrain.init() first, or give Trainer a function that builds the model."
        if len(tf.config.get_visible_devices("GPU")) > 1 and local_size > 1:
            raise InputError(
                f"TensorFlow has started on all GPUs, so the ranks would collide. {remedy}"
            ) from None
        if local_size > 1:
            warnings.warn(
                f"TensorFlow has started on all cores, so the ranks will compete. {remedy}", stacklevel=2
            )
    with quiet_stderr():
        if simulates_gpu():
            start_simulation()
        tf.constant(0) + 0
    return tf.config.threading.get_intra_op_parallelism_threads()


@cache
def _has_gpus() -> bool:
    """Returns whether TensorFlow sees GPUs. It is cached, since each step asks and TensorFlow is slow."""
    import tensorflow as tf

    return bool(tf.config.list_physical_devices("GPU"))


def own_gpu() -> str | None:
    """Returns the GPU that this rank trains on, or None for the host. All other GPUs are invisible."""
    import tensorflow as tf

    if simulates_gpu():
        return SIMULATED_DEVICE
    return "GPU:0" if _has_gpus() and tf.config.get_visible_devices("GPU") else None


def _gpu_number(gpu: Any) -> int:
    """Returns the GPU's number among those that this process may see."""
    return int(gpu.name.rpartition(":")[2])


def gpu_address() -> str | None:
    """Returns the address of this rank's GPU, or None.

    Ranks of a host that share a GPU get the same address, whichever GPUs each is allowed to see.
    """
    import tensorflow as tf

    if simulates_gpu():
        return f"simulated by process {os.getpid()}"
    gpus = tf.config.get_visible_devices("GPU")
    return bus_address(_gpu_number(gpus[0])) if gpus else None


def describe_device() -> str:
    """Returns words such as "CPU, 4 threads" or "GPU 0 (NVIDIA H100)". TensorFlow must have started."""
    import tensorflow as tf

    if simulates_gpu():
        return "GPU (simulated on the CPU)"
    if gpus := tf.config.get_visible_devices("GPU"):
        model = tf.config.experimental.get_device_details(gpus[0]).get("device_name", "unknown model")
        return f"GPU {_gpu_number(gpus[0])} ({model})"
    threads = tf.config.threading.get_intra_op_parallelism_threads() or len(usable_cores())
    return f"CPU, {threads} thread{'' if threads == 1 else 's'}"


def require_granted_gpus(allow_cpu: bool) -> None:
    """Refuses a job that was granted GPUs if TensorFlow sees none.

    TensorFlow would go on without them, at a small part of the speed.
    """
    import tensorflow as tf

    grant = gpu_grant()
    if allow_cpu or grant is None or tf.config.list_physical_devices("GPU"):
        return
    raise InputError(
        f"This job was granted GPUs ({grant}), but TensorFlow sees none on {socket.gethostname()}. "
        f"{why_no_gpu()}\nTo train on the CPU all the same, set allow_cpu: true."
    )
