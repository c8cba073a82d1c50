"""Pixels that Pillow would cut to 8 bits or misread, read as they are stored."""

from typing import Literal, NamedTuple

import numpy as np
from PIL import ExifTags, Image

from hvdtrain.formats.storage.handles import read_at
from hvdtrain.formats.storage.locations import open_binary, read_whole

# "cast" is for those whose bits Pillow keeps. The others name a format whose own decoder is needed.
Decoder = Literal["cast", "png", "tiff"]
_PNG_DEPTH_AT = 24
_PNG_GRAY, _PNG_GRAY_ALPHA = 0, 4
_TIFF_UNSIGNED, _TIFF_SIGNED = 1, 2
_TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)
# By EXIF orientation, after any transposition.
_FLIPPED_AXES = {2: (1,), 3: (0, 1), 4: (0,), 6: (1,), 7: (0, 1), 8: (0,)}


class Depth(NamedTuple):
    decoder: Decoder
    dtype: str
    is_gray: bool


def stored_depth(image: Image.Image, path: str) -> Depth | None:
    """None if Pillow gives the stored values."""
    if image.format == "PNG":
        bits, color_type = read_at(path, _PNG_DEPTH_AT, 2)
        if bits == 16 and color_type != _PNG_GRAY:
            return Depth("png", "uint16", is_gray=color_type == _PNG_GRAY_ALPHA)
    if image.format == "TIFF":
        tags = image.getexif()
        bits = np.ravel(tags.get(ExifTags.Base.BitsPerSample, 1))[0]
        sample_format = np.ravel(tags.get(ExifTags.Base.SampleFormat, _TIFF_UNSIGNED))[0]
        if bits == 16 and len(image.getbands()) > 1:
            return Depth("tiff", "uint16", is_gray=False)
        if (bits, sample_format) == (8, _TIFF_SIGNED):
            return Depth("cast", "int8", is_gray=True)
        if (bits, sample_format) == (32, _TIFF_UNSIGNED):
            return Depth("cast", "uint32", is_gray=True)
        # Pillow swaps the bytes of these twice.
        is_compressed = image.info.get("compression") != "raw"
        if image.mode in ("I", "F") and is_compressed and read_at(path, 0, 2) == b"MM":
            return Depth("tiff", "int32" if image.mode == "I" else "float32", is_gray=True)
    return None


def _decode_png(path: str) -> np.ndarray:
    import tensorflow as tf

    try:
        with tf.device("CPU:0"):
            return tf.io.decode_png(read_whole(path), dtype=tf.uint16).numpy()
    except tf.errors.InvalidArgumentError:
        raise ValueError("its PNG data is damaged") from None


def _decode_tiff(path: str) -> np.ndarray:
    import tifffile

    with open_binary(path) as stored, tifffile.TiffFile(stored) as file:
        page = file.pages.first
        pixels = page.asarray(maxworkers=1)
    return np.moveaxis(pixels, page.axes.index("S"), -1) if "S" in page.axes else pixels[..., None]


def _upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    if orientation in _TRANSPOSED_ORIENTATIONS:
        pixels = pixels.swapaxes(0, 1)
    return np.flip(pixels, _FLIPPED_AXES.get(orientation, ()))


def decode_deep(path: str, decoder: Decoder, orientation: int) -> np.ndarray:
    """Upright, as [row, column, channel]."""
    return _upright(_decode_png(path) if decoder == "png" else _decode_tiff(path), orientation)
