"""Turns the numbers that an image's decoder gives into the values that they stand for."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from hvdtrain.errors import InputError
from hvdtrain.files import is_url
from hvdtrain.formats.arrays.netcdf import unpacked_dtype
from hvdtrain.formats.casts import first_changed
from hvdtrain.formats.encoded.sample_file import Decoding
from hvdtrain.formats.storage.side_files import side_path

GDAL_METADATA, GDAL_NODATA = 42112, 42113
GDAL_SIDE_FILES = ("*.aux.xml", "*.msk")
_NEARLY_LARGEST = 3.4028e38  # Programs round the largest float32 in many ways, and GDAL takes them all.


@dataclass
class PixelEncoding:
    stretch: float = 1  # Pillow has multiplied the stored numbers by this.
    white: int | None = None  # The numbers are to be subtracted from this.
    nodata: int | float | None = None
    has_mask: bool = False  # Another page says which pixels have a value.
    gives_nan: bool = False  # A missing value becomes NaN, and is then no error.
    scales: list[float] = field(default_factory=list)  # These two have a number for each band, or none.
    offsets: list[float] = field(default_factory=list)

    def dtype(self, stored: str) -> str:
        scalings = zip(self.scales, self.offsets, strict=True)
        floats = [unpacked_dtype(np.dtype(stored), *scaling) for scaling in scalings]
        return np.result_type(stored, *floats, *["float32"] * self.gives_nan).name

    def _is_missing(self, numbers: np.ndarray, is_valid: np.ndarray | None) -> np.ndarray:
        if self.nodata is None:
            is_missing = np.zeros(numbers.shape, bool)
        elif numbers.dtype == np.float32 and abs(self.nodata) > _NEARLY_LARGEST:
            is_missing = numbers * numbers.dtype.type(np.sign(self.nodata)) > _NEARLY_LARGEST
        else:
            is_missing = numbers == numbers.dtype.type(self.nodata)
        return is_missing if is_valid is None else is_missing | ~is_valid

    def decode(
        self, numbers: np.ndarray, name: str, is_valid: np.ndarray | None, colors: np.ndarray | None = None
    ) -> np.ndarray:
        """Returns the values that `numbers` stand for. All bands are on the last axis.

        `colors` are the values, if the numbers point into a palette.
        """
        if self.stretch != 1:
            numbers = np.rint(numbers / self.stretch).astype(numbers.dtype)
        values = numbers if self.white is None else self.white - numbers
        dtype = self.dtype(numbers.dtype.name)
        if colors is not None:
            values = colors
        elif self.scales:
            bands = slice(numbers.shape[-1])
            values = (values * np.array(self.scales[bands]) + self.offsets[bands]).astype(dtype)
        if self.nodata is None and is_valid is None:
            return values
        is_missing = self._is_missing(numbers, is_valid)
        if self.gives_nan:
            if not self.scales and (changed := first_changed(np.where(is_missing, 0, values), dtype)):
                raise InputError(f"{name} holds {changed[1]}, which {dtype} cannot. Remove data.missing.")
            return np.where(is_missing, np.nan, values.astype(dtype))
        if is_missing.any():
            cause = f"its nodata value, {self.nodata:g}" if is_valid is None else "its mask or nodata value"
            raise InputError(
                f"{name} has pixels that are missing, by {cause}. Set data.missing to mean, median or a "
                "number to fill them in, to mask or drop to leave them out, or to keep to read them as data."
            )
        return values


def nodata_of(page: Any) -> int | float | None:
    """Returns GDAL's marker if a pixel can hold it. tifffile gives 0 for one that it cannot parse."""
    text = str(page.tags.valueof(GDAL_NODATA)).replace(",", ".")
    with suppress(ValueError, OverflowError):
        if page.dtype.kind == "f":
            return float(text)
        number = int(text) if text.lstrip("-").isdecimal() else float(text)
        limits = np.iinfo(page.dtype)
        if number == int(number) and limits.min <= number <= limits.max:
            return int(number)
    return None


def _note_scaling(encoding: PixelEncoding, page: Any) -> None:
    text = page.tags.valueof(GDAL_METADATA) or ""
    if "role=" not in text:
        return
    bands = page.samplesperpixel
    factors = {"scale": [1.0] * bands, "offset": [0.0] * bands}
    try:
        for item in ElementTree.fromstring(text):
            if (role := item.get("role")) in factors:
                factors[role][int(item.get("sample", 0))] = float(item.text or "")
    except ElementTree.ParseError as error:
        raise ValueError(f"its GDAL metadata is damaged: {error}") from None
    if set(factors["scale"]) != {1} or any(factors["offset"]):
        encoding.scales, encoding.offsets = factors["scale"], factors["offset"]


def side_file_faults(path: str, has_own_nodata: bool, wanted: Decoding) -> list[str]:
    """Returns a fault if a file beside the image says which pixels are missing, or how they are scaled.

    GDAL puts there what it may not write into the image. URLs are not checked, as each look is a request.
    """
    if wanted.is_literal or is_url(path):
        return []
    notes, mask = (Path(side_path(path, name)) for name in GDAL_SIDE_FILES)
    stated = notes.read_bytes() if notes.exists() else b""
    has_gaps = mask.exists() or (b"<NoDataValue" in stated and not has_own_nodata)
    if (has_gaps and wanted.missing != "keep") or re.search(rb"<Scale>(?!1<)|<Offset>(?!0<)", stated):
        return [
            "a .aux.xml or .msk file beside it says which pixels are missing, or how they are scaled. Put "
            "that into the file itself, as gdal_translate does."
        ]
    return []


def gdal_encoding(page: Any, has_mask: bool, wanted: Decoding) -> PixelEncoding:
    """Returns what GDAL's tags say of a page of tifffile's."""
    encoding = PixelEncoding()
    if wanted.is_literal:
        return encoding
    _note_scaling(encoding, page)
    if wanted.missing != "keep":
        nodata = nodata_of(page)
        encoding.nodata, encoding.has_mask = (nodata if nodata == nodata else None), has_mask
        encoding.gives_nan = wanted.missing == "nan" and (has_mask or encoding.nodata is not None)
    return encoding
