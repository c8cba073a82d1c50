"""Decoding only a box of a JPEG image. Pillow cannot, and TensorFlow has the same decoder with a crop."""

import sys

import numpy as np
from PIL import Image, JpegImagePlugin

from hvdtrain.formats.source import Box

_MARGIN = 2  # Columns. Colours are interpolated from their neighbours, which the edge of a crop lacks.


def is_croppable(image: Image.Image) -> bool:
    """Whether it is of a kind for which both decoders give the same pixels."""
    if image.format != "JPEG":
        return False
    return image.mode == "L" or (image.mode == "RGB" and JpegImagePlugin.get_sampling(image) >= 0)


def decode_box(content: bytes, box: Box, shape: tuple[int, ...]) -> np.ndarray | None:
    """None if Pillow should do it: TensorFlow is not worth loading for this, and names no damage."""
    tf = sys.modules.get("tensorflow")
    if tf is None:
        return None
    rows, columns, channels = box
    left, right = max(columns.start - _MARGIN, 0), min(columns.stop + _MARGIN, shape[1])
    window = np.array([rows.start, left, rows.stop - rows.start, right - left], np.int32)
    try:
        pixels = tf.raw_ops.DecodeAndCropJpeg(
            contents=np.array(content, object),
            crop_window=window,
            channels=shape[2],
            dct_method="INTEGER_ACCURATE",
        )
    except tf.errors.InvalidArgumentError:
        return None
    return np.asarray(pixels)[:, columns.start - left : columns.stop - left, channels]
