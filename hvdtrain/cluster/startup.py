"""Joins the job. There is one Cluster per process, since MPI and TensorFlow start only once."""

import faulthandler
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import TracebackType

from hvdtrain.cluster.cluster import Cluster
from hvdtrain.cluster.devices import core_quota, gpu_address, start_tensorflow
from hvdtrain.cluster.failure import Failure
from hvdtrain.cluster.horovod_transport import HorovodTransport, horovod_is_installed, require_mpi4pys_mpi
from hvdtrain.cluster.mpi_transport import SRUN_REMEDY, MpiTransport, threads_remedy
from hvdtrain.cluster.orphans import end_mpirun_if_it_lingers, stop_when_orphaned
from hvdtrain.cluster.placement import UNKNOWN_SIZE, Launch, detect_launch, usable_cores
from hvdtrain.cluster.transport import Transport
from hvdtrain.cluster.watchdog import Watchdog
from hvdtrain.errors import InputError

START_SECONDS = 900.0
_MPIRUN_REMEDY = (
    "Use the mpirun of the MPI library that mpi4py loads (`hvdtrain doctor` shows both), "
    "or `horovodrun --gloo`."
)
_cluster: Cluster | None = None
_has_tensorflow = False


@contextmanager
def _ended_if_it_hangs() -> Iterator[None]:
    """Ends a start that hangs, by a timer outside Python. The watchdog needs a working job, so it cannot."""
    faulthandler.dump_traceback_later(START_SECONDS, exit=True, file=2)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


def _core_share(transport: Transport, local_size: int) -> int:
    cores = usable_cores()
    sharing = local_size
    if isinstance(transport, MpiTransport):
        sharing = max(transport.ranks_per_core(cores)[list(cores)])
    return max(1, int(min(len(cores) / sharing, core_quota() / local_size)))


def _open_transport(launch: Launch, threads: int | None) -> Transport:
    if launch.launcher == "none":
        return Transport()
    if launch.launcher != "gloo":
        return MpiTransport(launch)
    # Under Gloo even the first collective is a TensorFlow op.
    start_tensorflow(
        threads or _core_share(Transport(), launch.local_size), launch.local_rank, launch.local_size
    )
    return HorovodTransport()


def _require_all_joined(launch: Launch, transport: Transport) -> None:
    if launch.size == UNKNOWN_SIZE:
        least = max(launch.rank + 1, launch.local_size)
        started = f"at least {least}" if transport.size < least else None
    else:
        started = str(launch.size) if transport.size != launch.size else None
    if started:
        remedy = SRUN_REMEDY if launch.launcher == "srun" else _MPIRUN_REMEDY
        raise InputError(
            f"The launcher started {started} ranks, but the communicator has {transport.size}, so "
            f"each would train alone. {remedy}"
        )


def _end_job_on_uncaught_errors(cluster: Cluster) -> None:
    def end_job(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        assert cluster.watchdog is not None
        cluster.watchdog.fail(Failure.of(error, cluster.rank))

    sys.excepthook = end_job


def current() -> Cluster | None:
    return _cluster


def act_as(cluster: Cluster) -> None:
    """Makes `connect` return this cluster in place of the job's from now on."""
    global _cluster
    _cluster = cluster


def join(threads: int | None = None) -> Cluster:
    """Meets the other ranks and starts the watchdog. Under MPI this does not import TensorFlow."""
    global _cluster
    if _cluster is not None:
        return _cluster
    launch = detect_launch()
    if launch.launcher == "mpirun":
        stop_when_orphaned()
    with _ended_if_it_hangs():
        transport = _open_transport(launch, threads)
        _require_all_joined(launch, transport)
        cluster = Cluster(transport)
        if cluster.size > 1:
            # mpirun and Gloo start to end the job when a rank exits. The others may wait for the rest.
            abort = end_mpirun_if_it_lingers if launch.launcher in ("mpirun", "gloo") else transport.abort
            cluster.watchdog = Watchdog(cluster, cluster.hosts, abort)
            _end_job_on_uncaught_errors(cluster)
            if cluster.watchdog.unwatched and cluster.rank == 0:
                warnings.warn(
                    f"Ranks {cluster.watchdog.unwatched[:8]} cannot reach rank 0 over TCP, so the watchdog "
                    f"will not notice if they freeze. Is there a firewall?",
                    stacklevel=2,
                )
    _cluster = cluster
    return cluster


def _choose_backend(cluster: Cluster, name: str | None) -> Transport:
    control = cluster.control
    if isinstance(control, HorovodTransport):
        if name == "mpi":
            raise InputError(
                f"backend: mpi, but under `horovodrun --gloo` MPI sees 1 rank, not {cluster.size}. "
                f"Start with `horovodrun --mpi` or mpirun, or use backend=horovod."
            )
        return control
    if not isinstance(control, MpiTransport):
        return HorovodTransport() if name == "horovod" else control
    wants_horovod = name == "horovod" or (name == "auto" and horovod_is_installed())
    if not wants_horovod:
        return control
    cluster.from_all(require_mpi4pys_mpi)
    if not control.allows_threads:
        raise InputError(
            "Horovod's thread and ours both call MPI, which has started without MPI_THREAD_MULTIPLE. "
            f"{threads_remedy()} Or use backend=mpi."
        )
    return HorovodTransport(control.comm)


def _link_gpus(cluster: Cluster) -> None:
    backend = cluster.backend
    if isinstance(backend, HorovodTransport) and backend.is_built_for_gpus:
        addresses = cluster.gather(gpu_address())
        gpus = [
            address and f"{host} {address}" for host, address in zip(cluster.hosts, addresses, strict=True)
        ]
        backend.link_gpus(gpus, cluster.gather)


def connect(backend: str | None = "auto", threads: int | None = None) -> Cluster:
    """Returns the cluster with TensorFlow started. It chooses the gradient backend unless that is None."""
    global _has_tensorflow
    cluster = join(threads)
    if cluster.job is not cluster:  # The lead has made these choices with its helpers.
        return cluster
    with _ended_if_it_hangs():
        if not _has_tensorflow:
            threads = threads or _core_share(cluster.control, cluster.local_size)
            cluster.threads = start_tensorflow(threads, cluster.local_rank, cluster.local_size)
            _has_tensorflow = True
            _link_gpus(cluster)  # Under Gloo, Horovod is the backend from the start.
        is_chosen = backend == cluster.backend.name or (
            backend == "auto" and cluster.backend.name == "horovod"
        )
        if backend is not None and not is_chosen:
            cluster.backend = _choose_backend(cluster, backend)
            _link_gpus(cluster)
    return cluster


def idle_tasks() -> int:
    """Returns the number of tasks that SLURM gave this job and that no launcher started."""
    return int(os.environ.get("SLURM_NTASKS", 1)) - 1 if detect_launch().launcher == "none" else 0
