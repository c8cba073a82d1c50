"""The GPUs that a job was granted, and the libraries that TensorFlow needs to use them."""

import ctypes
import os
import re
from collections.abc import Mapping
from contextlib import suppress

from hvdtrain.system.nvidia import pip_libraries

DRIVER = "libcuda.so.1"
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
_SCHEDULER_VARIABLES = ("SLURM_STEP_GPUS", "SLURM_JOB_GPUS")
_NO_DEVICES = ("", "NoDevFiles", "none", "void")


def gpu_grant(environment: Mapping[str, str] = os.environ) -> str | None:
    """The variable that grants this process GPUs, as NAME=value."""
    if (visible := environment.get("CUDA_VISIBLE_DEVICES")) is not None:
        # Hiding all GPUs is the usual way to ask for the CPU, whatever the scheduler gave.
        is_hidden = visible.strip() in _NO_DEVICES or visible.strip().startswith("-")
        return None if is_hidden else f"CUDA_VISIBLE_DEVICES={visible}"
    for name in _SCHEDULER_VARIABLES:
        if environment.get(name):
            return f"{name}={environment[name]}"
    if re.match("[1-9]", count := environment.get("SLURM_GPUS_ON_NODE", "")):
        return f"SLURM_GPUS_ON_NODE={count}"
    return None


def _load(name: str) -> ctypes.CDLL:
    """pip's copy if there is one, which TensorFlow too prefers to the system's."""
    return ctypes.CDLL(str(pip_libraries().get(name, name)))


def preload_libraries() -> None:
    """TensorFlow's search path lacks the folder of pip's cuSOLVER, but it finds what is already loaded."""
    if "libcusolver.so.11" in pip_libraries():
        with suppress(OSError):  # `why_no_gpu` tells of it, if GPUs were expected.
            ctypes.CDLL(DRIVER)  # Without one, as on a login node, the rest would only take memory.
            _load("libcusolver.so.11")


def _driver_fault() -> str | None:
    try:
        driver = ctypes.CDLL(DRIVER)
    except OSError as error:
        return (
            f"NVIDIA's driver cannot be loaded ({error}). Run on a node that has GPUs; a container needs "
            "`docker run --gpus all` or `apptainer exec --nv`."
        )
    if status := driver.cuInit(0):
        text = ctypes.c_char_p()
        driver.cuGetErrorString(status, ctypes.byref(text))
        cause = (text.value or b"unknown").decode()
        return f"NVIDIA's driver does not start (cuInit: error {status}, {cause}). Compare with `nvidia-smi`."
    return None


def why_no_gpu() -> str:
    """The loader's or the driver's own words, and what to do."""
    if fault := _driver_fault():
        return fault
    for name in LIBRARIES:
        try:
            _load(name)
        except OSError as error:
            return f"A CUDA library cannot be loaded ({error}). Run: hvdtrain install-horovod --gpu"
    return "The driver and the CUDA libraries load. TF_CPP_MIN_LOG_LEVEL=0 shows TensorFlow's own account."
