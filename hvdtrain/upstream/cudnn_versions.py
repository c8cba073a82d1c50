"""Which cuDNN serves the installed TensorFlow on which GPUs. TensorFlow's own requirement admits too many."""

from collections.abc import Sequence
from contextlib import suppress

from hvdtrain.upstream.installed_versions import installed_tensorflow
from hvdtrain.upstream.nvidia import CUDNN, is_on_library_path, libraries_needed, load_library, pip_libraries

CUDNN_PACKAGE = "nvidia-cudnn-cu12"
Capabilities = Sequence[tuple[int, ...]]  # It has an entry for each GPU, or none if they are not known.

_TURING = (7, 5)
_FIRST_FROM_TURING_ON = (9, 11)  # NVIDIA's support matrix drops the V100 and the P100 here.
# XLA's convolutions in TensorFlow 2.21 are reported to fail on 9.3 and 9.5, and to work on 9.24.
# We know of no report on those between.
_LAST_FAILING_IN_2_21 = (9, 5)


def _has_old_gpus(gpus: Capabilities) -> bool:
    return any(capability < _TURING for capability in gpus)


def _is_2_21_or_later() -> bool:
    return (installed_tensorflow().release or ()) >= (2, 21)


def cudnn_requirement(gpus: Capabilities) -> str:
    """Returns pip's requirement for the cuDNN that serves these GPUs.

    9.10 is the last for old GPUs. So it is the choice, unless only a later one is known to work.
    """
    if _is_2_21_or_later() and not _has_old_gpus(gpus):
        return f"{CUDNN_PACKAGE}>=9.24,<10"
    return f"{CUDNN_PACKAGE}==9.10.*"


def loaded_cudnn() -> tuple[int, int] | None:
    """Returns the version of cuDNN that TensorFlow would load, or None. It needs no GPU."""
    if CUDNN in libraries_needed():
        with suppress(OSError):
            number = load_library(CUDNN).cudnnGetVersion()
            return number // 10000, number % 10000 // 100
    return None


def cudnn_fault(gpus: Capabilities) -> str | None:
    """Returns a sentence on what is known not to work with the loaded cuDNN, or None."""
    if (version := loaded_cudnn()) is None:
        return None
    name = "cuDNN {}.{}".format(*version)
    if version >= _FIRST_FROM_TURING_ON and _has_old_gpus(gpus):
        return "{} has no kernels for GPUs of compute capability {}.{}.".format(name, *min(gpus))
    if version <= _LAST_FAILING_IN_2_21 and _is_2_21_or_later():
        return f"With {name}, XLA's convolutions fail in {installed_tensorflow()}."
    return None


def pip_can_replace_cudnn() -> bool:
    """Returns whether a cuDNN from pip would be used, which it is not if the site's is found first."""
    if is_on_library_path(CUDNN):
        return False
    return installed_tensorflow().is_in_this_environment or CUDNN in pip_libraries()


def cudnn_remedy(gpus: Capabilities) -> str:
    command = f"pip install '{cudnn_requirement(gpus)}'"
    if pip_can_replace_cudnn():
        return f"Run: {command}"
    return f"Load another cuDNN, or run `{command}` and put its nvidia/cudnn/lib first in LD_LIBRARY_PATH."
