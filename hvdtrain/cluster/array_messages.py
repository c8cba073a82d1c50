"""Turns a list of arrays into bytes that ranks can send. An array of objects holds texts as bytes."""

import itertools
import json
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

_ALIGNMENT = 64  # TensorFlow copies an array that starts elsewhere.


def _padding(size: int) -> int:
    return -size % _ALIGNMENT


def json_bytes(value: Any) -> np.ndarray:
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


def joined(pieces: Iterable[np.ndarray]) -> np.ndarray:
    """Returns pieces of bytes end to end. There may be none."""
    return np.concatenate([np.empty(0, np.uint8), *pieces])


def encoded(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Returns pieces of bytes: the header's size, the header, and the arrays. No arrays take no bytes."""
    if not arrays:
        return []
    arrays = [array.astype(object) if array.dtype.kind in "US" else array for array in arrays]
    header = json_bytes([[array.shape, array.dtype.name] for array in arrays])
    parts: list[np.ndarray] = [np.array([len(header)], np.int64), header]
    for array in arrays:
        if array.dtype == object:
            texts = [text.encode() if isinstance(text, str) else text for text in array.ravel().tolist()]
            parts += [np.array(list(map(len, texts)), np.int64), np.frombuffer(b"".join(texts), np.uint8)]
        else:
            parts.append(array.astype(array.dtype.name, copy=False))
    pieces = []
    for part in parts:
        pieces += [part.ravel().view(np.uint8), np.zeros(_padding(part.nbytes), np.uint8)]
    return pieces


class _Message:
    def __init__(self, content: np.ndarray) -> None:
        self._content = content
        self._offset = 0

    def array(self, shape: Sequence[int], dtype: str) -> np.ndarray:
        if dtype == "object":
            ends = np.cumsum(self.array([math.prod(shape)], "int64")).tolist()
            content = self.array([max(ends, default=0)], "uint8").tobytes()
            texts = [content[start:stop] for start, stop in itertools.pairwise([0, *ends])]
            return np.array(texts, object).reshape(shape)
        size = math.prod(shape) * np.dtype(dtype).itemsize
        piece = self._content[self._offset : self._offset + size]
        self._offset += size + _padding(size)
        return piece.view(dtype).reshape(shape)


def decoded(content: np.ndarray) -> list[np.ndarray]:
    if not len(content):
        return []
    message = _Message(content)
    header = message.array(message.array([1], "int64").tolist(), "uint8").tobytes()
    return [message.array(shape, dtype) for shape, dtype in json.loads(header)]
