"""Ways to read an HDF5 dataset. h5py has one lock for all threads, so the common layouts go around it."""

import itertools
import math
import zlib
from dataclasses import dataclass

import h5py
import numpy as np

from hvdtrain.data.formats.handles import hdf5_dataset
from hvdtrain.errors import InputError
from hvdtrain.internals.h5py_internals import read_stored_chunk

_SHUFFLE, _DEFLATE = h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_DEFLATE
OWN_FILTERS: tuple[list[int], ...] = ([], [_DEFLATE], [_SHUFFLE, _DEFLATE])


@dataclass
class ChunkLayout:
    sample_shape: tuple[int, ...]
    chunk_shape: tuple[int, ...]
    dtype: str
    filters: list[int]  # One of OWN_FILTERS.


def _damaged(path: str, name: str, sample: int, error: Exception) -> InputError:
    return InputError(f'{path}: "{name}" is damaged near sample {sample} ({error}). Copy the file again.')


@dataclass
class LibraryArray:
    """Any dataset, through h5py."""

    path: str
    name: str
    is_transposed: bool = False  # The samples are on the last axis, and all axes are reversed.

    def read(self, start: int, stop: int) -> np.ndarray:
        dataset = hdf5_dataset(self.path, self.name)
        try:
            return dataset[..., start:stop].T if self.is_transposed else dataset[start:stop]
        except OSError as error:
            if "filter returned failure" in str(error):
                raise _damaged(self.path, self.name, start, error) from None
            raise

    def read_into(self, start: int, stop: int, out: np.ndarray) -> None:
        out[...] = self.read(start, stop)


@dataclass
class ChunkedArray:
    """Asks h5py only for the stored bytes of a chunk, so that threads inflate side by side."""

    path: str
    name: str
    layout: ChunkLayout

    def _decode(self, dataset: h5py.Dataset, corner: tuple[int, ...]) -> np.ndarray:
        skipped_filters, stored = read_stored_chunk(dataset, corner)
        content: bytes | np.ndarray = stored
        dtype, shape = np.dtype(self.layout.dtype), self.layout.chunk_shape
        applied = [code for bit, code in enumerate(self.layout.filters) if not skipped_filters & (1 << bit)]
        if _DEFLATE in applied:
            try:
                content = zlib.decompress(stored, bufsize=math.prod(shape) * dtype.itemsize)
            except zlib.error as error:
                raise _damaged(self.path, self.name, corner[0], error) from None
        if _SHUFFLE in applied:
            byte_planes = np.frombuffer(content, np.uint8).reshape(dtype.itemsize, -1)
            content = np.stack(list(byte_planes), axis=1)
        return np.frombuffer(content, dtype).reshape(shape)

    def read_into(self, start: int, stop: int, out: np.ndarray) -> None:
        dataset = hdf5_dataset(self.path, self.name)
        rows, *sides = self.layout.chunk_shape
        first_rows = range(start - start % rows, stop, rows)
        inner_starts = [range(0, size, side) for size, side in zip(out.shape[1:], sides, strict=True)]
        for corner in itertools.product(first_rows, *inner_starts):
            first_row = corner[0]
            begin = max(first_row, start)
            inner = [slice(edge, edge + side) for edge, side in zip(corner[1:], sides, strict=True)]
            target = out[begin - start : first_row + rows - start, *inner]
            chunk = self._decode(dataset, corner)[begin - first_row :]
            # A chunk at an edge reaches past the dataset.
            target[...] = chunk[tuple(slice(size) for size in target.shape)]

    def read(self, start: int, stop: int) -> np.ndarray:
        out = np.empty((stop - start, *self.layout.sample_shape), self.layout.dtype)
        self.read_into(start, stop, out)
        return out
