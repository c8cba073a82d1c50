"""Image files, each one sample whose class is the name of its folder."""

import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps
from PIL.ImageFile import ImageFile as ImageFileBase

from hvdtrain.data.formats.deep_images import Decoder, decode_deep, stored_depth
from hvdtrain.data.formats.info import FileInfo, FileSource, Probe
from hvdtrain.data.source import Field, Rows
from hvdtrain.errors import InputError

_DEEP_MODES = {"I;16": "uint16", "I;16B": "uint16", "I;16L": "uint16", "I": "int32", "F": "float32"}
_GRAY_MODES = ("1", "L", "LA", *_DEEP_MODES)
_CHANNELS = {"gray": 1, "rgb": 3, "rgba": 4}
_EIGHT_BIT_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_LUMA = np.array([0.299, 0.587, 0.114])  # The weights of Pillow's own conversion to gray.


@dataclass
class ImageLayout:
    stored_dtype: str
    is_resized: bool
    decoder: Decoder | None = None  # None for Pillow alone.
    orientation: int = 1  # For a decoder other than Pillow.


def _unreadable(path: str, error: Exception) -> InputError:
    return InputError(f"{path} cannot be read as an image ({error}). Replace or remove it.")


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


def _losses(image: ImageFileBase, probe: Probe) -> list[str]:
    """What the file has and the sample will not."""
    wanted = probe.selection.config.image
    losses = []
    if wanted.mode is None and image.has_transparency_data:
        losses.append("its alpha channel is left out. Set data.image.mode to rgba to keep it, or to rgb.")
    elif image.format == "TIFF":
        stored_channels = image.getexif().get(ExifTags.Base.SamplesPerPixel, 1)
        if stored_channels > len(image.getbands()):
            losses.append(f"only {len(image.getbands())} of its {stored_channels} channels are read.")
    if image.format in ("GIF", "PNG", "WEBP") and getattr(image, "is_animated", False):
        losses.append("it is an animation, and only its first frame is read.")
    if image.format == "PPM" and image.mode == "RGB" and image.tile[0].codec_name != "raw":
        losses.append("its values are scaled to 8 bits.")
    return losses


def _describe(image: ImageFileBase, probe: Probe) -> FileInfo[ImageLayout]:
    path, wanted = probe.path, probe.selection.config.image
    if image.format == "TIFF" and getattr(image, "n_frames", 1) > 1:
        raise InputError(f"{path} is a stack of images. Save it as HDF5, or read it with a Source.")
    layout = ImageLayout(_DEEP_MODES.get(image.mode, "uint8"), is_resized=wanted.size is not None)
    is_gray = image.mode in _GRAY_MODES
    depth = None if probe.selection.has_first_rules else stored_depth(image, path)
    if depth and depth.dtype == "uint16" and wanted.bits:
        is_gray = depth.is_gray  # Pillow's own cut to 8 bits is what is wanted.
    elif depth:
        layout.decoder, layout.stored_dtype, is_gray = depth
        layout.orientation = _orientation(image)
        if depth.decoder == "tiff" and image.mode == "CMYK":
            raise InputError(f"{path} is CMYK with 16 bits. Set data.image.bits: 8, or save it as RGB.")
    if wanted.bits and layout.stored_dtype not in ("uint8", "uint16"):
        raise InputError(f"data.image.bits: {path} holds {layout.stored_dtype}, which has no fixed range.")

    channels = _CHANNELS[wanted.mode or ("gray" if is_gray else "rgb")]
    shape = (*(wanted.size or _upright_shape(image)), channels)
    fields = {"x": Field(shape, "uint8" if wanted.bits else layout.stored_dtype)}
    info = FileInfo(1, fields, layout, warnings=_losses(image, probe))
    if probe.selection.targets:
        fields["y"] = Field((), "int32")
        info.labels = [Path(path).parent.name]
    return info


def _with_channels(pixels: np.ndarray, channels: int) -> np.ndarray:
    """From gray or RGB, each with or without alpha, as Pillow does it for 8 bits."""
    colors = pixels[..., :3] if pixels.shape[-1] >= 3 else pixels[..., :1]
    if channels == 1:
        return colors if colors.shape[-1] == 1 else np.rint(colors @ _LUMA)[..., None].astype(pixels.dtype)
    rgb = np.broadcast_to(colors, (*pixels.shape[:2], 3))
    if channels == 3:
        return rgb
    if pixels.shape[-1] > colors.shape[-1]:
        return np.dstack([rgb, pixels[..., colors.shape[-1]]])
    opaque = 1 if pixels.dtype.kind == "f" else np.iinfo(pixels.dtype).max
    return np.dstack([rgb, np.full(pixels.shape[:2], opaque, pixels.dtype)])


def _resized(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    """Channel by channel, since Pillow has no deep colour."""
    working_dtype = np.int32 if np.can_cast(pixels.dtype, np.int32) else np.float32
    planes = (Image.fromarray(plane.astype(working_dtype)) for plane in np.moveaxis(pixels, -1, 0))
    resized = np.dstack(
        [np.asarray(plane.resize((width, height), Image.Resampling.BILINEAR)) for plane in planes]
    )
    if pixels.dtype == np.uint32:  # A float32 may round it up, past the top.
        resized = np.minimum(resized.astype(np.float64), np.iinfo(np.uint32).max)
    return resized.astype(pixels.dtype)


class ImageFile(FileSource[ImageLayout]):
    layout_type = ImageLayout
    reshaping_advice = "Set data.image: {size: [HEIGHT, WIDTH], mode: rgb}."

    @staticmethod
    def probe(probe: Probe) -> FileInfo[ImageLayout]:
        try:
            with Image.open(probe.path) as image:
                return _describe(image, probe)
        except Image.UnidentifiedImageError:
            raise InputError(
                f"{probe.path} is damaged, or its kind of pixel is not supported, such as colour in floats. "
                "Save it as HDF5, or read it with a Source."
            ) from None
        except Image.DecompressionBombError as error:
            raise _unreadable(probe.path, error) from None

    def _upright_image(self) -> Image.Image:
        # Given a path, Pillow maps an uncompressed TIFF into memory, and scrambles one that is turned.
        with Path(self.path).open("rb") as file, Image.open(file) as stored:
            return ImageOps.exif_transpose(stored)

    def _eight_bit_pixels(self, height: int, width: int, channels: int) -> np.ndarray:
        image = self._upright_image().convert(_EIGHT_BIT_MODES[channels])
        if self.layout.is_resized:
            image = image.resize((width, height), Image.Resampling.BILINEAR)
        return np.atleast_3d(np.asarray(image))

    def _deep_pixels(self, height: int, width: int, channels: int) -> np.ndarray:
        layout = self.layout
        if layout.decoder in ("png", "tiff"):
            pixels = decode_deep(self.path, layout.decoder, layout.orientation).astype(layout.stored_dtype)
        else:
            pixels = np.atleast_3d(np.asarray(self._upright_image())).astype(layout.stored_dtype)
        if layout.is_resized and pixels.shape[:2] != (height, width):
            pixels = _resized(pixels, height, width)
        pixels = _with_channels(pixels, channels)
        if self.info.fields["x"].dtype == "uint8":
            return (pixels >> 8).astype(np.uint8)
        return pixels

    def read(self, start: int, stop: int) -> Rows:
        shape = self.info.fields["x"].shape
        decode = self._eight_bit_pixels if self.layout.stored_dtype == "uint8" else self._deep_pixels
        try:
            pixels = decode(*shape)
        except (OSError, SyntaxError, ValueError, RuntimeError, zlib.error) as error:
            if getattr(error, "errno", None):
                raise
            if "imagecodecs" in str(error):
                raise InputError(
                    f"{self.path} needs another package for its compression. Run `pip install imagecodecs`."
                ) from None
            raise _unreadable(self.path, error) from None
        if pixels.shape != shape:
            raise InputError(
                f"{self.path} is {pixels.shape} once it is turned upright, but its header says {shape}. "
                f"{self.reshaping_advice}"
            )
        rows = {"x": pixels[None]}
        if self.info.labels:
            rows["y"] = np.array([self.class_numbers[self.info.labels[0]]], np.int32)
        return rows
