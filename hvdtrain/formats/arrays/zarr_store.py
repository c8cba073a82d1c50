"""Zarr stores of version 2 or 3: a group, or one array. Attributes mean what they mean to xarray."""

import base64
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from hvdtrain.errors import InputError
from hvdtrain.formats.arrays.coordinates import Find
from hvdtrain.formats.arrays.named_arrays import VariableFile, VariableLayout, describe_variables
from hvdtrain.formats.arrays.netcdf import Variable
from hvdtrain.formats.arrays.zarr_arrays import ZarrArray, open_node
from hvdtrain.formats.info import FileInfo, Inventory, Probe, missing
from hvdtrain.formats.roles import roles_of_array, roles_of_group

_XARRAY_AXES = "_ARRAY_DIMENSIONS"
_NUMBERS = ("scale_factor", "add_offset", "_FillValue", "missing_value")
_UNUSED_BY_XARRAY = ("valid_range", "valid_min", "valid_max")
_TIME_STEPS = {
    "D": "days",
    "h": "hours",
    "m": "minutes",
    "s": "seconds",
    "ms": "milliseconds",
    "us": "microseconds",
    "ns": "nanoseconds",
}


@dataclass
class ZarrLayout(VariableLayout):
    member: str  # The array's folder in the store, or "" if the store is the array.
    shape: tuple[int, ...]


def _number(marker: Any) -> Any:
    """Decodes a number that JSON cannot hold: NaN or infinity as a word, or xarray's float in base 64."""
    if marker in ("NaN", "Infinity", "-Infinity"):
        return float(marker)
    if isinstance(marker, str) and len(marker) == 12 and marker.endswith("="):
        return struct.unpack("<d", base64.b64decode(marker))[0]
    return marker


def _variable(array: Any, name: str, path: str) -> Variable:
    stored = dict(array.attrs)
    attributes = {
        key: _number(value) if key in _NUMBERS else value
        for key, value in stored.items()
        if value is not None and key not in _UNUSED_BY_XARRAY
    }
    axes = getattr(array.metadata, "dimension_names", None) or stored.get(_XARRAY_AXES, ())
    # Without xarray's axes the fill value is only Zarr's default, 0, and marks nothing.
    if array.metadata.zarr_format == 2 and _XARRAY_AXES in stored and array.fill_value is not None:
        attributes["_FillValue"] = array.fill_value
    dtype = array.dtype
    if dtype.kind == "M":
        step, count = np.datetime_data(dtype)
        if count != 1 or step not in _TIME_STEPS:
            raise InputError(f'{path}: "{name}" is {dtype}. Store the times in days or a finer unit.')
        dtype = np.dtype("int64")
        attributes = {
            "units": f"{_TIME_STEPS[step]} since 1970-01-01",
            "calendar": "proleptic_gregorian",
            "_FillValue": np.iinfo(dtype).min,
        }
    if dtype.kind == "b":
        attributes.pop("_FillValue", None)
    names = [axis or "" for axis in axes]
    return Variable(name, array.shape, dtype, attributes, array.__getitem__, names, array.chunks)


def _finder(top: Any, path: str, beside: str) -> Find:
    def find(name: str) -> Variable | None:
        for group in () if hasattr(top, "shape") else PurePosixPath(beside).parents:
            if hasattr(node := top.get(str(group / name)), "shape"):
                return _variable(node, name, path)
        return None

    return cache(find)


def _contents(group: Any) -> dict[str, tuple[int, ...]]:
    with warnings.catch_warnings(action="ignore"):  # zarr warns of stray files in the store.
        members = group.members(max_depth=None)
    return {name: member.shape for name, member in sorted(dict(members).items()) if hasattr(member, "shape")}


class ZarrStore(VariableFile[ZarrLayout]):
    layout_type = dict[str, ZarrLayout]

    @classmethod
    def probe(cls, probe: Probe) -> FileInfo[dict[str, ZarrLayout]]:
        path = probe.path
        top = open_node(path)

        @cache
        def find(name: str) -> Any:
            """Returns the array of this name, or None if there is no such array."""
            node = top.get(name) if name else top
            return node if hasattr(node, "shape") else None

        if find("") is None:
            roles = roles_of_group(probe, lambda name: find(name) is not None, lambda: _contents(top))
        else:
            roles = roles_of_array(probe)
        variables, layouts = {}, {}
        for key, member in roles.names.items():
            if (array := find(member)) is None:
                raise missing(key, "array", member, path, _contents(top))
            name = member or path.rpartition("/")[2]
            variables[key] = _variable(array, name, path)
            layouts[key] = ZarrLayout(member.strip("/"), array.shape, name=name)
        info = describe_variables(variables, layouts, partial(_finder, top, path), roles, probe)
        info.members = sorted({layout.member for layout in layouts.values()})
        return info

    @classmethod
    def inventory(cls, probe: Probe) -> Inventory | None:
        top = open_node(probe.path)
        return None if hasattr(top, "shape") else Inventory(list(_contents(top)))

    @classmethod
    @contextmanager
    def finding(cls, path: str, beside: str) -> Iterator[Find]:
        yield _finder(open_node(path), path, beside)

    def open_array(self, layout: ZarrLayout) -> ZarrArray:
        path = f"{self.path}/{layout.member}".rstrip("/")
        return ZarrArray(path, layout.shape, self.info.in_use_since, self.info.is_staged)
