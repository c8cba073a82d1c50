"""NetCDF-3 files: classic, with 64-bit offsets, and CDF-5.

The header is parsed here, since the netCDF4 library does not tell where the values lie, reads on one thread
at a time, and takes the missing end of a file for zeros.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from hvdtrain.formats.arrays.coordinates import Find
from hvdtrain.formats.arrays.named_arrays import VariableFile, VariableLayout, describe_variables
from hvdtrain.formats.arrays.netcdf import Variable
from hvdtrain.formats.arrays.strided import StridedArray, c_strides
from hvdtrain.formats.info import FileInfo, Inventory, Probe, missing
from hvdtrain.formats.roles import roles_of_group
from hvdtrain.formats.storage.handles import cut_short
from hvdtrain.formats.storage.locations import size_of
from hvdtrain.formats.storage.streams import header_cursor

_DTYPES = dict(enumerate(["i1", "S1", ">i2", ">i4", ">f4", ">f8", "u1", ">u2", ">u4", ">i8", ">u8"], start=1))
_DIMENSIONS, _VARIABLES, _ATTRIBUTES = 10, 11, 12
_ALIGNMENT = 4


@dataclass
class Netcdf3Layout(VariableLayout):
    offset: int
    shape: tuple[int, ...]
    dtype: str
    strides: tuple[int, ...]

    def open(self, path: str) -> StridedArray:
        return StridedArray(path, self.offset, self.shape, np.dtype(self.dtype), self.strides)


class _Entry(NamedTuple):
    """A variable as the header has it. The records' axis has the size 0."""

    name: str
    axes: list[str]
    sizes: list[int]
    attributes: dict[str, Any]
    dtype: np.dtype
    offset: int

    @property
    def has_records(self) -> bool:
        return self.sizes[:1] == [0]

    @property
    def row_bytes(self) -> int:
        return math.prod(self.sizes[1:]) * self.dtype.itemsize


def _padded(size: int) -> int:
    return size + -size % _ALIGNMENT


class _Header:
    def __init__(self, path: str) -> None:
        self._path = path
        self._cursor = header_cursor(path)
        version = self._bytes(4)[3]
        self._count_bytes = 8 if version == 5 else 4
        self._offset_bytes = 4 if version == 1 else 8
        records = self._count()
        is_streamed = records == 256**self._count_bytes - 1  # The writer could not go back to count them.
        self.records = None if is_streamed else records
        self._dimensions = [(self._name(), self._count()) for _ in self._list(_DIMENSIONS)]
        self._attributes()
        self.entries = [self._entry() for _ in self._list(_VARIABLES)]

    def _bytes(self, size: int) -> bytes:
        content = self._cursor.read(_padded(size))
        if len(content) < size:
            raise cut_short(self._path, self._cursor.position)
        return content[:size]

    def _number(self, size: int) -> int:
        return int.from_bytes(self._bytes(size), "big")

    def _count(self) -> int:
        return self._number(self._count_bytes)

    def _name(self) -> str:
        return self._bytes(self._count()).decode(errors="replace")

    def _list(self, tag: int) -> range:
        if self._number(4) not in (0, tag):
            raise ValueError("its header is damaged")
        return range(self._count())

    def _attributes(self) -> dict[str, Any]:
        attributes: dict[str, Any] = {}
        for _ in self._list(_ATTRIBUTES):
            name, dtype = self._name(), np.dtype(_DTYPES[self._number(4)])
            content = self._bytes(self._count() * dtype.itemsize)
            attributes[name] = content.rstrip(b"\0") if dtype.kind == "S" else np.frombuffer(content, dtype)
        return attributes

    def _entry(self) -> _Entry:
        name = self._name()
        dimensions = [self._dimensions[self._count()] for _ in range(self._count())]
        attributes = self._attributes()
        dtype = np.dtype(_DTYPES[self._number(4)])
        self._count()  # This skips the size, which overflows for large variables.
        axes, sizes = [axis for axis, _ in dimensions], [size for _, size in dimensions]
        return _Entry(name, axes, sizes, attributes, dtype, self._number(self._offset_bytes))


def _layouts(header: _Header, path: str) -> Iterator[Netcdf3Layout]:
    """Yields each variable's layout, and refuses a file that is cut short.

    A record has one row of each variable that has records. The rows are padded unless there is only one.
    """
    file_size = size_of(path)
    recorded = [entry for entry in header.entries if entry.has_records]
    record_bytes = sum(_padded(entry.row_bytes) for entry in recorded)
    if len(recorded) == 1:
        record_bytes = recorded[0].row_bytes
    records = header.records or 0
    if header.records is None and recorded:
        records = math.ceil((file_size - recorded[0].offset - _ALIGNMENT + 1) / record_bytes)
    for entry in header.entries:
        shape, strides = tuple(entry.sizes), c_strides(entry.sizes, entry.dtype.itemsize)
        end = entry.offset + math.prod(shape) * entry.dtype.itemsize
        if entry.has_records:
            shape, strides = (records, *shape[1:]), (record_bytes, *strides[1:])
            end = entry.offset + (records - 1) * record_bytes + entry.row_bytes
        if 0 not in shape and file_size < end:
            raise cut_short(path, file_size)
        yield Netcdf3Layout(entry.offset, shape, entry.dtype.str, strides, name=entry.name)


def _variables(path: str) -> tuple[dict[str, Variable], dict[str, Netcdf3Layout]]:
    header = _Header(path)
    layouts = {layout.name: layout for layout in _layouts(header, path)}

    def variable(entry: _Entry) -> Variable:
        layout = layouts[entry.name]

        def read(index: Any) -> np.ndarray:
            box = (slice(0, index + 1),) if isinstance(index, int) else ()
            return layout.open(path).read_box(box)[index]

        return Variable(entry.name, layout.shape, entry.dtype, entry.attributes, read, entry.axes, None, True)

    return {entry.name: variable(entry) for entry in header.entries}, layouts


class Netcdf3File(VariableFile[Netcdf3Layout]):
    layout_type = dict[str, Netcdf3Layout]

    @classmethod
    def probe(cls, probe: Probe) -> FileInfo[dict[str, Netcdf3Layout]]:
        held, stored = _variables(probe.path)
        roles = roles_of_group(probe, held.__contains__, held.keys)
        for key, name in roles.names.items():
            if name not in held:
                raise missing(key, "variable", name, probe.path, {name: held[name].shape for name in held})
        variables = {key: held[name] for key, name in roles.names.items()}
        layouts = {key: stored[name] for key, name in roles.names.items()}
        return describe_variables(variables, layouts, lambda beside: held.get, roles, probe)

    @classmethod
    def inventory(cls, probe: Probe) -> Inventory:
        return Inventory([entry.name for entry in _Header(probe.path).entries])

    @classmethod
    @contextmanager
    def finding(cls, path: str, beside: str) -> Iterator[Find]:
        yield _variables(path)[0].get

    def open_array(self, layout: Netcdf3Layout) -> StridedArray:
        return layout.open(self.path)
