"""Wraps `hvd.init` with the settings that keep Horovod's thread from taking a core from the model."""

import os
from typing import Any

from horovod.tensorflow import mpi_ops

from .mpi_start import environment_for_mpi

_horovod_init = mpi_ops.init
# With these settings, Horovod's thread sleeps until its rank has work, instead of polling every millisecond.
_WAKE_ON_WORK = {"HOROVOD_WAKE_ON_ENQUEUE": "1", "HOROVOD_CYCLE_TIME": "200"}
_set_here: list[str] = []


def _can_sleep(process_sets: Any) -> bool:
    # Only work in the global process set wakes the thread.
    has_process_sets = bool(process_sets) or "HOROVOD_DYNAMIC_PROCESS_SETS" in os.environ
    is_tuned = os.environ.get("HOROVOD_AUTOTUNE", "0") != "0" or any(map(os.environ.get, _WAKE_ON_WORK))
    # On GPUs, the timer is what gathers small tensors into one message.
    return not (has_process_sets or is_tuned or mpi_ops.cuda_built() or mpi_ops.rocm_built())


def init(comm: Any = None, process_sets: Any = None) -> None:
    if not mpi_ops.is_initialized():
        while _set_here:
            name = _set_here.pop()
            if os.environ.get(name) == _WAKE_ON_WORK[name]:
                del os.environ[name]
        os.environ.setdefault("OMPI_MCA_mpi_yield_when_idle", "1")
        if _can_sleep(process_sets):
            os.environ.update(_WAKE_ON_WORK)
            _set_here.extend(_WAKE_ON_WORK)
    with environment_for_mpi():
        _horovod_init(comm, process_sets)
