"""What HDF5, NetCDF and Zarr share: named arrays with attributes, as rows or as one sample."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from hvdtrain.formats.arrays.netcdf import Conventions, Variable, conventions_of, time_units_of, units_of
from hvdtrain.formats.arrays.stored_array import OneSample, StoredArray
from hvdtrain.formats.info import FileInfo, FileSource, Probe, common_length
from hvdtrain.formats.roles import Roles, require_no_resizing
from hvdtrain.formats.source import Box, Rows, field_of, require_numbers


@dataclass(kw_only=True)
class VariableLayout:
    name: str
    conventions: Conventions | None = None


Layout = TypeVar("Layout", bound=VariableLayout)


def describe_variables(
    variables: Mapping[str, Variable], layouts: dict[str, Layout], roles: Roles, probe: Probe
) -> FileInfo[dict[str, Layout]]:
    info = FileInfo(0, {}, layouts)
    first_axis = 0 if roles.is_one_sample else 1  # Of a sample.
    bytes_and_chunks = [(0, 1)]
    for key, variable in variables.items():
        require_numbers(variable.dtype, f'{probe.path}: "{variable.name}"')
        conventions, warnings, faults = conventions_of(variable, probe.path, probe.selection)
        layouts[key].conventions = conventions
        info.warnings += warnings
        info.faults += faults
        dtype = conventions.dtype if conventions else variable.dtype
        info.fields[key] = field_of(variable.shape[first_axis:], dtype)
        chunk = variable.chunk or (1,) * len(variable.shape)
        info.tiles[key] = list(chunk[first_axis:])
        if any(variable.axes):
            info.axes[key] = ["file", *variable.axes] if roles.is_one_sample else list(variable.axes)
        if units := time_units_of(variable):
            info.time_units[key] = units
        elif own := units_of(variable):
            info.units[variable.name] = own
        if chunk and not roles.is_one_sample:
            bytes_and_chunks.append((info.fields[key].nbytes, chunk[0]))
    if variables and roles.is_one_sample:
        require_no_resizing(probe)
        info.length = 1
    elif variables:
        info.length = common_length({found.name: found.shape for found in variables.values()}, probe.path)
    _, info.chunks = max(bytes_and_chunks)  # Blocks follow the chunks of the array with the most bytes.
    return roles.noted_in(info, probe)


class VariableFile(FileSource[dict[str, Layout]], Generic[Layout]):
    def __init__(self, path: str, info: FileInfo[Any], class_numbers: Mapping[str, int]) -> None:
        super().__init__(path, info, class_numbers)
        self._arrays = {key: self.open_array(layout) for key, layout in self.layout.items()}
        if info.is_one_sample:
            self._arrays = {key: OneSample(array) for key, array in self._arrays.items()}

    def open_array(self, layout: Layout) -> StoredArray:
        raise NotImplementedError

    def _unpacked(self, key: str, stored: np.ndarray, first_sample: int) -> np.ndarray:
        layout = self.layout[key]
        if layout.conventions is None:
            return stored
        return layout.conventions.unpack(stored, f'{self.path}: "{layout.name}"', first_sample)

    def read(self, start: int, stop: int) -> Rows:
        return {
            key: self._unpacked(key, array.read(start, stop), start) for key, array in self._arrays.items()
        }

    def read_into(self, start: int, stop: int, out: Rows) -> None:
        for key, array in self._arrays.items():
            if self.layout[key].conventions is None:
                array.read_into(start, stop, out[key])
            else:
                out[key][...] = self._unpacked(key, array.read(start, stop), start)

    def read_box(self, sample: int, boxes: Mapping[str, Box]) -> Rows:
        parts = {}
        for key, array in self._arrays.items():
            stored = array.read_box((slice(sample, sample + 1), *boxes.get(key, ())))
            parts[key] = self._unpacked(key, stored, sample)[0, ...]
        return parts
