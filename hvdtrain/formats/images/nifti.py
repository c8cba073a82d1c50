"""NIfTI-1 and NIfTI-2 volumes, each one sample, with the values and the order of axes that nibabel gives."""

import gzip
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from hvdtrain.errors import InputError
from hvdtrain.formats.arrays.netcdf import Conventions, unpacked_dtype
from hvdtrain.formats.arrays.raw import RawLayout, describe_dtype
from hvdtrain.formats.encoded.sample_bytes import HeldBytes, SampleBytes
from hvdtrain.formats.encoded.sample_file import Decoding, SampleFile
from hvdtrain.formats.info import FileInfo
from hvdtrain.formats.meanings.geometry import note_scan
from hvdtrain.formats.source import Box, Rows, field_of, require_numbers
from hvdtrain.formats.storage.handles import cut_short
from hvdtrain.upstream.extras import import_extra

SPATIAL_AXES = 3
_COARSEST_LABEL_STEP = 0.5


@dataclass
class NiftiLayout:
    keys: list[str]
    raw: RawLayout | None = None
    scaling: Conventions | None = None
    may_be_labels: bool = False


def read_header(stored: SampleBytes) -> tuple[Any, tuple[float | None, float | None]]:
    """Returns the header, and its slope and intercept."""
    nibabel = import_extra("nibabel", "nifti", stored.name)
    head = stored.head(nibabel.Nifti2Header.sizeof_hdr)
    kind = nibabel.Nifti2Header if head[4:7] == b"n+2" else nibabel.Nifti1Header
    try:
        header = kind(head[: kind.sizeof_hdr])
        return header, header.get_slope_inter()
    except (nibabel.spatialimages.HeaderDataError, nibabel.wrapstruct.WrapStructError) as error:
        raise ValueError(error) from None


def _as_labels(values: np.ndarray, step: float) -> np.ndarray:
    """Rounds the values if all are within half a step of whole numbers.

    Writers scale labels to fill an integer type, so that 1 comes back as 1.0000153.
    """
    whole = np.rint(values) + 0  # Adding 0 turns -0 into 0.
    return whole if (np.abs(values - whole) <= 0.51 * abs(step)).all() else values


class NiftiFile(SampleFile[NiftiLayout]):
    layout_type = NiftiLayout

    @classmethod
    def describe(cls, stored: SampleBytes, keys: list[str], wanted: Decoding) -> FileInfo[NiftiLayout]:
        path = stored.name
        wanted.require_no_resizing(path)
        header, (slope, intercept) = read_header(stored)
        shape, dtype = header.get_data_shape(), header.get_data_dtype()
        require_numbers(dtype, path)
        if len(shape) <= SPATIAL_AXES and not wanted.is_mask:
            shape = (*shape, 1)
        offset = header.get_data_offset() or header.single_vox_offset
        raw = RawLayout(shape, describe_dtype(dtype), offset, compression=stored.compression, fortran=True)
        layout = NiftiLayout(keys, raw)
        if slope is not None and (slope, intercept or 0) != (1, 0):
            dtype = unpacked_dtype(dtype, slope, intercept or 0)
            layout.scaling = Conventions(dtype.name, scale=slope, offset=intercept or 0)
            is_fine = raw.dtype.kind in "iu" and abs(slope) < _COARSEST_LABEL_STEP
            layout.may_be_labels = wanted.is_mask and is_fine and not wanted.is_literal
        info = FileInfo(1, dict.fromkeys(keys, field_of(shape, dtype)), layout)
        note_scan(info, header, path)
        if not stored.compression:
            info.tiles = {key: [1] * len(shape) for key in keys}
            if stored.size() < offset + raw.nbytes:
                raise cut_short(path, stored.size())
        return info

    def _inflated(self, raw: RawLayout) -> SampleBytes:
        packed = self.stored.whole()
        try:
            content = gzip.decompress(packed)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise InputError(f"{self.path} is damaged ({error}). Copy it again.") from None
        if len(content) < raw.offset + raw.nbytes:
            raise cut_short(self.path, len(content))
        return HeldBytes(self.path, content)

    def _unpacked(self, packed: np.ndarray) -> np.ndarray:
        if (scaling := self.layout.scaling) is None:
            return packed
        values = scaling.unpack(packed, self.path, 0)
        return _as_labels(values, scaling.scale or 0) if self.layout.may_be_labels else values

    def read_box(self, sample: int, boxes: Mapping[str, Box]) -> Rows:
        raw = self.layout.raw
        assert raw is not None
        stored = self._inflated(raw) if raw.compression else self.stored
        array = stored.array(raw.offset, raw.shape, raw.dtype, fortran=True)
        return {key: self._unpacked(array.read_box(boxes.get(key, ()))) for key in self.layout.keys}
