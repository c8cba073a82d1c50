"""IDX files, as MNIST comes in."""

import struct

import numpy as np

from hvdtrain.data.formats.info import FileInfo, Probe
from hvdtrain.data.formats.raw import RawFile, RawLayout, RawLayouts, describe_arrays, describe_dtype
from hvdtrain.data.formats.streams import header_cursor
from hvdtrain.data.naming import split_name
from hvdtrain.data.selection import Selection

_DTYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}


class IdxFile(RawFile):
    @staticmethod
    def probe(probe: Probe) -> FileInfo[RawLayouts]:
        cursor = header_cursor(probe.path, probe.compression)
        _, _, code, axes = cursor.read(4)
        shape = struct.unpack(f">{axes}I", cursor.read(4 * axes))
        dtype = describe_dtype(np.dtype(_DTYPES[code]))
        layout = RawLayout(shape, dtype, cursor.position, compression=probe.compression)

        words = probe.selection.arrays("images", "labels")
        with_targets = Selection(probe.selection.config).arrays("images", "labels")
        keys, _ = split_name(probe.path, with_targets)
        info = describe_arrays(probe.path, {key: layout for key in keys if key in words})
        info.pairing_words = words
        return info
