"""Samples that can be read by position."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from hvdtrain.errors import InputError

Rows = dict[str, np.ndarray]


class Field(NamedTuple):
    """One sample's shape and dtype."""

    shape: tuple[int, ...]
    dtype: str

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def __str__(self) -> str:
        return f"{self.shape} {self.dtype}"


def field_of(sample_shape: tuple[int, ...] | list[int], dtype: Any) -> Field:
    """The field in native byte order, which is how batches hold it."""
    return Field(tuple(int(size) for size in sample_shape), np.dtype(dtype).name)


def describe(fields: Mapping[str, Field]) -> str:
    return ", ".join(f"{name} {found}" for name, found in fields.items())


def require_numbers(dtype: np.dtype, what: str) -> None:
    if dtype.kind not in "biufc":
        raise InputError(f"{what} holds {dtype}, not numbers. Choose numeric data, or read it with a Source.")


class Source(ABC):
    """A length, and reads of a range of samples. `read` is called from several threads at once."""

    # Samples that cost no more to read together than apart, such as a compressed chunk's.
    chunk: int = 1

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, start: int, stop: int) -> Mapping[str, np.ndarray]:
        """Samples `start` to `stop`, as an array per name with the sample on the first axis."""

    def read_into(self, start: int, stop: int, out: Rows) -> None:
        """Like `read`, into given arrays. Override it where that saves a copy."""
        for key, values in self.read(start, stop).items():
            out[key][...] = values


class Arrays(Source):
    """Arrays in memory, or memory-mapped."""

    def __init__(self, arrays: Mapping[str, Any]) -> None:
        self.arrays = {name: np.asarray(array) for name, array in arrays.items()}
        shapes = {name: array.shape for name, array in self.arrays.items()}
        if len({shape[:1] for shape in shapes.values()}) != 1 or () in shapes.values():
            raise InputError(
                f"The arrays need the same number of samples on their first axis, but are {shapes}."
            )

    def __len__(self) -> int:
        return len(next(iter(self.arrays.values())))

    def read(self, start: int, stop: int) -> Rows:
        return {name: array[start:stop] for name, array in self.arrays.items()}
