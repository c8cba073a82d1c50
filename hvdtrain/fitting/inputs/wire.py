"""Micro-batches as bytes, for the way from the rank that reads them to the rank that trains on them."""

import itertools
import json
import math
from collections.abc import Sequence

import numpy as np

from hvdtrain.data.feeding.feed import MicroBatch
from hvdtrain.fitting.batch import BatchLayout

_ALIGNMENT = 64  # TensorFlow copies an array that starts elsewhere.


def _padding(size: int) -> int:
    return -size % _ALIGNMENT


def encoded(micro_batches: Sequence[MicroBatch]) -> list[np.ndarray]:
    """Pieces of bytes: the header's size, the header, and the arrays. Text goes as its lengths and bytes."""
    if not micro_batches:
        return []
    shapes = [[first_slot, [array.shape for array in rows.values()]] for rows, first_slot in micro_batches]
    header = json.dumps(shapes).encode()
    arrays: list[np.ndarray] = [np.array([len(header)], np.int64), np.frombuffer(header, np.uint8)]
    for rows, _ in micro_batches:
        for array in rows.values():
            if array.dtype == object:
                texts = array.ravel().tolist()
                arrays += [
                    np.array(list(map(len, texts)), np.int64),
                    np.frombuffer(b"".join(texts), np.uint8),
                ]
            else:
                arrays.append(array)
    pieces = []
    for part in arrays:
        pieces += [part.ravel().view(np.uint8), np.zeros(_padding(part.nbytes), np.uint8)]
    return pieces


class _Message:
    def __init__(self, content: np.ndarray) -> None:
        self._content = content
        self._offset = 0

    def array(self, shape: Sequence[int], dtype: np.dtype | type) -> np.ndarray:
        if np.dtype(dtype) == object:
            ends = np.cumsum(self.array([math.prod(shape)], np.int64)).tolist()
            joined = self.array([max(ends, default=0)], np.uint8).tobytes()
            texts = [joined[start:stop] for start, stop in itertools.pairwise([0, *ends])]
            return np.array(texts, object).reshape(shape)
        size = math.prod(shape) * np.dtype(dtype).itemsize
        piece = self._content[self._offset : self._offset + size]
        self._offset += size + _padding(size)
        return piece.view(dtype).reshape(shape)


def decoded(content: np.ndarray, layout: BatchLayout) -> list[MicroBatch]:
    if not len(content):
        return []
    message = _Message(content)
    header = message.array(message.array([1], np.int64).tolist(), np.uint8).tobytes()
    micro_batches = []
    for first_slot, shapes in json.loads(header):
        arrays = [message.array(shape, slot.dtype) for shape, slot in zip(shapes, layout.slots, strict=True)]
        micro_batches.append(MicroBatch(dict(zip(layout.names, arrays, strict=True)), first_slot))
    return micro_batches
