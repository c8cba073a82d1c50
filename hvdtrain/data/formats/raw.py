"""Arrays whose bytes lie one after the other in a stream: .npy, .npz, IDX and contiguous HDF5."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from hvdtrain.data.formats.info import FileInfo, FileSource
from hvdtrain.data.formats.streams import open_stream
from hvdtrain.data.source import Rows


def raw_layout(
    shape: tuple[int, ...],
    dtype: np.dtype,
    offset: int,
    *,
    origin: int = 0,
    compression: str | None = None,
    fortran: bool = False,
    member: str | None = None,
) -> dict[str, Any]:
    """`origin` is where the stream starts in the file; `offset`, where the values start in the stream."""
    return {
        "shape": [int(size) for size in shape],
        "dtype": np.lib.format.dtype_to_descr(dtype) if dtype.names else dtype.str,
        "offset": offset,
        "origin": origin,
        "compression": compression,
        "fortran": fortran and math.prod(shape[1:]) > 1,
        "member": member,
    }


class RawArray:
    def __init__(self, path: str, layout: Mapping[str, Any], chunk: int = 1) -> None:
        self._length, *self._shape = layout["shape"]
        descr: Any = layout["dtype"] if isinstance(layout["dtype"], str) else [*map(tuple, layout["dtype"])]
        self._dtype = np.lib.format.descr_to_dtype(descr)
        self._offset, self._fortran, self._member = layout["offset"], layout["fortran"], layout["member"]
        self._row_bytes = math.prod(self._shape) * self._dtype.itemsize
        marks = range(chunk, self._length, chunk) if layout["compression"] else ()
        self._stream = open_stream(
            path,
            layout["compression"],
            layout["origin"],
            [self._offset + row * self._row_bytes for row in marks],
        )
        self._is_compressed = bool(layout["compression"])

    def _read_columns(self, start: int, stop: int) -> np.ndarray:
        """In Fortran order a sample is spread over the whole array."""
        count, item = math.prod(self._shape), self._dtype.itemsize
        if self._is_compressed:
            columns = self._stream.read(self._offset, self._length * self._row_bytes).view(self._dtype)
            columns = columns.reshape(count, self._length)[:, start:stop]
        else:
            where = self._stream.origin + self._offset
            columns = np.memmap(self._stream.path, (np.void, item), "r", where, (count, self._length))
            columns = np.array(columns[:, start:stop]).view(self._dtype)
        return columns.reshape(*self._shape[::-1], stop - start).T

    def read(self, start: int, stop: int) -> np.ndarray:
        if self._fortran:
            rows = self._read_columns(start, stop)
        else:
            rows = np.empty((stop - start, *self._shape), self._dtype)
            self._stream.read_into(self._offset + start * self._row_bytes, rows)
        return rows[self._member] if self._member else rows

    def read_into(self, start: int, stop: int, out: np.ndarray) -> None:
        if self._fortran or out.dtype != self._dtype:
            out[...] = self.read(start, stop)
        else:
            self._stream.read_into(self._offset + start * self._row_bytes, out)


class ArrayFile(FileSource):
    """A file of one array per key, each with a layout of its own."""

    def __init__(self, path: str, info: FileInfo, classes: Mapping[str, int]) -> None:
        super().__init__(path, info, classes)
        self._arrays = {key: self._open(layout) for key, layout in info.layout.items()}

    def _open(self, layout: Mapping[str, Any]) -> Any:
        return RawArray(self.path, layout, self.info.chunks if isinstance(self.info.chunks, int) else 1)

    def read(self, start: int, stop: int) -> Rows:
        return {key: array.read(start, stop) for key, array in self._arrays.items()}

    def read_into(self, start: int, stop: int, out: Rows) -> None:
        for key, array in self._arrays.items():
            array.read_into(start, stop, out[key])
