"""NVIDIA's libraries, from pip or from the system."""

import ctypes
import sys
from pathlib import Path

CUDA_MAJOR = 12
# What TensorFlow 2.21 opens before it accepts a GPU, each after those that it depends on.
LIBRARIES = (
    "libcudart.so.12",
    "libnvJitLink.so.12",
    "libcublasLt.so.12",
    "libcublas.so.12",
    "libcufft.so.11",
    "libcusparse.so.12",
    "libcusolver.so.11",
    "libcudnn.so.9",
)


def pip_libraries() -> dict[str, Path]:
    """By file name. Of two copies, the one that Python would import."""
    folders = [Path(entry, "nvidia") for entry in reversed(sys.path)]
    return {path.name: path for folder in folders for path in folder.glob("*/lib/lib*.so*")}


def load_library(name: str) -> None:
    """pip's copy if there is one, or else the system's."""
    ctypes.CDLL(str(pip_libraries().get(name, name)))


def library_fault() -> str | None:
    """The loader's words about the first library that does not load. It needs no GPU."""
    try:
        for name in LIBRARIES:
            load_library(name)
    except OSError as error:
        return str(error)
    return None
