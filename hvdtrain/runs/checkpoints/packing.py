"""A run's variables as one row of bytes, of which each rank of a host copies its share."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from hvdtrain.upstream.tensorflow_internals import Compiled, on_host

# Smaller variables are joined where they live, since each copy from there has a price of its own.
_LARGE_BYTES = 1 << 16


class Place(NamedTuple):
    name: str
    dtype: str
    shape: list[int]
    start: int


def bytes_of(values: Any) -> np.ndarray:
    return on_host(values).ravel().view(np.uint8)


def size_of(values: Iterable[tf.Tensor | tf.Variable]) -> int:
    """Returns the number of bytes of all the values together."""
    return sum(math.prod(value.shape) * value.dtype.size for value in values)


def _bundles(variables: Mapping[str, tf.Variable]) -> list[list[str]]:
    """Returns the names of the variables in bundles that are copied together, the largest bundle first."""
    bundles = []
    small = defaultdict(list)
    for name, variable in variables.items():
        if size_of([variable]) >= _LARGE_BYTES:
            bundles.append([name])
        else:
            small[variable.dtype].append(name)
    bundles += small.values()
    return sorted(bundles, key=lambda names: -size_of(variables[name] for name in names))


def _joined(bundle: list[tf.Variable]) -> tf.Tensor:
    if len(bundle) == 1:
        return tf.convert_to_tensor(bundle[0])
    flat = tf.constant([-1])
    return tf.concat([tf.raw_ops.Reshape(tensor=variable, shape=flat) for variable in bundle], 0)


class Packing:
    def __init__(self, variables: Mapping[str, tf.Variable], rank: int, ranks: int) -> None:
        """Divides the variables among the ranks. `rank` and `ranks` count on this host."""
        starts = {}
        loads = [0] * ranks
        own_bundles = []
        self._own_spans = []
        self._own_names: list[list[str]] = []
        self.size = 0
        for names in _bundles(variables):
            first = self.size
            for name in names:
                starts[name] = self.size
                self.size += size_of([variables[name]])
            # A tie goes to the last rank, since the first rank of a host has the record to write.
            taker = min(reversed(range(ranks)), key=loads.__getitem__)
            loads[taker] += self.size - first
            if taker == rank:
                own_bundles.append([variables[name] for name in names])
                self._own_names.append(names)
                self._own_spans.append(slice(first, self.size))
        self.places = [
            Place(name, variable.dtype.name, variable.shape.as_list(), starts[name])
            for name, variable in variables.items()
        ]
        self._read = Compiled(lambda: [_joined(bundle) for bundle in own_bundles], [])

    def copied_alone(self, names: Collection[str]) -> set[str]:
        """Returns those of the variables that are in this rank's share, and can be left out of a copy."""
        return {own[0] for own in self._own_names if len(own) == 1}.intersection(names)

    def copy_share(self, row: np.ndarray, but_for: Collection[str] = ()) -> None:
        if self._own_spans:
            for names, span, values in zip(self._own_names, self._own_spans, self._read(), strict=True):
                if not all(name in but_for for name in names):
                    row[span] = bytes_of(values)


def unpacked(row: np.ndarray, places: list[Place]) -> dict[str, tf.Tensor]:
    values = {}
    with tf.device("CPU:0"):
        for name, dtype_name, shape, start in places:
            dtype = tf.as_dtype(dtype_name)
            stop = start + math.prod(shape) * dtype.size
            values[name] = tf.constant(row[start:stop].view(dtype.as_numpy_dtype).reshape(shape))
    return values
