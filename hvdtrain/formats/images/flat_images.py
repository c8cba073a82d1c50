"""Flat images that Pillow knows. Each is one sample, or the mask of one."""

import io
import zlib
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from PIL import ExifTags, Image, ImageOps
from PIL.ImageFile import ImageFile as ImageFileBase

from hvdtrain.errors import InputError
from hvdtrain.formats.arrays.stored_array import full_box
from hvdtrain.formats.images import jpeg_boxes
from hvdtrain.formats.images.deep_images import Decoder, Depth, decode_deep, stored_depth
from hvdtrain.formats.images.pixels import CHANNELS, resized, resized_labels, with_channels
from hvdtrain.formats.info import EVENING_OUT, FileInfo, FileSource, Probe
from hvdtrain.formats.roles import Roles, roles_of_sample
from hvdtrain.formats.source import Box, Field, Rows
from hvdtrain.formats.storage.locations import open_binary, read_whole

_DEEP_MODES = {"I;16": "uint16", "I;16B": "uint16", "I;16L": "uint16", "I": "int32", "F": "float32"}
_GRAY_MODES = ("1", "L", "LA", *_DEEP_MODES)
_EIGHT_BIT_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_STRETCHES = {"L;2": 85, "L;4": 17}  # By which Pillow multiplies gray values of 2 and 4 bits.


@dataclass
class ImageLayout:
    keys: list[str]
    stored_dtype: str = "uint8"
    is_resized: bool = False
    is_mask: bool = False
    is_croppable: bool = False  # A box can be decoded alone.
    decoder: Decoder | None = None  # None for Pillow alone.
    orientation: int = 1  # For a decoder other than Pillow.


def _unreadable(path: str, error: Exception) -> InputError:
    return InputError(f"{path} cannot be read as an image ({error}). Replace or remove it.")


def lacks_codecs(path: str) -> InputError:
    return InputError(f"{path} needs another package for its compression. Run `pip install imagecodecs`.")


def _orientation(image: Image.Image) -> int:
    # A PNG is decoded whole to look for a rotation, unless its header has one.
    if image.format == "PNG" and "exif" not in image.info:
        return 1
    return int(image.getexif().get(ExifTags.Base.Orientation, 1))


def _upright_shape(image: Image.Image) -> tuple[int, int]:
    """Height and width. Pillow has already turned a TIFF's size."""
    width, height = image.size
    is_turned = image.format != "TIFF" and _orientation(image) > 4
    return (width, height) if is_turned else (height, width)


def _losses(image: ImageFileBase, probe: Probe, is_mask: bool) -> list[str]:
    """What the file has and the sample will not."""
    wanted = probe.selection.config.image
    losses = []
    if is_mask and "A" in image.getbands():
        losses.append("its alpha channel is left out of the target.")
    elif not is_mask and wanted.mode is None and image.has_transparency_data:
        losses.append("its alpha channel is left out. Set data.image.mode to rgba to keep it, or to rgb.")
    if image.format in ("GIF", "PNG", "WEBP") and getattr(image, "is_animated", False):
        losses.append("it is an animation, and only its first frame is read.")
    return losses


def _lost_bands(image: ImageFileBase, probe: Probe, is_mask: bool) -> list[str]:
    """Pillow leaves out a TIFF's further bands. One who asks for a mode has chosen that."""
    if image.format != "TIFF" or (probe.selection.config.image.mode and not is_mask):
        return []
    read, stored = len(image.getbands()), image.getexif().get(ExifTags.Base.SamplesPerPixel, 1)
    if stored <= read:
        return []
    remedy = "For all, set data.per_file: true. For the colours alone, set data.image.mode."
    return [f"only {read} of its {stored} channels would be read. {remedy}"]


def _lost_bits(image: ImageFileBase, probe: Probe) -> list[str]:
    is_scaled = image.format == "PPM" and image.mode == "RGB" and image.tile[0].codec_name != "raw"
    if is_scaled and not probe.selection.config.image.bits:
        return ["its values would be scaled to 8 bits. Set data.image.bits: 8 to accept that."]
    return []


def _sample_field(image: ImageFileBase, depth: Depth | None, layout: ImageLayout, probe: Probe) -> Field:
    """Also notes in `layout` how to decode it. A mask keeps its stored values and channels."""
    path, wanted = probe.path, probe.selection.config.image
    mode, bits = (None, None) if layout.is_mask else (wanted.mode, wanted.bits)
    is_gray = image.mode in _GRAY_MODES or (layout.is_mask and image.mode in ("P", "PA"))
    if depth and depth.dtype == "uint16" and bits:
        is_gray = depth.is_gray  # Pillow's own cut to 8 bits is what is wanted.
    elif depth:
        layout.decoder, layout.stored_dtype, is_gray = depth
        layout.orientation = _orientation(image)
        if depth.decoder == "tiff" and image.mode == "CMYK":
            raise InputError(f"{path} is CMYK with 16 bits. Set data.image.bits: 8, or save it as RGB.")
    if bits and layout.stored_dtype not in ("uint8", "uint16"):
        raise InputError(f"data.image.bits: {path} holds {layout.stored_dtype}, which has no fixed range.")
    channels = CHANNELS[mode or ("gray" if is_gray else "rgb")]
    is_as_stored = not layout.is_resized and not layout.is_mask and channels == len(image.getbands())
    layout.is_croppable = is_as_stored and jpeg_boxes.is_croppable(image) and _orientation(image) == 1
    size = wanted.size or _upright_shape(image)
    shape = size if layout.is_mask and is_gray else (*size, channels)
    return Field(shape, "uint8" if bits else layout.stored_dtype)


def describe_image(
    image: ImageFileBase, depth: Depth | None, roles: Roles, probe: Probe
) -> FileInfo[ImageLayout]:
    keys = list(roles.names)
    layout = ImageLayout(keys, _DEEP_MODES.get(image.mode, "uint8"), is_mask=roles.is_mask(keys[0]))
    layout.is_resized = probe.selection.config.image.size is not None
    fields = dict.fromkeys(keys, _sample_field(image, depth, layout, probe))
    info = FileInfo(1, fields, layout, warnings=_losses(image, probe, layout.is_mask), format="image")
    info.faults = _lost_bands(image, probe, layout.is_mask) + _lost_bits(image, probe)
    return roles.noted_in(info, probe)


class ImageFile(FileSource[ImageLayout]):
    layout_type = ImageLayout
    reshaping_advice = f"{EVENING_OUT} Or set data.image: {{size: [HEIGHT, WIDTH], mode: rgb}}."

    @classmethod
    def probe(cls, probe: Probe) -> FileInfo[ImageLayout]:
        roles = roles_of_sample(probe)
        if not roles.names:
            return roles.noted_in(FileInfo(0, {}, ImageLayout([]), format="image"), probe)
        try:
            with open_binary(probe.path) as file, Image.open(file) as image:
                return describe_image(image, stored_depth(image, probe.path), roles, probe)
        except Image.UnidentifiedImageError:
            raise InputError(
                f"{probe.path} is damaged, or its kind of pixel is not supported. Save it as PNG or TIFF, or "
                "read it with a Source."
            ) from None
        except Image.DecompressionBombError as error:
            raise _unreadable(probe.path, error) from None

    def __init__(self, path: str, info: FileInfo[ImageLayout], class_numbers: Mapping[str, int]) -> None:
        super().__init__(path, info, class_numbers)
        self._field = info.fields[self.layout.keys[0]]

    def _upright_image(self) -> Image.Image:
        # Given a path, Pillow maps an uncompressed TIFF into memory, and scrambles one that is turned.
        content = read_whole(self.path)
        image = Image.open(io.BytesIO(content))
        stretch = _STRETCHES.get(str(image.tile[0].args)) if self.layout.is_mask and image.tile else None
        if image.format == "JPEG":
            image.decodermaxblock = len(content)  # In one go, so that threads take Python's lock less often.
        ImageOps.exif_transpose(image, in_place=True)
        return image.point(lambda value: value // stretch) if stretch else image

    def _eight_bit_pixels(self, height: int, width: int, channels: int) -> np.ndarray:
        image = self._upright_image()
        if image.mode != _EIGHT_BIT_MODES[channels]:
            image = image.convert(_EIGHT_BIT_MODES[channels])
        if self.layout.is_resized and image.size != (width, height):
            image = image.resize((width, height), Image.Resampling.BILINEAR)
        return np.atleast_3d(np.asarray(image))

    def _stored_pixels(self) -> np.ndarray:
        layout = self.layout
        if layout.decoder in ("png", "tiff"):
            return decode_deep(self.path, layout.decoder, layout.orientation).astype(layout.stored_dtype)
        return np.atleast_3d(np.asarray(self._upright_image())).astype(layout.stored_dtype)

    def _deep_pixels(self, height: int, width: int, channels: int) -> np.ndarray:
        pixels = self._stored_pixels()
        if self.layout.is_resized and pixels.shape[:2] != (height, width):
            pixels = resized(pixels, height, width)
        pixels = with_channels(pixels, channels)
        if self._field.dtype == "uint8":
            return (pixels >> 8).astype(np.uint8)
        return pixels

    def _labels(self, height: int, width: int, channels: int | None = None) -> np.ndarray:
        if channels is None:
            labels = self._stored_pixels()[..., 0]
        elif self.layout.stored_dtype == "uint8":
            labels = np.asarray(self._upright_image().convert("RGB"))
        else:
            labels = self._stored_pixels()[..., :channels]
        return resized_labels(labels, height, width) if self.layout.is_resized else labels

    def _pixels(self) -> np.ndarray:
        shape = self._field.shape
        decode = self._eight_bit_pixels if self.layout.stored_dtype == "uint8" else self._deep_pixels
        try:
            pixels = self._labels(*shape) if self.layout.is_mask else decode(*shape)
        except (OSError, SyntaxError, ValueError, RuntimeError, zlib.error) as error:
            if getattr(error, "errno", None):
                raise
            if "imagecodecs" in str(error):
                raise lacks_codecs(self.path) from None
            raise _unreadable(self.path, error) from None
        if pixels.shape != shape:
            raise InputError(
                f"{self.path} is {pixels.shape} once it is turned upright, but its header says {shape}. "
                "Save it again, or set data.image.size."
            )
        return pixels

    def read(self, start: int, stop: int) -> Rows:
        return dict.fromkeys(self.layout.keys, self._pixels()[None])

    def read_box(self, sample: int, boxes: Mapping[str, Box]) -> Rows:
        keys, shape = self.layout.keys, self._field.shape
        if self.layout.is_croppable and len(keys) == 1 and keys[0] in boxes:
            pixels = jpeg_boxes.decode_box(read_whole(self.path), full_box(boxes[keys[0]], shape), shape)
            if pixels is not None:
                return {keys[0]: pixels}
        return super().read_box(sample, boxes)
