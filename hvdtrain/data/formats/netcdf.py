"""NetCDF's attribute conventions: stored numbers stand for others, and some mean "missing".

The netCDF4 library reads on one thread at a time, so it serves as the tests' oracle and not as the reader.
"""

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import h5py
import numpy as np

from hvdtrain.data.selection import Selection
from hvdtrain.errors import InputError

# What NetCDF puts where nothing was written. No attribute says so, and bytes have none.
_DEFAULT_FILLS = {
    "int16": -32767,
    "uint16": 65535,
    "int32": -2147483647,
    "uint32": 4294967295,
    "int64": -9223372036854775806,
    "uint64": 18446744073709551614,
    "float32": 9.969209968386869e36,
    "float64": 9.969209968386869e36,
}
_VARIABLE_SIGNS = ("_Netcdf4Coordinates", "_Netcdf4Dimid")
_FILE_SIGNS = ("_NCProperties", "_nc3_strict")
_FLOAT32_STEPS = 2**24
SHADOWED_PREFIX = "_nc4_non_coord_"  # Before the name of a variable that is called like a dimension.


@dataclass
class Conventions:
    """Markers and limits are in terms of the packed numbers."""

    dtype: str  # Of the unpacked values.
    is_unsigned: bool = False
    scale: float | None = None
    offset: float = 0.0
    markers: list[int | float] = field(default_factory=list)
    lowest: int | float | None = None
    highest: int | float | None = None
    passes_nan: bool = False  # To a transform, which can fill it in.

    def _first_missing(self, packed: np.ndarray, what: str) -> tuple[int, Any] | None:
        is_missing = np.zeros(packed.shape, bool)
        for marker in self.markers:
            if not math.isnan(marker):
                is_missing |= packed == marker
            elif not self.passes_nan:
                is_missing |= np.isnan(packed)
            elif np.isnan(packed).any():
                warnings.warn(f"{what} has missing values, which reach data.transform as NaN.", stacklevel=2)
        if self.lowest is not None:
            is_missing |= packed < self.lowest
        if self.highest is not None:
            is_missing |= packed > self.highest
        if not is_missing.any():
            return None
        place = np.unravel_index(is_missing.argmax(), packed.shape)
        return int(place[0]), packed[place].item()

    def unpack(self, stored: np.ndarray, what: str, first_sample: int) -> np.ndarray:
        packed = stored.view(stored.dtype.str.replace("i", "u")) if self.is_unsigned else stored
        if found := self._first_missing(packed, what):
            row, value = found
            reason = "" if value in self.markers or math.isnan(value) else ", outside its valid range"
            raise InputError(
                f"{what} has a missing value ({value:g}{reason}) in sample {first_sample + row}. Fill it in, "
                "or set data.missing: keep to read such values like any other."
            )
        if self.scale is None:
            return packed
        return (packed * np.float64(self.scale) + self.offset).astype(self.dtype)


class _Attributes:
    def __init__(self, attributes: Mapping[str, Any], stored: np.dtype, name: str) -> None:
        self._attributes = attributes
        self._stored = stored.newbyteorder("=")
        self._name = name
        self.warnings: list[str] = []
        flags = np.ravel(attributes.get("_Unsigned", "")).tolist()
        self.is_unsigned = stored.kind == "i" and flags in (["true"], ["True"], [b"true"], [b"True"])

    def factor(self, key: str, path: str) -> np.generic | None:
        if key not in self._attributes:
            return None
        values = np.ravel(self._attributes[key])
        if values.size != 1 or values.dtype.kind not in "iuf":
            raise InputError(f'{path}: the {key} of "{self._name}" is {values}, not one number. Mend it.')
        return values[0]

    def as_packed(self, stored_values: Any) -> list[int | float]:
        values = np.ravel(stored_values).astype(self._stored)
        return (values.view(values.dtype.str.replace("i", "u")) if self.is_unsigned else values).tolist()

    def packed(self, key: str, may_round: bool = False) -> list[int | float]:
        """Like netCDF4, this passes over an attribute that the variable's type cannot hold."""
        if key not in self._attributes:
            return []
        values = np.ravel(self._attributes[key])
        if values.dtype.kind in "biuf":
            with np.errstate(invalid="ignore", over="ignore"):
                is_exact = np.array_equal(values.astype(self._stored), values, equal_nan=True)
                if is_exact or (may_round and self._stored.kind == "f"):
                    return self.as_packed(values)
        self.warnings.append(
            f'the {key} of "{self._name}" is not used, since {values.tolist()} is no {self._stored.name}.'
        )
        return []


def _is_variable(dataset: h5py.Dataset) -> bool:
    if any(sign in dataset.attrs for sign in _VARIABLE_SIGNS):
        return True
    return "DIMENSION_LIST" in dataset.attrs and any(sign in dataset.file.attrs for sign in _FILE_SIGNS)


def _unpacked_dtype(packed: np.dtype, scale: float, offset: float, selection: Selection) -> np.dtype:
    """float32 where it tells all the packed values apart."""
    dtype = np.result_type(packed, np.float32)
    steps = abs(offset / scale) if scale else 0
    if packed.kind in "iu":
        steps += 2 ** (8 * packed.itemsize)
    if steps > _FLOAT32_STEPS and not selection.has_first_rules:
        return np.result_type(dtype, np.float64)
    return dtype


def conventions_of(
    dataset: h5py.Dataset, name: str, path: str, selection: Selection
) -> tuple[Conventions | None, list[str]]:
    """None if the stored numbers are the values. Also gives warnings."""
    if len(dataset.attrs) == 0:
        return None, []
    attributes = _Attributes(dataset.attrs, dataset.dtype, name)
    stored = dataset.dtype
    packed = np.dtype(f"u{stored.itemsize}") if attributes.is_unsigned else stored
    conventions = Conventions(packed.name, attributes.is_unsigned)

    scale, offset = attributes.factor("scale_factor", path), attributes.factor("add_offset", path)
    if scale is not None or offset is not None:
        conventions.scale = 1.0 if scale is None else float(scale.item())
        conventions.offset = 0.0 if offset is None else float(offset.item())
        conventions.dtype = _unpacked_dtype(packed, conventions.scale, conventions.offset, selection).name

    if selection.config.missing != "keep":
        fills = attributes.packed("_FillValue", may_round=True)
        if not fills and stored.name in _DEFAULT_FILLS and _is_variable(dataset):
            fills = attributes.as_packed(_DEFAULT_FILLS[stored.name])
        conventions.markers = fills + attributes.packed("missing_value", may_round=True)
        valid_range = attributes.packed("valid_range")
        if len(valid_range) == 2:
            conventions.lowest, conventions.highest = valid_range
        else:
            conventions.lowest = min(attributes.packed("valid_min"), default=None)
            conventions.highest = max(attributes.packed("valid_max"), default=None)
    if conventions == Conventions(stored.name):
        return None, attributes.warnings
    conventions.passes_nan = selection.config.transform is not None
    return conventions, attributes.warnings
