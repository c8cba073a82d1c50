"""Collectives through Horovod, over MPI or Gloo."""

import importlib.util
import math
import os
import sys
import sysconfig
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np

from hvdtrain.cluster import pieces
from hvdtrain.cluster.devices import quiet_stderr
from hvdtrain.cluster.mpi_libraries import require_one_mpi
from hvdtrain.cluster.nccl import start_nccl, unused_fabric
from hvdtrain.cluster.simulated_gpu import simulates_gpu
from hvdtrain.cluster.transport import Transport
from hvdtrain.errors import InputError, one_line

_BROADCAST_TYPES = ("float16", "float32", "float64", "int32", "int64")
_VALUES_IN_FIRST_SUM = 1 << 20
_REBUILD = (
    "Rebuild it with `hvdtrain install-horovod --force` (for GPUs, add --gpu), or train without it: "
    "backend=mpi."
)


def horovod_is_installed() -> bool:
    found = importlib.util.find_spec("horovod")
    return found is not None and found.origin is not None  # A bare folder of that name is not Horovod.


def import_horovod() -> Any:
    """Returns `horovod.tensorflow`, or raises an error that says why it cannot be used."""
    if not horovod_is_installed():
        raise InputError("Horovod is not installed. Run `hvdtrain install-horovod`, or use backend=mpi.")
    import tensorflow as tf

    try:
        with quiet_stderr(), redirect_stdout(None), warnings.catch_warnings(action="ignore"):
            import horovod.tensorflow as hvd
    except Exception as error:
        if "has not been built" in str(error):
            cause = "was installed without its TensorFlow extension"
        elif "version" in str(error).lower() or "undefined symbol" in str(error):
            cause = f"was built for another TensorFlow than {tf.__version__} ({one_line(error)})"
        else:
            cause = f"cannot be loaded ({one_line(error)})"
        raise InputError(f"Horovod {cause}. {_REBUILD}") from None
    if not hasattr(sys.modules["horovod"], "can_wake_on_enqueue"):
        raise InputError(f"This Horovod lacks hvdtrain's changes. {_REBUILD}")
    return hvd


def require_mpi4pys_mpi() -> None:
    """Refuses a Horovod without mpi4py's MPI. Call it before handing Horovod a communicator of mpi4py's."""
    hvd = import_horovod()
    from mpi4py import MPI

    if not hvd.mpi_built():
        raise InputError(f"Horovod was built without MPI. {_REBUILD}")
    for extension in Path(hvd.__file__).parent.glob(f"mpi_lib{sysconfig.get_config_var('EXT_SUFFIX')}"):
        require_one_mpi(MPI.__file__, str(extension))


def allow_timeline() -> None:
    """Lets Horovod record a timeline later. Call it before Horovod starts.

    It is done only on demand, since it adds a message to each of Horovod's cycles.
    """
    os.environ.setdefault("HOROVOD_TIMELINE", "DYNAMIC")


def _tune() -> None:
    # hvd.init() does this only where it is safe for any script.
    os.environ.setdefault("HOROVOD_WAKE_ON_ENQUEUE", "1")
    os.environ.setdefault("HOROVOD_CYCLE_TIME", "200")
    # The GPU then waits for NCCL, and the host need not.
    os.environ.setdefault("HOROVOD_ENABLE_ASYNC_COMPLETION", "1")
    # The watchdog reports stalls. Horovod's own check would fire on slow saves, and Gloo's on slow starts.
    os.environ.setdefault("HOROVOD_STALL_CHECK_DISABLE", "1")
    os.environ["HOROVOD_GLOO_TIMEOUT_SECONDS"] = str(
        max(int(os.environ.get("HOROVOD_GLOO_TIMEOUT_SECONDS", 0)), 600)
    )


def _name_for(kind: str, values: Any) -> str:
    """Returns a message name that includes the size and the dtype.

    Horovod remembers a message by its name, and must agree on it anew if its size has changed.
    """
    return f"{kind}_of_{math.prod(values.shape)}_{values.dtype.name}"


class HorovodTransport(Transport):
    name = "horovod"

    def __init__(self, comm: Any = None) -> None:
        import tensorflow as tf

        self._tf, self._hvd = tf, import_horovod()
        hvd = self._hvd
        if not hvd.is_initialized():
            _tune()
            hvd.init(comm=comm)
        self.rank, self.size = hvd.rank(), hvd.size()
        self.local_rank, self.local_size = hvd.local_rank(), hvd.local_size()
        self._reducers: dict[Any, Any] = {}
        self._avoids_gpus = False
        self._zero: Any = None

    @property
    def is_built_for_gpus(self) -> bool:
        return bool(self._hvd.cuda_built()) or simulates_gpu()

    def link_gpus(self, gpus: Sequence[str | None], gather: Callable[[list[str]], list[list[str]]]) -> None:
        """Decides from every rank's GPU whether sums can run on GPUs, and if so starts the link.

        NCCL refuses two ranks on one GPU, and Horovod refuses a mix of GPUs and CPUs.
        """
        self._avoids_gpus = None in gpus or len(set(gpus)) < len(gpus)
        if self._avoids_gpus or self.gpu_link or self.size == 1:
            return
        self._zero = self._tf.Variable([0.0], trainable=False)
        if not self._hvd.nccl_built():
            self.gpu_link = "Horovod in NCCL's place" if simulates_gpu() else "CUDA-aware MPI"
            return
        own = start_nccl(lambda: self.sum_gradients(self._tf.zeros(_VALUES_IN_FIRST_SUM)).numpy())
        transports = sorted({name for names in gather(own) for name in names})
        self.gpu_link = f"NCCL over {' and '.join(transports)}" if transports else "NCCL"
        if self.rank == 0 and (text := unused_fabric(transports)):
            warnings.warn(text, stacklevel=1)

    def _placed(self) -> AbstractContextManager[Any]:
        return self._tf.device("CPU:0") if self._avoids_gpus else nullcontext()

    def _on_host(self, operation: str, values: np.ndarray, **arguments: Any) -> np.ndarray:
        with self._tf.device("CPU:0"):
            result = getattr(self._hvd.mpi_ops, operation)(self._tf.constant(values), **arguments)
        return np.asarray(memoryview(result[0] if isinstance(result, tuple | list) else result))

    def _sum(self, values: np.ndarray) -> np.ndarray:
        return self._on_host("_allreduce", values, op=self._hvd.Sum, name=_name_for("sum", values))

    def _max(self, values: np.ndarray) -> np.ndarray:
        return self._on_host("_allreduce", values, op=self._hvd.Max, name=_name_for("max", values))

    def _reduce_with_tape(self, flat: Any) -> Any:
        from hvdtrain.cluster.plain_horovod import summed_gradient

        with self._placed(), self._tf.name_scope(_name_for("gradients", flat)):
            return summed_gradient(flat)

    def broadcast_variables(self, variables: Sequence[Any]) -> None:
        from hvdtrain.cluster.plain_horovod import start_alike

        def suits_horovod(variable: Any) -> bool:
            """Returns whether Horovod can broadcast the variable.

            Horovod matches TensorFlow's own variables by their names, which may differ between the ranks.
            """
            if isinstance(variable, self._tf.Variable) or variable.dtype not in _BROADCAST_TYPES:
                return False
            return 0 < math.prod(variable.shape) * np.dtype(variable.dtype).itemsize <= pieces.MOST_BYTES

        if suited := list(filter(suits_horovod, variables)):
            with self._placed():
                start_alike(suited)
        super().broadcast_variables([variable for variable in variables if not suits_horovod(variable)])

    def sum_gradients(self, flat: Any) -> Any:
        parts = pieces.slices(flat.shape[0], flat.dtype.size)
        if len(parts) > 1:
            return self._tf.concat([self.sum_gradients(flat[part]) for part in parts], 0)
        key = (flat.shape[0], flat.dtype)
        if key not in self._reducers:
            from hvdtrain.upstream.tensorflow_internals import Compiled

            spec = self._tf.TensorSpec(flat.shape, flat.dtype)
            self._reducers[key] = Compiled(self._reduce_with_tape, [spec])
        return self._reducers[key](flat)

    def sum_in_graph(self, tensors: Sequence[Any], dtype: Any, name: str, after: Any) -> tuple[Any, Any]:
        tf = self._tf
        # TensorFlow takes Horovod's op for a pure one, and would work out a sum of constants by itself.
        mark = self._zero.read_value() if after is None else after
        flat = tf.concat([tf.reshape(tf.cast(own, dtype), [-1]) for own in (*tensors, mark)], 0)
        total = self._hvd.mpi_ops._allreduce(flat, name, self._hvd.Sum, ignore_name_scope=True)
        return total[:-1], total[-1:]

    def concatenate_on_gpu(self, rows: Any, name: str) -> Any:
        return self._hvd.allgather(rows, name)

    def _broadcast(self, content: np.ndarray) -> np.ndarray:
        return self._on_host("broadcast", content, root_rank=0, name="broadcast") if len(content) else content

    def _all_gather(self, content: np.ndarray, counts: Sequence[int]) -> np.ndarray:
        return self._on_host("allgather", content, name="all_gather") if sum(counts) else content

    def _all_to_all(self, content: np.ndarray, sent: Sequence[int], received: Sequence[int]) -> np.ndarray:
        return self._on_host("alltoall", content, splits=np.array(sent, np.int32), name="all_to_all")

    def switch_timeline(self, path: str | None) -> bool:
        """Records to `path`, or stops. Returns False if Horovod was started without `allow_timeline`."""
        try:
            self._hvd.start_timeline(path) if path else self._hvd.stop_timeline()
        except ValueError:
            return False
        return True


def describe_horovod() -> str:
    hvd = import_horovod()
    import horovod

    built = {"MPI": hvd.mpi_built(), "Gloo": hvd.gloo_built(), "NCCL": hvd.nccl_built()}
    return f"{horovod.__version__} with {', '.join(name for name, is_built in built.items() if is_built)}"
