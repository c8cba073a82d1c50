"""Memory that TensorFlow can use without copying or faulting it in."""

import ctypes
import math
import os
from typing import Any

import numpy as np

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def aligned_empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Returns an empty array on a 64-byte boundary, which TensorFlow can take without a copy."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.empty(size + 64, np.uint8)
    offset = -raw.ctypes.data % 64
    return raw[offset : offset + size].view(dtype).reshape(shape)


def keep_freed_memory() -> None:
    """Makes glibc keep freed memory.

    It would otherwise return a step's tensors to the kernel, and the next step would fault every page in
    again.
    """
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt and not any(name.startswith("MALLOC_") for name in os.environ):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # The most that glibc allows.
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)
