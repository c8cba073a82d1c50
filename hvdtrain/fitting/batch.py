"""A batch as users give it, which is any nest of arrays, and as the step takes it, which is a flat list."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from hvdtrain.errors import InputError
from hvdtrain.formats.source import Rows
from hvdtrain.train.step.batch_signature import Shape, Slot, padded_end_to_end

Batch = Any  # A batch is x, (x,), (x, y) or (x, y, sample_weight). Each part is an array or a nest of arrays.
Leaves = list[Any]  # These are the arrays of a batch. Ragged and sparse ones are TensorFlow's tensors.

KERAS_BATCH_SIZE = 32  # Keras takes this size where a call gives none.

_SINGLE_VALUES = (str, bytes, int, float, np.generic)


def _as_array(value: Any) -> np.ndarray:
    array = np.asarray(value)
    if array.dtype.kind not in "USO" or isinstance(value, tf.Tensor):
        return array
    items = array.ravel().tolist()
    if not all(isinstance(item, str | bytes) for item in items):
        odd = next(item for item in items if not isinstance(item, str | bytes))
        raise InputError(
            f"fit: an array of Python objects may hold only text, but this one holds {odd!r:.60}. Convert "
            "numbers with astype, pad lists to one length, and fill in missing text."
        )
    texts = [item.encode() if isinstance(item, str) else item for item in items]
    return np.array(texts, object).reshape(array.shape)


def standardized(batch: Batch) -> Batch:
    """Returns the batch with NumPy's arrays, text as bytes, and tuples for lists, as `train_step` gets it."""
    if isinstance(batch, Mapping):
        return {key: standardized(value) for key, value in batch.items()}
    is_list_of_values = isinstance(batch, list) and all(isinstance(item, _SINGLE_VALUES) for item in batch)
    if isinstance(batch, list | tuple) and not is_list_of_values:
        items = [standardized(item) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else tuple(items)
    if batch is None or isinstance(batch, tf.RaggedTensor | tf.SparseTensor):
        return batch
    if hasattr(batch, "tocoo"):  # It is one of SciPy's sparse matrices.
        entries = batch.tocoo()
        places = np.stack([entries.row, entries.col], axis=1)
        return tf.sparse.reorder(tf.SparseTensor(places, entries.data, entries.shape))
    return _as_array(batch)


def leaves_of(batch: Batch) -> Leaves:
    return [leaf for leaf in tf.nest.flatten(batch) if leaf is not None]


def nested_like(batch: Batch, leaves: Iterable[Any]) -> Batch:
    """Returns the batch with these leaves in the place of its own."""
    given = iter(leaves)
    return tf.nest.map_structure(lambda leaf: None if leaf is None else next(given), batch)


def rows_in(leaf: Any) -> int | None:
    """Returns an array's number of rows, or None for a single value, which belongs to the whole batch."""
    if isinstance(leaf, tf.RaggedTensor):
        return int(leaf.nrows())
    return leaf.shape[0] if len(leaf.shape) else None


def samples_of(leaves: Leaves) -> int:
    return next((count for count in map(rows_in, leaves) if count is not None), 1)


def cut(leaf: Any, piece: range) -> Any:
    if isinstance(leaf, tf.SparseTensor):
        start = [piece.start] + [0] * (leaf.shape.rank - 1)
        return tf.sparse.slice(leaf, start, [len(piece), *leaf.shape[1:]])
    return leaf[piece.start : piece.stop] if len(leaf.shape) else leaf


def _open_spec(leaf: Any) -> Any:
    """Returns the spec of a ragged or sparse tensor, with the number of samples left open."""
    shape = [None, *leaf.shape[1:]]
    if isinstance(leaf, tf.SparseTensor):
        return tf.SparseTensorSpec(shape, leaf.dtype)
    shape[: leaf.ragged_rank + 1] = [None] * (leaf.ragged_rank + 1)
    return tf.RaggedTensorSpec(shape, leaf.dtype, leaf.ragged_rank, leaf.row_splits.dtype)


def _with_known_sizes(leaf: Any, spec: Any) -> Any:
    """Writes the spec's sizes into a sparse tensor's `dense_shape`, from which ops learn its shape."""
    if not isinstance(leaf, tf.SparseTensor):
        return leaf
    return tf.SparseTensor(leaf.indices, leaf.values, tf.stack([leaf.dense_shape[0], *spec.shape[1:]]))


def _end_to_end(parts: Sequence[Any]) -> Any:
    if isinstance(parts[0], tf.SparseTensor):
        return tf.sparse.concat(0, list(parts), expand_nonconcat_dims=True)
    if isinstance(parts[0], tf.RaggedTensor):
        return tf.concat(parts, 0)
    return padded_end_to_end(parts, 0) if parts[0].ndim else parts[0]


class BatchLayout:
    """The nesting, dtypes and shapes that all batches share with the first.

    It turns a batch into flat `Rows` and back. The first array of those has an empty row for each sample.
    """

    def __init__(self, first: Batch, key: str) -> None:
        self._key = key
        self._first = first
        self.example = self.leaves(first)
        if not self.example:
            raise InputError(f"{key}: its first batch holds no arrays.")
        self.is_separable = self.can_separate(self.example)
        self._specs = [None if isinstance(leaf, np.ndarray) else _open_spec(leaf) for leaf in self.example]
        kinds: list[tuple[np.dtype, Shape, bool]] = [(np.dtype("uint8"), (None, 0), True)]
        for leaf, spec in zip(self.example, self._specs, strict=True):
            if spec is None:
                kinds.append((leaf.dtype, leaf.shape, self.is_separable and leaf.ndim > 0))
                continue
            for part in tf.nest.flatten(spec, expand_composites=True):
                kinds.append((np.dtype(part.dtype.as_numpy_dtype), tuple(part.shape), False))
        self.slots = [Slot(str(place), *kind) for place, kind in enumerate(kinds)]
        self.names = [slot.name for slot in self.slots]

    def __str__(self) -> str:
        def text(leaf: Any) -> str:
            dtype = tf.as_dtype(leaf.dtype).name
            return f"{dtype} of {len(leaf.shape)} axes"

        return ", ".join(map(text, self.example))

    def leaves(self, batch: Batch) -> Leaves:
        try:
            tf.nest.assert_same_structure(self._first, batch)
        except (ValueError, TypeError):
            now, first = (tf.nest.map_structure(lambda leaf: "*", nest) for nest in (batch, self._first))
            raise InputError(
                f"{self._key}: a batch is made up as {now}, but the first was {first}."
            ) from None
        return leaves_of(batch)

    def nested(self, leaves: Sequence[Any]) -> Batch:
        return nested_like(self._first, leaves)

    @staticmethod
    def can_separate(leaves: Leaves) -> bool:
        """Returns whether all arrays have a row for each sample, which those of a batch of graphs do not."""
        return len(set(map(rows_in, leaves)) - {None}) == 1

    def cut(self, leaves: Leaves, piece: range) -> Leaves:
        if len(piece) == samples_of(leaves):
            return leaves
        if not self.can_separate(leaves):
            raise InputError(
                f"{self._key}: the arrays of a batch have {list(map(rows_in, leaves))} rows, so it cannot be "
                "shared among ranks. Give each a row for each sample."
            )
        return [cut(leaf, piece) for leaf in leaves]

    def rows(self, leaves: Leaves) -> Rows:
        arrays = [np.empty((samples_of(leaves), 0), np.uint8)]
        for leaf, spec in zip(leaves, self._specs, strict=True):
            if spec is None:
                arrays.append(leaf)
            elif spec.is_compatible_with(leaf):
                arrays += map(np.asarray, tf.nest.flatten(leaf, expand_composites=True))
            else:
                raise InputError(f"{self._key}: a batch holds {leaf.shape}, where the first held {spec}.")
        return dict(zip(self.names, map(self._cast_for_slot, arrays, self.slots), strict=True))

    def _cast_for_slot(self, array: np.ndarray, slot: Slot) -> np.ndarray:
        if array.dtype == slot.dtype and array.ndim == len(slot.shape):
            return array
        is_text = "O" in (array.dtype.kind, slot.dtype.kind)
        if array.ndim == len(slot.shape) and not is_text:
            cast = array.astype(slot.dtype)
            if slot.dtype.kind == "f" or np.array_equal(cast, array):
                return cast
        raise InputError(
            f"{self._key}: a batch holds {array.shape} {array.dtype}, where the first held {slot.shape} "
            f"{slot.dtype}. Give all batches the same dtypes and numbers of axes."
        )

    def as_batch(self, arguments: Sequence[tf.Tensor]) -> Batch:
        specs = [tf.TensorSpec(None) if spec is None else spec for spec in self._specs]
        leaves = tf.nest.pack_sequence_as(specs, list(arguments[1:]), expand_composites=True)
        return self.nested(list(map(_with_known_sizes, leaves, specs)))

    def leaves_in(self, rows: Rows) -> Leaves:
        """Returns the leaves from which the method `rows` made these rows."""
        arrays = list(rows.values())
        return self.leaves(self.as_batch(arrays)) if any(self._specs) else arrays[1:]

    def joined(self, pieces: Sequence[Sequence[np.ndarray]]) -> list[np.ndarray]:
        """Returns the arrays of one batch, from those of its pieces."""
        by_leaf = zip(*(self.leaves(self.as_batch(arrays)) for arrays in pieces), strict=True)
        return list(self.rows(list(map(_end_to_end, by_leaf))).values())
