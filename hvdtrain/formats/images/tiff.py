"""TIFF files, each one sample: stacks, large tiled images, and pixels that Pillow does not know."""

import math
import os
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from PIL import ExifTags, Image

from hvdtrain.errors import InputError
from hvdtrain.files import is_url
from hvdtrain.formats.arrays.stored_array import full_box
from hvdtrain.formats.encoded.sample_bytes import HeldBytes, SampleBytes
from hvdtrain.formats.encoded.sample_file import Decoding, SampleFile
from hvdtrain.formats.images.flat_images import (
    ImageFile,
    describe_image,
    lacks_codecs,
    loses_bands,
    open_image,
)
from hvdtrain.formats.images.pixel_encoding import (
    GDAL_SIDE_FILES,
    PixelEncoding,
    gdal_encoding,
    nodata_of,
    side_file_faults,
)
from hvdtrain.formats.images.pixels import CHANNELS, converted, sample_dtype
from hvdtrain.formats.images.tiff_series import Extent, open_stack
from hvdtrain.formats.images.tiff_stack import TiffStack
from hvdtrain.formats.info import FileInfo, Probe
from hvdtrain.formats.meanings.geometry import note_map
from hvdtrain.formats.roles import roles_of_sample
from hvdtrain.formats.source import Box, Field, Rows
from hvdtrain.formats.storage.handles import HANDLE_CACHES, MOST_OPEN_FILES
from hvdtrain.formats.storage.side_files import SideFiles, stamps_beside
from hvdtrain.formats.storage.stamps import stamp_of

_COLORS = tifffile.PHOTOMETRIC
_PLANES = tifffile.PLANARCONFIG.SEPARATE
_ORIENTATION_TAG = 274
_FIRST_PRIVATE_TAG = 32768
# These tags hold only places on a map, and notes.
_HARMLESS_TAGS = {33432, 33550, 33922, 34264, 34665, 34675, 34735, 34736, 34737}


@dataclass
class TiffLayout:
    keys: list[str]
    # The stack's axes that the sample keeps, and those that become its last one.
    spatial_axes: list[int] = field(default_factory=list)
    channel_axes: list[int] = field(default_factory=list)
    wanted: Decoding | None = None
    is_converted: bool = False  # data.image converts the pixels, which needs the whole image.
    encoding: PixelEncoding | None = None
    extent: Extent = "image"
    files: list[str] = field(default_factory=list)  # This is empty unless the image has several files.


@lru_cache(MOST_OPEN_FILES)
def _stack(path: str, extent: Extent) -> TiffStack:
    """Opens a stack and keeps it, since finding its pages can take far longer than reading a patch."""
    return open_stack(SampleBytes(path), extent)


HANDLE_CACHES.append(_stack)


def _can_decode(page: Any) -> bool:
    try:
        tifffile.TIFF.DECOMPRESSORS[page.compression]
        tifffile.TIFF.UNPREDICTORS[page.predictor]
    except KeyError:
        return False
    return True


def _is_upright(page: Any) -> bool:
    return page.tags.valueof(_ORIENTATION_TAG, 1) == 1


def _holds_its_values(page: Any, is_mask: bool) -> bool:
    """Returns whether the stored numbers are the pixels, and no table or formula stands between."""
    if page.photometric == _COLORS.YCBCR:
        return page.compression == tifffile.COMPRESSION.JPEG  # Its decoder gives RGB.
    as_labels = (_COLORS.PALETTE, _COLORS.MINISWHITE) if is_mask else ()
    return page.photometric in (_COLORS.MINISBLACK, _COLORS.RGB, *as_labels)


def _encoding(stack: TiffStack, wanted: Decoding) -> PixelEncoding | None:
    encoding = gdal_encoding(stack.keyframe, stack.mask is not None, wanted)
    return None if encoding == PixelEncoding() else encoding


def _misleads_pillow(page: Any) -> bool:
    """Returns whether Pillow misreads the page: a sparse one, or one uncompressed plane of over 8 bits."""
    is_raw_plane = page.planarconfig == _PLANES and page.compression == tifffile.COMPRESSION.NONE
    return 0 in page.dataoffsets or (is_raw_plane and page.samplesperpixel == 1 and page.bitspersample > 8)


def _is_better_as_stack(stack: TiffStack, wanted: Decoding, probe: Probe | None) -> bool:
    """Returns whether tifffile gives more of a flat image than Pillow does, or its patches sooner."""
    page = stack.keyframe
    is_plain = _holds_its_values(page, wanted.is_mask) and _is_upright(page)
    if is_plain and not wanted.is_literal and _misleads_pillow(page):
        return True
    if probe is None or (page.bitspersample < 8 and not wanted.is_mask and not wanted.is_literal):
        return False
    config = probe.selection.config
    has_alpha = any(page.extrasamples)  # Those that are 0 are further bands.
    has_more_than_pillow_gives = bool(page.extrasamples or stack.outer_axes)
    is_wanted_whole = config.per_file or bool(roles_of_sample(probe).words)
    gains = config.patch is not None or (is_wanted_whole and has_more_than_pillow_gives)
    return gains and is_plain and not has_alpha and _can_decode(page)


def _doubted_alpha(stack: TiffStack, wanted: Decoding) -> list[str]:
    """Returns a fault if a GeoTIFF's band that is marked as alpha may be a measurement.

    GDAL marks any fourth band of 8 bits as alpha. A map's true alpha is either clear or opaque.
    """
    page = stack.keyframe
    if wanted.mode or wanted.is_literal or not (page.is_geotiff and any(page.extrasamples)):
        return []
    if _can_decode(page):
        middle = slice(page.imagelength // 2, page.imagelength // 2 + 1)
        last_band = stack.read_box((*[slice(None)] * (len(stack.shape) - 3), middle))
        if np.isin(last_band[..., -1, :, :, :, -1], (0, 2**page.bitspersample - 1)).all():
            return []
    return [
        "its last band is marked as alpha, but may be a measurement such as infrared. Set data.image.mode to "
        "rgba to keep it, or to rgb."
    ]


def _as_image(
    stack: TiffStack, stored: SampleBytes, keys: list[str], wanted: Decoding
) -> FileInfo[Any] | None:
    """Describes a flat TIFF like any other image, or returns None if Pillow fails or would lose bands."""
    try:
        with stored.open() as file, warnings.catch_warnings(action="ignore"):
            image = Image.open(file)
            if loses_bands(image, wanted) and not wanted.is_literal:
                return None
            info = describe_image(image, stored, keys, wanted, _encoding(stack, wanted))
    except (Image.UnidentifiedImageError, Image.DecompressionBombError):
        return None
    info.faults += _doubted_alpha(stack, wanted)
    return info


def _has_one_page(stored: SampleBytes) -> bool:
    with suppress(OSError), stored.open() as file:
        return getattr(Image.open(file), "n_frames", 1) == 1
    return False


def _is_ordinary(stored: SampleBytes) -> bool:
    """Returns whether Pillow would read this TIFF in any case. To ask tifffile would double the time."""
    try:
        image = stored.parsed(open_image)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        return False
    tags, known = image.tag_v2, ExifTags.Base
    return not (
        image.is_animated
        or known.ExtraSamples in tags
        or tags.get(known.PlanarConfiguration) == _PLANES
        or tags.get(known.SamplesPerPixel, 1) > len(image.getbands())
        or any(code >= _FIRST_PRIVATE_TAG and code not in _HARMLESS_TAGS for code in tags)
        or any(word in str(tags.get(known.ImageDescription)) for word in ("images=", "truncated"))
        or 0 in (tags.get(known.TileOffsets) or tags.get(known.StripOffsets, ()))
    )


def _axes(stack: TiffStack) -> tuple[list[int], list[int]]:
    outer = len(stack.outer_axes)
    planes, depth, rows, columns, samples = range(outer, outer + 5)
    channels = [axis for axis, letter in enumerate(stack.outer_axes) if letter in "CS"]
    spatial = [axis for axis in range(outer) if axis not in channels]
    if stack.shape[depth] > 1:
        spatial.append(depth)
    return [*spatial, rows, columns], [*channels, planes, samples]


def _converted_shape(stored: Field, wanted: Decoding, name: str) -> tuple[int, ...]:
    *sides, channels = stored.shape
    if len(sides) > 2:
        wanted.require_no_resizing(name)
    if wanted.mode and channels != CHANNELS[wanted.mode]:
        if len(sides) > 2 or channels > 4:
            raise InputError(f"data.image.mode: {name} is {stored}, which has no form in {wanted.mode}.")
        channels = CHANNELS[wanted.mode]
    return (*(wanted.size or sides), channels)


def _as_stack(stack: TiffStack, name: str, keys: list[str], wanted: Decoding) -> FileInfo[TiffLayout]:
    page = stack.keyframe
    layout = TiffLayout(keys, *_axes(stack), wanted, encoding=_encoding(stack, wanted))
    if not _can_decode(page):
        raise lacks_codecs(name)
    stack.require_whole_files()
    is_inverted = page.photometric == _COLORS.MINISWHITE and stack.dtype.kind == "u"
    if is_inverted := is_inverted and not wanted.is_mask and not wanted.is_literal:
        layout.encoding = replace(layout.encoding or PixelEncoding(), white=2**page.bitspersample - 1)
    channels = math.prod(stack.shape[axis] for axis in layout.channel_axes)
    dtype = "uint8" if stack.dtype.kind == "b" else stack.dtype.name
    stored = Field((*(stack.shape[axis] for axis in layout.spatial_axes), channels), dtype)
    sample = Field(_converted_shape(stored, wanted, name), sample_dtype(dtype, layout.encoding, wanted, name))
    layout.is_converted = sample.shape != stored.shape or bool(wanted.bits and dtype != "uint8")
    tile = [*(stack.tile[axis] for axis in layout.spatial_axes), channels]
    if wanted.is_mask and channels == 1:
        sample, tile = Field(sample.shape[:-1], sample.dtype), tile[:-1]
    elif set(stack.tile) == {1}:
        tile[-1] = 1
    info = FileInfo(1, dict.fromkeys(keys, sample), layout)
    if not layout.is_converted:
        info.tiles = dict.fromkeys(keys, tile)
    if stack.other_series:
        info.warnings.append("it holds several images of different kinds, and only the first is read.")
    if not (is_inverted or _holds_its_values(page, wanted.is_mask)):
        kind = getattr(page.photometric, "name", page.photometric)
        info.warnings.append(f"its colours are {kind}, and are read as the stored numbers.")
    if not _is_upright(page):
        info.faults.append(
            "its orientation tag cannot be applied to a stack. Save it upright, without the tag."
        )
    return info


def _describe(
    stack: TiffStack, stored: SampleBytes, keys: list[str], wanted: Decoding, probe: Probe | None = None
) -> FileInfo[Any]:
    is_flat = math.prod(stack.shape[:-5]) * stack.keyframe.imagedepth == 1
    info = None
    if is_flat and not _is_better_as_stack(stack, wanted, probe):
        info = _as_image(stack, stored, keys, wanted)
    info = info or _as_stack(stack, stored.name, keys, wanted)
    if any(
        (other.size, other.dtype) == (math.prod(stack.shape), stack.dtype) for other in stack.other_series
    ):
        info.faults.append("it holds several images of one size, such as positions. Save each as a file.")
    note_map(info, stack)
    return info


def _without_tifffile(
    error: Exception, stored: SampleBytes, keys: list[str], wanted: Decoding
) -> FileInfo[Any]:
    """Describes with Pillow a file of one page that tifffile cannot parse.

    Pillow is less strict, and ignores what refers to other files.
    """
    if not _has_one_page(stored):
        raise ValueError(error) from None
    return ImageFile.describe(stored, keys, wanted)


def _have_one_role(files: list[str], probe: Probe) -> bool:
    """Returns False if data.x and data.y tell the files of one image apart, such as its channels."""
    paths = (str(Path(probe.path).with_name(Path(file).name)) for file in files)
    roles = (roles_of_sample(replace(probe, path=path)) for path in paths)
    return len({(tuple(own.names), own.is_unnamed) for own in roles}) == 1


def _as_part_of(files: list[str], probe: Probe) -> FileInfo[TiffLayout]:
    """Describes a file that is no sample, since the first of `files` stands for their image."""
    if probe.keys is not None:
        raise InputError(f"data.paths: {probe.path} is part of the image in {files[0]}. List that file.")
    return FileInfo(0, {}, TiffLayout([], files=files), linked_files={files[0]: stamp_of(files[0])})


def _side_files(path: str, may_lack_partners: bool) -> SideFiles:
    """Returns GDAL's side files. Where an image may lack a file, its folder's stamp shows when one comes."""
    if is_url(path):
        return {}
    return stamps_beside(path, [*GDAL_SIDE_FILES, "."] if may_lack_partners else GDAL_SIDE_FILES)


_UNPARSED = (ValueError, TypeError, LookupError, RuntimeError)


class TiffFile(SampleFile[TiffLayout]):
    layout_type = TiffLayout
    reshaping_advice = ImageFile.reshaping_advice

    @classmethod
    def describe(cls, stored: SampleBytes, keys: list[str], wanted: Decoding) -> FileInfo[Any]:
        if _is_ordinary(stored):
            return ImageFile.describe(stored, keys, wanted)
        try:
            stack = stored.parsed(open_stack)
        except _UNPARSED as error:
            return _without_tifffile(error, stored, keys, wanted)
        return _describe(stack, stored, keys, wanted)

    @classmethod
    def everyday_values(cls, stored: SampleBytes, wanted: Decoding) -> np.ndarray | None:
        is_everyday = not wanted.is_mask and _is_ordinary(stored)
        return ImageFile.everyday_values(stored, wanted) if is_everyday else None

    @classmethod
    def describe_file(cls, probe: Probe, keys: list[str], wanted: Decoding) -> FileInfo[Any]:
        stored = SampleBytes(probe.path)
        # To open each of an image's files is to open them all, so the file before answers if it can.
        files = probe.previous.layout.files if probe.previous else []
        if files and os.path.realpath(probe.path) in files[1:]:
            return _as_part_of(files, probe)
        extent: Extent = "first" if wanted.is_literal else "image"
        try:
            stack = open_stack(stored, extent)
            if len(stack.files) > 1 and not _have_one_role(stack.files, probe):
                stack = open_stack(stored, extent := "file")
        except _UNPARSED as error:
            info = _without_tifffile(error, stored, keys, wanted)
            info.side_files = _side_files(probe.path, may_lack_partners=True)
            info.faults += side_file_faults(probe.path, False, wanted)
            return info
        files = list(map(os.path.realpath, stack.files)) if len(stack.files) > 1 else []
        if stack.files[0] != probe.path:
            return _as_part_of(files, probe)
        info = _describe(stack, stored, keys, wanted, probe)
        info.side_files = _side_files(probe.path, may_lack_partners="BinaryOnly" in stack.ome_metadata)
        info.faults += side_file_faults(probe.path, nodata_of(stack.keyframe) is not None, wanted)
        if isinstance(info.layout, TiffLayout):
            info.layout.extent, info.layout.files = extent, files
        info.linked_files = {file: stamp_of(file) for file in files[1:]}
        return info

    def _values(self, stack: TiffStack, box: Box) -> np.ndarray:
        """Returns the decoded values in a box, with all channels on one last axis."""
        layout = self.layout
        sides = dict(zip(layout.spatial_axes, box, strict=False))
        values = stack.read_box(tuple(sides.get(axis, slice(None)) for axis in range(len(stack.shape))))
        values = np.moveaxis(values, layout.spatial_axes, range(len(layout.spatial_axes)))
        channels = math.prod(stack.shape[axis] for axis in layout.channel_axes)
        values = values.reshape(*values.shape[: len(layout.spatial_axes)], channels)
        if not layout.encoding:
            return values
        is_valid = stack.is_valid(box[:2]) if layout.encoding.has_mask else None
        return layout.encoding.decode(values.astype(stack.dtype.name, copy=False), self.path, is_valid)

    def _read_part(self, sample: Field, box: Box) -> np.ndarray:
        layout = self.layout
        is_held = isinstance(self.stored, HeldBytes)
        stack = self.stored.parsed(open_stack) if is_held else _stack(self.path, layout.extent)
        if layout.is_converted:
            assert layout.wanted is not None
            return converted(self._values(stack, ()), stack.dtype.name, sample, layout.wanted)[box]
        box = full_box(box, sample.shape)
        has_channels = len(box) > len(layout.spatial_axes)
        return self._values(stack, box)[..., box[-1] if has_channels else 0].astype(sample.dtype, copy=False)

    def read_box(self, sample: int, boxes: Mapping[str, Box]) -> Rows:
        return {key: self._read_part(self.info.fields[key], boxes.get(key, ())) for key in self.layout.keys}
