"""Flat images that Pillow knows. Each is one sample, or the mask of one."""

import io
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps
from PIL.ImageFile import ImageFile as ImageFileBase

from hvdtrain.errors import InputError
from hvdtrain.formats.arrays.stored_array import full_box
from hvdtrain.formats.encoded.sample_bytes import SampleBytes
from hvdtrain.formats.encoded.sample_file import Decoding, SampleFile
from hvdtrain.formats.images import jpeg_boxes
from hvdtrain.formats.images.deep_images import Decoder, Depth, decode_deep, stored_depth, upright
from hvdtrain.formats.images.pixel_encoding import PixelEncoding
from hvdtrain.formats.images.pixels import CHANNELS, converted, sample_dtype
from hvdtrain.formats.info import EVENING_OUT, FileInfo, Probe
from hvdtrain.formats.source import Box, Fetched, Field, Rows

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM")  # To try all of Pillow's takes longer.
_DEEP_MODES = {"I;16": "uint16", "I;16B": "uint16", "I;16L": "uint16", "I": "int32", "F": "float32"}
_GRAY_MODES = ("1", "L", "LA", *_DEEP_MODES)
_EIGHT_BIT_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_WHITE_IS_ZERO = 0
_PLACES_OF_ROTATION = frozenset({"exif", "Raw profile type exif", "xmp", "XML:com.adobe.xmp"})
_STRETCHES = {"L;2": 85, "L;4": 17}  # Pillow multiplies gray values of 2 and 4 bits by these.


@dataclass
class ImageLayout:
    keys: list[str]
    wanted: Decoding | None = None
    stored_dtype: str = "uint8"
    encoding: PixelEncoding | None = None
    is_croppable: bool = False  # A box can be decoded alone.
    decoder: Decoder | None = None  # It is None if Pillow alone decodes the image.
    orientation: int = 1  # This is the EXIF orientation in the header.
    turns_by_header: bool = False  # A rotation that follows the pixels does not count.
    # Pixels of this colour get an alpha of 0, where Pillow does not see to it.
    transparent: list[int] | None = None


def _unreadable(path: str, error: Exception) -> InputError:
    return InputError(f"{path} cannot be read as an image ({error}). Replace or remove it.")


def lacks_codecs(path: str) -> InputError:
    return InputError(f"{path} needs another package for its compression. Run `pip install imagecodecs`.")


def _orientation(image: Image.Image) -> int:
    # A PNG is decoded whole to look for a rotation, unless its header has one.
    if image.format == "PNG" and "exif" not in image.info:
        return 1
    if image.format == "JPEG" and _PLACES_OF_ROTATION.isdisjoint(image.info):
        return 1
    return int(image.getexif().get(ExifTags.Base.Orientation, 1))


def open_image(stored: SampleBytes) -> ImageFileBase:
    # Given a path, Pillow maps an uncompressed TIFF into memory, and scrambles one that is turned.
    content = stored.whole()
    image = Image.open(io.BytesIO(content), formats=_FORMATS)
    if image.format == "JPEG":
        image.decodermaxblock = len(content)  # One block lets threads take Python's lock less often.
    return image


def _losses(image: ImageFileBase, wanted: Decoding) -> list[str]:
    """Returns a warning for each thing that the file has and the sample will lack."""
    losses = []
    if wanted.is_mask and "A" in image.getbands():
        losses.append("its alpha channel is left out of the target.")
    elif not wanted.is_mask and wanted.mode is None and image.has_transparency_data:
        losses.append("its alpha channel is left out. Set data.image.mode to rgba to keep it, or to rgb.")
    if image.format in ("GIF", "PNG", "WEBP") and getattr(image, "is_animated", False):
        losses.append("it is an animation, and only its first frame is read.")
    return losses


def loses_bands(image: ImageFileBase, wanted: Decoding) -> bool:
    """Returns whether Pillow would leave out bands of a TIFF. A user who sets a mode has chosen that."""
    if image.format != "TIFF" or wanted.mode:
        return False
    return image.getexif().get(ExifTags.Base.SamplesPerPixel, 1) > len(image.getbands())


def _faults(image: ImageFileBase, wanted: Decoding) -> list[str]:
    if loses_bands(image, wanted):
        return ["only some of its channels would be read. For the colours alone, set data.image.mode."]
    is_scaled = image.format == "PPM" and image.mode == "RGB" and image.tile[0].codec_name != "raw"
    if is_scaled and not wanted.bits and not wanted.is_mask:
        return ["its values would be scaled to 8 bits. Set data.image.bits: 8 to accept that."]
    return []


def _encoding(image: ImageFileBase, given: PixelEncoding | None, wanted: Decoding) -> PixelEncoding | None:
    """Returns how to get from Pillow's numbers to the wanted values, or None if they are the same.

    Pillow gives gray as it is shown, except at 16 bits. A mask needs the stored numbers.
    """
    if not (given or wanted.is_mask or image.format == "TIFF"):
        return None
    encoding = replace(given) if given else PixelEncoding()
    arguments = image.tile[0].args if image.tile else None
    if wanted.is_mask:
        encoding.stretch = _STRETCHES.get(str(arguments), 1)
    if wanted.is_literal:
        pass
    elif image.format == "TIFF":
        tags = image.getexif()
        top = 2 ** int(np.ravel(tags.get(ExifTags.Base.BitsPerSample, 1))[0]) - 1
        if wanted.is_mask and image.mode == "L":
            encoding.stretch = 255 // top
        is_inverted = image.mode in ("1", "L") if wanted.is_mask else image.mode.startswith("I;16")
        if is_inverted and tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO:
            encoding.white = top
    elif image.format == "PPM" and wanted.is_mask and image.tile[0].codec_name == "ppm":
        assert isinstance(arguments, tuple)
        encoding.stretch = (65535 if image.mode == "I" else 255) / arguments[-1]
    return None if encoding == PixelEncoding() else encoding


def _sample_field(image: ImageFileBase, depth: Depth | None, layout: ImageLayout, name: str) -> Field:
    """Returns the sample's field, and notes in `layout` how to decode the image.

    A mask keeps its stored values and channels.
    """
    wanted = layout.wanted
    assert wanted is not None
    is_gray = image.mode in _GRAY_MODES or (wanted.is_mask and image.mode in ("P", "PA"))
    if depth and depth.dtype == "uint16" and wanted.bits and not layout.encoding:
        is_gray = depth.is_gray  # Pillow's own cut to 8 bits is what is wanted.
    elif depth:
        layout.decoder, layout.stored_dtype, is_gray = depth
        if depth.decoder == "tiff" and image.mode == "CMYK":
            raise InputError(f"{name} is CMYK with 16 bits. Set data.image.bits: 8, or save it as RGB.")
    if wanted.mode == "rgba" and layout.stored_dtype == "uint16" and "transparency" in image.info:
        layout.transparent = None if wanted.is_literal else np.ravel(image.info["transparency"]).tolist()
    channels = CHANNELS[wanted.mode or ("gray" if is_gray else "rgb")]
    is_as_stored = not wanted.size and not wanted.is_mask and channels == len(image.getbands())
    layout.is_croppable = is_as_stored and layout.orientation == 1 and jpeg_boxes.is_croppable(image)
    is_turned = image.format != "TIFF" and layout.orientation > 4  # Pillow has already turned a TIFF's size.
    size = wanted.size or (image.size if is_turned else image.size[::-1])
    shape = size if wanted.is_mask and is_gray else (*size, channels)
    return Field(shape, sample_dtype(layout.stored_dtype, layout.encoding, wanted, name))


def describe_image(
    image: ImageFileBase,
    stored: SampleBytes,
    keys: list[str],
    wanted: Decoding,
    encoding: PixelEncoding | None = None,
    keeps_depth: bool = True,
) -> FileInfo[ImageLayout]:
    layout = ImageLayout(
        keys, wanted, _DEEP_MODES.get(image.mode, "uint8"), _encoding(image, encoding, wanted)
    )
    layout.orientation = _orientation(image)
    depth = stored_depth(image, stored) if keeps_depth else None
    fields = dict.fromkeys(keys, _sample_field(image, depth, layout, stored.name))
    return FileInfo(
        1, fields, layout, warnings=_losses(image, wanted), faults=_faults(image, wanted), format="image"
    )


@contextmanager
def _known_to_pillow(name: str) -> Iterator[None]:
    try:
        yield
    except Image.UnidentifiedImageError:
        raise InputError(
            f"{name} is damaged, or its kind of pixel is not supported. Save it as PNG or TIFF, or read it "
            "with a Source."
        ) from None
    except Image.DecompressionBombError as error:
        raise _unreadable(name, error) from None


def describe_as_pillow(stored: SampleBytes, keys: list[str], wanted: Decoding) -> FileInfo[ImageLayout]:
    """Describes an image in a table or a record as earlier releases did, which took what Pillow gave."""
    with _known_to_pillow(stored.name):
        info = describe_image(stored.parsed(open_image), stored, keys, wanted, keeps_depth=False)
    info.layout.turns_by_header = True
    return info


def _turned(image: Image.Image) -> Image.Image:
    image.load()  # A PNG's rotation may follow its pixels.
    if image.format == "TIFF" or not _PLACES_OF_ROTATION.isdisjoint(image.info):
        ImageOps.exif_transpose(image, in_place=True)
    return image


def _eight_bit_pixels(image: Image.Image, wanted: Decoding, channels: int) -> np.ndarray:
    if image.mode != _EIGHT_BIT_MODES[channels]:
        image = image.convert(_EIGHT_BIT_MODES[channels])
    if wanted.size and image.size != wanted.size[::-1]:
        image = image.resize(wanted.size[::-1], Image.Resampling.BILINEAR)
    return np.atleast_3d(np.asarray(image))


def _has_plain_bytes(image: Any) -> bool:
    if image.format == "TIFF":
        is_unsigned = set(image.tag_v2.get(ExifTags.Base.SampleFormat, ())) <= {1}
        return is_unsigned and image.mode in ("L", "RGB") and image.tile[0].args[0] == image.mode
    return image.format == "JPEG" or (image.format == "PNG" and image.tile[0].args == image.mode)


class ImageFile(SampleFile[ImageLayout]):
    layout_type = ImageLayout
    reshaping_advice = f"{EVENING_OUT} Or set data.image: {{size: [HEIGHT, WIDTH], mode: rgb}}."

    @classmethod
    def describe(cls, stored: SampleBytes, keys: list[str], wanted: Decoding) -> FileInfo[ImageLayout]:
        with _known_to_pillow(stored.name):
            return describe_image(stored.parsed(open_image), stored, keys, wanted)

    @classmethod
    def describe_file(cls, probe: Probe, keys: list[str], wanted: Decoding) -> FileInfo[ImageLayout]:
        stored = SampleBytes(probe.path)
        with _known_to_pillow(stored.name), stored.open() as file, Image.open(file) as header:
            return describe_image(header, stored, keys, wanted)

    @classmethod
    def everyday_values(cls, stored: SampleBytes, wanted: Decoding) -> np.ndarray | None:
        if wanted.is_mask or not _has_plain_bytes(image := stored.parsed(open_image)):
            return None
        channels = CHANNELS[wanted.mode or ("gray" if image.mode in _GRAY_MODES else "rgb")]
        return _eight_bit_pixels(_turned(image), wanted, channels)

    def _upright_image(self) -> Image.Image:
        image = self.stored.parsed(open_image)
        return image if self.layout.turns_by_header and self.layout.orientation == 1 else _turned(image)

    def _is_valid(self) -> np.ndarray:
        from hvdtrain.formats.images.tiff_series import open_stack  # Other images need no tifffile.

        return upright(self.stored.parsed(open_stack).is_valid(()), self.layout.orientation)

    def _values(self, sample: Field) -> np.ndarray:
        """Returns the pixels in their stored size."""
        layout, colors = self.layout, None
        if layout.decoder in ("png", "tiff"):
            pixels = decode_deep(self.stored, layout.decoder, layout.orientation)
        else:
            image = self._upright_image()
            if len(sample.shape) == 3 and image.mode not in (*_GRAY_MODES, "RGB", "RGBA"):
                colors = np.asarray(image.convert("RGBA"))
            pixels = np.atleast_3d(np.asarray(image))
        pixels = pixels.astype(layout.stored_dtype, copy=False)
        if layout.transparent:
            pixels = pixels[..., : len(layout.transparent)]
            pixels = np.dstack([pixels, (pixels != layout.transparent).any(-1) * np.uint16(65535)])
        if not layout.encoding:
            return pixels if colors is None else colors
        if colors is not None:
            pixels = pixels[..., :1]
        elif pixels.shape[-1] in (2, 4) and sample.shape[2:] != (4,):
            pixels = pixels[..., :-1]  # An alpha of 0 is no nodata value.
        is_valid = self._is_valid() if layout.encoding.has_mask else None
        return layout.encoding.decode(pixels, self.path, is_valid, colors)

    def _pixels(self) -> np.ndarray:
        layout, wanted = self.layout, self.layout.wanted
        assert wanted is not None
        sample = self.info.fields[layout.keys[0]]
        try:
            if layout.stored_dtype == "uint8" and not wanted.is_mask and not layout.encoding:
                pixels = _eight_bit_pixels(self._upright_image(), wanted, sample.shape[-1])
            else:
                pixels = converted(self._values(sample), layout.stored_dtype, sample, wanted)
        except (OSError, SyntaxError, ValueError, RuntimeError, zlib.error) as error:
            if getattr(error, "errno", None):
                raise
            if "imagecodecs" in str(error):
                raise lacks_codecs(self.path) from None
            raise _unreadable(self.path, error) from None
        if pixels.shape != sample.shape:
            raise InputError(
                f"{self.path} is {pixels.shape} once it is turned upright, but its header says "
                f"{sample.shape}. Save it again, or set data.image.size."
            )
        return pixels

    def read(self, start: int, stop: int) -> Rows:
        return dict.fromkeys(self.layout.keys, self._pixels()[None])

    def _jpeg_box(self, boxes: Mapping[str, Box]) -> jpeg_boxes.JpegBox | None:
        keys = self.layout.keys
        if not (self.layout.is_croppable and len(keys) == 1 and keys[0] in boxes and jpeg_boxes.can_decode()):
            return None
        shape = self.info.fields[keys[0]].shape
        return jpeg_boxes.JpegBox(self.stored.whole(), full_box(boxes[keys[0]], shape), shape)

    def read_box(self, sample: int, boxes: Mapping[str, Box]) -> Rows:
        if (encoded := self._jpeg_box(boxes)) and (pixels := encoded.decode()) is not None:
            return {self.layout.keys[0]: pixels}
        return super().read_box(sample, boxes)

    def fetch_box(self, sample: int, boxes: Mapping[str, Box]) -> Fetched:
        encoded = self._jpeg_box(boxes)
        return {self.layout.keys[0]: encoded} if encoded else super().read_box(sample, boxes)
