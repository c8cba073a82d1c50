"""Images that are stored as bytes inside a table, a record or an archive. The pixels are Pillow's."""

import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

import numpy as np
from PIL import ExifTags, Image, ImageOps
from PIL.ImageFile import ImageFile

from hvdtrain.config.data_settings import ImageConfig
from hvdtrain.errors import InputError
from hvdtrain.formats.selection import role_of
from hvdtrain.formats.source import Field

_SIGNATURE = re.compile(
    rb"\x89PNG\r\n|\xff\xd8\xff|GIF8[79]a|BM.{4}\x00{4}|II\*\x00|MM\x00\*|RIFF.{4}WEBP|P[456]\s[\d#]",
    re.DOTALL,
)
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM")
_DEEP_MODES = {"I;16": "uint16", "I;16B": "uint16", "I;16L": "uint16", "I": "int32", "F": "float32"}
_GRAY_MODES = ("1", "L", "LA", *_DEEP_MODES)
_MODES = {"gray": "L", "rgb": "RGB", "rgba": "RGBA"}
_STRETCHES = {"L;2": 85, "L;4": 17}  # By which Pillow multiplies gray values of 2 and 4 bits.
DEEP_COLOUR = "its images' 16-bit colour would be cut to 8 bits. Set data.image.bits: 8 to accept that."
_PNG_DEPTH_AT = 24


def is_image(content: bytes) -> bool:
    return _SIGNATURE.match(content) is not None


@contextmanager
def _opened(content: bytes, where: str) -> Iterator[ImageFile]:
    try:
        with Image.open(io.BytesIO(content), formats=_FORMATS) as image:
            yield image
    except Image.UnidentifiedImageError:
        raise InputError(f"{where} is not an image, or is damaged. Replace or remove it.") from None
    except (OSError, SyntaxError, ValueError, zlib.error, Image.DecompressionBombError) as error:
        raise InputError(f"{where} cannot be read as an image ({error}). Replace or remove it.") from None


def _orientation(image: Image.Image) -> int:
    # A PNG is decoded whole to look for a rotation, unless its header has one.
    if image.format == "PNG" and "exif" not in image.info:
        return 1
    return int(image.getexif().get(ExifTags.Base.Orientation, 1))


@dataclass
class ImageDecoder:
    """It is part of a file's layout. A target of one channel is a mask: labels, as [row, column]."""

    size: tuple[int, int] | None
    mode: str | None
    bits: int | None
    is_target: bool

    @classmethod
    def for_key(cls, key: str, config: ImageConfig) -> Self:
        return cls(config.size, config.mode, config.bits, is_target=role_of(key) != "x")

    def _is_mask(self, image: Image.Image) -> bool:
        return self.is_target and image.mode in (*_GRAY_MODES, "P", "PA")

    def _eight_bit_mode(self, image: Image.Image) -> str:
        if self.mode and not self.is_target:
            return _MODES[self.mode]
        return "L" if image.mode in _GRAY_MODES else "RGB"

    def _dtype(self, image: Image.Image, where: str) -> str:
        stored = _DEEP_MODES.get(image.mode, "uint8")
        if not self.bits or self._is_mask(image):
            return stored
        if stored not in ("uint8", "uint16"):
            raise InputError(f"data.image.bits: {where} holds {stored}, which has no fixed range.")
        return "uint8"

    def _losses(self, image: Image.Image, content: bytes) -> list[str]:
        losses = []
        if self.is_target and "A" in image.getbands():
            losses.append("the alpha channel of its target images is left out.")
        elif not self.is_target and self.mode is None and image.has_transparency_data:
            losses.append("its images' alpha channel is left out. Set data.image.mode to rgba or rgb.")
        if image.format == "PNG":
            has_deep_colour = content[_PNG_DEPTH_AT] == 16 and image.mode not in _DEEP_MODES
        else:
            bits = image.getexif().get(ExifTags.Base.BitsPerSample, 8) if image.format == "TIFF" else 8
            has_deep_colour = np.max(bits) == 16 and image.mode not in _DEEP_MODES
        if has_deep_colour and not self.bits:
            losses.append(DEEP_COLOUR)
        if image.format != "MPO" and getattr(image, "is_animated", False):
            losses.append("only the first frame of its images is read.")
        return losses

    def describe(self, content: bytes, where: str) -> tuple[Field, list[str]]:
        """From the header alone, with warnings of what the image has and the sample will not."""
        with _opened(content, where) as image:
            width, height = image.size
            if image.format != "TIFF" and _orientation(image) > 4:  # Pillow has already turned a TIFF's size.
                width, height = height, width
            channels = () if self._is_mask(image) else (len(self._eight_bit_mode(image)),)
            shape = (*(self.size or (height, width)), *channels)
            return Field(shape, self._dtype(image, where)), self._losses(image, content)

    def _resized(self, image: Image.Image) -> Image.Image:
        if self.size is None:
            return image
        return image.resize(
            self.size[::-1], Image.Resampling.NEAREST if self.is_target else Image.Resampling.BILINEAR
        )

    def _deep_pixels(self, image: Image.Image, dtype: str) -> np.ndarray:
        working = Image.fromarray(np.asarray(image).astype("float32" if image.mode == "F" else "int32"))
        gray = np.asarray(self._resized(working))
        gray = (gray >> 8 if dtype == "uint8" else gray).astype(dtype)
        if self.is_target:
            return gray
        channels = len(self._eight_bit_mode(image))
        pixels = np.repeat(gray[..., None], channels, axis=-1)
        if channels == 4:
            pixels[..., 3] = 1 if dtype == "float32" else np.iinfo(dtype).max
        return pixels

    def decode(self, content: bytes, where: str) -> np.ndarray:
        """Upright, as [row, column, channel]."""
        with _opened(content, where) as image:
            stretch = _STRETCHES.get(str(image.tile[0].args), 1) if image.tile else 1
            if _orientation(image) != 1:
                ImageOps.exif_transpose(image, in_place=True)
            if image.mode in _DEEP_MODES:
                return self._deep_pixels(image, self._dtype(image, where))
            if self._is_mask(image):  # A palette's numbers, and not its colours.
                labels = np.atleast_3d(np.asarray(self._resized(image)))[..., 0]
                return labels.astype(np.uint8) // stretch
            mode = self._eight_bit_mode(image)
            converted = image if image.mode == mode else image.convert(mode)
            return np.atleast_3d(np.asarray(self._resized(converted)))
