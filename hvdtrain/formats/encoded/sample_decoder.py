"""Decodes bytes from a tar file, a table or a record with the reader that a file of those bytes would get."""

import re
import struct
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from PIL.Image import DecompressionBombError

from hvdtrain.errors import InputError
from hvdtrain.formats.detect import reader_of
from hvdtrain.formats.encoded import signatures
from hvdtrain.formats.encoded.encoded_arrays import array_in, inflated
from hvdtrain.formats.encoded.sample_bytes import HeldBytes
from hvdtrain.formats.encoded.sample_file import Decoding, reads_literally
from hvdtrain.formats.images.flat_images import describe_as_pillow
from hvdtrain.formats.info import FileInfo
from hvdtrain.formats.meanings.matching import Liberties, Lining, Misfit, lining_to
from hvdtrain.formats.meanings.meaning import Meaning
from hvdtrain.formats.selection import Selection, leaves, role_of
from hvdtrain.formats.source import field_of

_PICTURE = re.compile(
    b"(?P<TIFF>%b)|(?P<NIfTI>%b)|(?P<image>%b)" % (signatures.TIFF, signatures.NIFTI, signatures.IMAGE),
    re.DOTALL,
)
_KEY = "sample"
_DAMAGE = (
    OSError,
    SyntaxError,
    ValueError,
    TypeError,
    LookupError,
    struct.error,
    zlib.error,
    DecompressionBombError,
)


def is_picture(content: bytes) -> bool:
    """Returns whether the bytes are an image or a volume."""
    return _PICTURE.match(content) is not None


def _naming_damage(work: Callable[[HeldBytes, str], Any], stored: HeldBytes, kind: str) -> Any:
    try:
        return work(stored, kind)
    except _DAMAGE as error:
        raise InputError(
            f"{stored.name} cannot be read as an image ({error}). Replace or remove it."
        ) from None


@dataclass
class SampleDecoder:
    """Decodes the samples of one column, feature or kind of member. It is saved in the file's layout."""

    name: str
    wanted: Decoding
    may_differ: list[str] = field(default_factory=list)
    # This is the meaning of the file's first sample. The others are turned like it.
    first: Meaning | None = None

    @classmethod
    def for_key(cls, key: str, name: str, selection: Selection) -> Self:
        """Makes the decoder for a key. A target that is also an input is read like the input."""
        is_input = name in leaves(selection.config.x) and not reads_literally(selection.schema.rules)
        wanted = Decoding.of(selection, is_mask=role_of(key) != "x" and not is_input)
        return cls(name, wanted, selection.config.may_differ)

    def _array(self, content: bytes, where: str) -> np.ndarray:
        if (values := array_in(content, self.name, where)) is None:
            raise InputError(
                f"{where} is not an image, a NIfTI volume, an .npy or .npz array or a TensorProto, or is "
                "damaged. Replace or remove it."
            )
        return values

    def _described(self, stored: HeldBytes, kind: str) -> FileInfo[Any]:
        reader: Any = reader_of(kind)
        describe = describe_as_pillow if self.wanted.is_literal and kind != "NIfTI" else reader.describe
        info = describe(stored, [_KEY], self.wanted)
        info.format = info.format or kind
        return info

    def _lining(self, info: FileInfo[Any], where: str) -> Lining | None:
        own = info.meanings.get(_KEY)
        if own is None or self.first is None or self.wanted.is_literal:
            return None
        try:
            return lining_to(own, self.first, Liberties(self.may_differ))
        except Misfit as misfit:
            raise InputError(misfit.between(where, "the first sample")) from None

    def _read(self, stored: HeldBytes, kind: str) -> np.ndarray:
        reader: Any = reader_of(kind)
        if not self.wanted.is_literal and (values := reader.everyday_values(stored, self.wanted)) is not None:
            return values
        info = self._described(stored, kind)
        if info.faults and not self.wanted.is_literal:  # The index may not have looked at this sample.
            raise InputError(f"{stored.name}: {info.faults[0]}")
        reader = reader_of(info.format)(stored.name, info, {})
        reader.stored = stored
        values, lining = reader.read(0, 1)[_KEY][0], self._lining(info, stored.name)
        return lining.moved(values) if lining else values

    def describe(self, content: bytes, where: str) -> FileInfo[Any]:
        """Describes a sample as a probe would, with one field. For an array, `format` stays empty."""
        if found := _PICTURE.match(content := inflated(content)):
            info = _naming_damage(self._described, HeldBytes(where, content), str(found.lastgroup))
            self.first = self.first or info.meanings.get(_KEY)
            if lining := self._lining(info, where):
                sizes = (axis.size for axis in lining.axes_of(info.meanings[_KEY]))
                info.fields[_KEY] = field_of(sizes, info.fields[_KEY].dtype)
            return info
        values = self._array(content, where)
        return FileInfo(1, {_KEY: field_of(values.shape, values.dtype)}, None)

    def decode(self, content: bytes, where: str) -> np.ndarray:
        if found := _PICTURE.match(content := inflated(content)):
            return _naming_damage(self._read, HeldBytes(where, content), str(found.lastgroup))
        return self._array(content, where)
