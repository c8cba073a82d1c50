"""Sets the environment variables that Cray's and Intel's MPI need when they start.

hvdtrain's own start of MPI uses this too, so it imports neither Horovod nor TensorFlow.
"""

import ctypes
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_GPU_SUPPORT = "MPICH_GPU_SUPPORT_ENABLED"
_PMI_LIBRARY = "I_MPI_PMI_LIBRARY"
_LIBPMI2 = "libpmi2.so.0"


def _loaded_library(start_of_name: str) -> str | None:
    with suppress(OSError):
        for line in os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines():
            if Path(path := line.split(maxsplit=5)[-1]).name.startswith(start_of_name):
                return path
    return None


def _for_cray() -> dict[str, str]:
    """Returns the setting that turns off GPU buffers in Cray's MPI, if their library is not loaded.

    That MPI aborts if GPU buffers are allowed and the program has not linked the library for them.
    """
    if os.environ.get(_GPU_SUPPORT, "0") == "0" or _loaded_library("libmpi_gtl_"):
        return {}
    return {_GPU_SUPPORT: "0"}


def _slurms_pmi2() -> str | None:
    """Loads SLURM's PMI-2 library and returns its path, or None if there is none.

    It prefers the library that was installed with srun to the one that the loader finds.
    """
    candidates = [_LIBPMI2]
    if srun := shutil.which("srun"):
        prefix = Path(srun).resolve().parents[1]
        folders = ("lib64", "lib", "lib64/slurm", "lib/slurm")
        candidates[:0] = [str(prefix / folder / _LIBPMI2) for folder in folders]
    for candidate in candidates:
        with suppress(OSError):
            ctypes.CDLL(candidate)
            return _loaded_library("libpmi2.so")
    return None


def _for_intel() -> dict[str, str]:
    """Returns the setting that points Intel's MPI to SLURM's PMI-2 library, if srun started this rank.

    That MPI speaks PMI-2 only through SLURM's library, and falls back on PMI-1 without it.
    """
    # Hydra also starts its ranks inside a step of SLURM's, but serves them itself.
    is_served_by_srun = {"SLURM_STEP_ID", "PMI_FD"} <= set(os.environ) and "MPI_LOCALRANKID" not in os.environ
    if not is_served_by_srun or _PMI_LIBRARY in os.environ:
        return {}
    mpi = _loaded_library("libmpi.so")
    # Another MPI may have a libpmi2 of its own, which SLURM's must not displace.
    if mpi and hasattr(ctypes.CDLL(mpi), "I_MPI_Check_image_status") and (library := _slurms_pmi2()):
        return {_PMI_LIBRARY: library}
    return {}


@contextmanager
def environment_for_mpi() -> Iterator[None]:
    """Sets the variables that MPI needs to start, and restores the user's own afterwards.

    Enter it only after MPI's library is loaded, since it looks at the loaded libraries. Programs that are
    started later get the user's own settings.
    """
    changes = _for_cray() | _for_intel()
    before = {name: os.environ[name] for name in changes if name in os.environ}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name in changes:
            del os.environ[name]
        os.environ.update(before)
