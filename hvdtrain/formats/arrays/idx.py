"""IDX files, as MNIST comes in."""

import struct

import numpy as np

from hvdtrain.formats.arrays.raw import RawFile, RawLayout, RawLayouts, describe_arrays, describe_dtype
from hvdtrain.formats.file_names import split_name
from hvdtrain.formats.info import FileInfo, Probe
from hvdtrain.formats.selection import Selection
from hvdtrain.formats.storage.streams import header_cursor

_DTYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}


class IdxFile(RawFile):
    @classmethod
    def probe(cls, probe: Probe) -> FileInfo[RawLayouts]:
        cursor = header_cursor(probe.path, probe.compression)
        _, _, code, axes = cursor.read(4)
        shape = struct.unpack(f">{axes}I", cursor.read(4 * axes))
        dtype = describe_dtype(np.dtype(_DTYPES[code]))
        layout = RawLayout(shape, dtype, cursor.position, compression=probe.compression)

        # A word in the file's name says whether it holds inputs or targets. The targets' word counts even
        # where none are wanted, as in `predict`, so that their file is recognised and passed over.
        words = probe.selection.arrays("images", "labels")
        with_targets = Selection(probe.selection.config).arrays("images", "labels")
        keys, _ = split_name(probe.path, with_targets)
        info = describe_arrays(probe.path, {key: layout for key in keys if key in words})
        info.pairing_words = words
        return info
