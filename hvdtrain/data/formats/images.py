"""Image files, each one sample whose class is the name of its folder."""

from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from hvdtrain.data.formats.info import FileInfo, FileSource
from hvdtrain.data.selection import Selection
from hvdtrain.data.source import Field, Rows
from hvdtrain.errors import InputError

_DEEP_MODES = {"I;16": "uint16", "I;16B": "uint16", "I;16L": "uint16", "I": "int32", "F": "float32"}
_GRAY_MODES = ("1", "L", "LA")


def _unreadable(path: str, error: Exception) -> InputError:
    return InputError(f"{path} cannot be read as an image ({error}). Replace or remove it.")


class ImageFile(FileSource):
    @staticmethod
    def probe(path: str, compression: str | None, selection: Selection) -> FileInfo:
        wanted = selection.config.image
        try:
            with Image.open(path) as image:
                mode, size = image.mode, image.size[::-1]
                # A PNG is decoded whole to look for a rotation, unless its header has one.
                has_tags = image.format != "PNG" or "exif" in image.info
                if (
                    has_tags
                    and image.format != "TIFF"
                    and image.getexif().get(ExifTags.Base.Orientation, 1) > 4
                ):
                    size = image.size
                if image.format == "TIFF" and getattr(image, "n_frames", 1) > 1:
                    raise InputError(
                        f"{path} is a stack of images. Save it as HDF5, or read it with a Source."
                    )
        except Image.DecompressionBombError as error:
            raise _unreadable(path, error) from None
        is_gray = wanted.mode == "gray" or (
            wanted.mode is None and (mode in _GRAY_MODES or mode in _DEEP_MODES)
        )
        fields = {"x": Field((*(wanted.size or size), 1 if is_gray else 3), _DEEP_MODES.get(mode, "uint8"))}
        if not selection.targets:
            return FileInfo(1, fields)
        return FileInfo(1, fields | {"y": Field((), "int32")}, labels=[Path(path).parent.name])

    def read(self, start: int, stop: int) -> Rows:
        (height, width, channels), dtype = self.info.fields["x"]
        try:
            with Image.open(self.path) as stored:
                image = ImageOps.exif_transpose(stored)
        except (OSError, SyntaxError) as error:
            if getattr(error, "errno", None):
                raise
            raise _unreadable(self.path, error) from None
        # Converting a deep image to 8 bits would clip it.
        image = image.convert(
            "F" if dtype == "float32" else "I" if dtype != "uint8" else "L" if channels == 1 else "RGB"
        )
        if image.size != (width, height):
            image = image.resize((width, height), Image.Resampling.BILINEAR)
        pixels = np.asarray(image).astype(dtype, copy=False).reshape(1, height, width, -1)
        rows = {"x": np.broadcast_to(pixels, (1, height, width, channels))}
        if self.info.labels:
            rows["y"] = np.array([self.classes[self.info.labels[0]]], np.int32)
        return rows
