"""Arrays, tensors and data frames, and nests of them."""

import math
from functools import cached_property
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from hvdtrain.errors import InputError
from hvdtrain.fitting.batch import Batch, Leaves, cut, leaves_of, nested_like, rows_in, standardized
from hvdtrain.fitting.inputs.base import Span, digest
from hvdtrain.fitting.inputs.by_sample import BySample
from hvdtrain.fitting.inputs.reading import Reading
from hvdtrain.upstream.keras_internals import order_of_arrays

_MOST_BYTES_COMPARED = 256 << 20
_BYTES_WORTH_A_THREAD = 1 << 20


def _is_array(value: Any) -> bool:
    is_ragged_or_sparse = isinstance(value, tf.RaggedTensor | tf.SparseTensor) or hasattr(value, "tocoo")
    return value is None or is_ragged_or_sparse or hasattr(value, "__array__")


def are_arrays(x: Any) -> bool:
    return x is not None and all(map(_is_array, tf.nest.flatten(x)))


def _series_as_column(value: Any) -> Any:
    if hasattr(value, "to_frame") and hasattr(value, "iloc"):  # A pandas series is a table of one column.
        return np.asarray(value)[:, None]
    return value


def _taken(leaf: Any, samples: np.ndarray) -> Any:
    if isinstance(leaf, tf.RaggedTensor):
        taken = tf.gather(leaf, samples)
    elif isinstance(leaf, _SparseRows):
        taken = leaf.take(samples)
    else:
        taken = leaf[samples]
    dtype = tf.as_dtype(taken.dtype)
    if not dtype.is_floating or dtype == keras.config.floatx():
        return taken
    floatx = keras.config.floatx()
    return taken.astype(floatx) if isinstance(taken, np.ndarray) else tf.cast(taken, floatx)


class _SparseRows:
    """A sparse tensor whose entries are kept by row, since TensorFlow cannot gather from a sparse tensor."""

    def __init__(self, tensor: tf.SparseTensor) -> None:
        tensor = tf.sparse.reorder(tensor)
        self.shape = tuple(tensor.shape)
        by_row = tf.RaggedTensor.from_value_rowids
        self._places = by_row(tensor.indices[:, 1:], tensor.indices[:, 0], self.shape[0])
        self._values = by_row(tensor.values, tensor.indices[:, 0], self.shape[0])

    def take(self, samples: np.ndarray) -> tf.SparseTensor:
        places, values = tf.gather(self._places, samples), tf.gather(self._values, samples)
        indices = tf.concat([places.value_rowids()[:, None], places.values], axis=1)
        return tf.SparseTensor(indices, values.values, (len(samples), *self.shape[1:]))


def whole_batch(x: Any, y: Any, weight: Any, key: str) -> Batch:
    """Returns all samples as one batch, and refuses arrays that differ in their number of samples."""
    if not all(map(_is_array, tf.nest.flatten([y, weight]))):
        raise InputError(f"{key}: y and sample_weight must be arrays, as x is. Convert lists with np.array.")
    x, y, weight = standardized(tf.nest.map_structure(_series_as_column, (x, y, weight)))
    if tf.nest.is_nested(y) and isinstance(weight, np.ndarray):
        weight = tf.nest.map_structure(lambda output: weight, y)
    batch = keras.utils.pack_x_y_sample_weight(x, y, weight)
    counts = list(map(rows_in, leaves_of(batch)))
    if len(set(counts)) != 1 or None in counts:
        raise InputError(f"{key}: the arrays need the same number of samples, but have {counts}.")
    return batch


def split_off_end(batch: Batch, fraction: float) -> tuple[Batch, Batch]:
    """Returns the batch's start and its last `fraction`. As in Keras, it is cut before any shuffling."""
    leaves = leaves_of(batch)
    samples = rows_in(leaves[0]) or 0
    edge = math.floor(samples * (1.0 - fraction))
    if not 0 < edge < samples:
        raise InputError(f"validation_split: {fraction} of {samples} samples leaves one side with none.")

    def part(start: int, stop: int) -> Batch:
        return nested_like(batch, [cut(leaf, range(start, stop)) for leaf in leaves])

    return part(0, edge), part(edge, samples)


class ArrayInput(BySample):
    """Data in arrays. `whole` comes from `whole_batch`. Memory-mapped arrays stay on disk."""

    users_seed: int | None = None  # It is the global seed that the user has given TensorFlow on rank 0.

    def __init__(self, whole: Batch, reading: Reading) -> None:
        self._whole = whole = reading.prepared(whole)
        self._stored = [
            _SparseRows(leaf) if isinstance(leaf, tf.SparseTensor) else leaf for leaf in leaves_of(whole)
        ]
        super().__init__(rows_in(self._stored[0]) or 0, reading)
        arrays = [leaf for leaf in self.layout.example if isinstance(leaf, np.ndarray)]
        self._batch_bytes = sum(array.nbytes for array in arrays)
        self.is_slow = self._batch_bytes > _BYTES_WORTH_A_THREAD * reading.cluster.size
        self._description = self._described()
        reading.require_same_on_all_ranks(self._description)

    def _order(self, span: Span) -> np.ndarray:
        if span.has_own_order or not self.reading.shuffle or self._keras_order is None:
            return super()._order(span)
        return self._keras_order

    @cached_property
    def _keras_order(self) -> np.ndarray | None:
        return order_of_arrays(self._samples, self.batch_size, self.reading.shuffle, self.users_seed)

    def _leaves(self, samples: np.ndarray, pass_number: int) -> Leaves:
        return [_taken(leaf, samples) for leaf in self._stored]

    def _batch(self, samples: np.ndarray, pass_number: int) -> Batch:
        return nested_like(self._whole, self._leaves(samples, pass_number))

    def _described(self) -> str:
        """Returns the data's size, shapes and fingerprint. Of large data, it reads evenly spread samples."""
        stride = math.ceil(self._batch_bytes * self.length / _MOST_BYTES_COMPARED) or 1
        compared = np.arange(0, self._samples, stride)
        pieces = np.array_split(compared, 16)
        digests = [digest(leaf) for piece in pieces if len(piece) for leaf in self._leaves(piece, 0)]
        shapes = ", ".join(
            f"{tuple(leaf.shape[1:])} {tf.as_dtype(leaf.dtype).name}" for leaf in self.layout.example
        )
        return f"{self._samples:,} samples of {shapes}, fingerprint {digest(np.array(digests)):08x}"

    def describe(self) -> str:
        return self._description
