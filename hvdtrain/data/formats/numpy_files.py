""".npy and .npz files. Only headers are parsed, so nothing is ever unpickled."""

import struct
import zipfile
from dataclasses import replace
from typing import Any

import numpy as np

from hvdtrain.data.formats.handles import cut_short, read_at
from hvdtrain.data.formats.info import FileInfo, Probe, missing
from hvdtrain.data.formats.raw import RawFile, RawLayout, RawLayouts, describe_arrays, describe_dtype
from hvdtrain.data.formats.streams import Cursor, open_stream
from hvdtrain.data.pairing import split_name
from hvdtrain.data.selection import Selection
from hvdtrain.data.source import require_numbers
from hvdtrain.errors import InputError

# A zip member's header: its fixed size, and where in it the sizes of the name and the extra field are.
_ZIP_HEADER, _ZIP_SIZES_AT = 30, 26


def _read_header(path: str, compression: str | None, origin: int = 0) -> RawLayout:
    cursor: Any = Cursor(open_stream(path, compression, origin))
    major, _ = np.lib.format.read_magic(cursor)
    read = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
    shape, fortran, dtype = read(cursor)
    return RawLayout(shape, describe_dtype(dtype), cursor.position, origin, compression, fortran)


class NpyFile(RawFile):
    @staticmethod
    def probe(probe: Probe) -> FileInfo[RawLayouts]:
        path = probe.path
        layout = _read_header(path, probe.compression)
        words = probe.selection.arrays()
        layouts = {}
        if members := layout.dtype.names:
            for key, name in words.items():
                if name not in members:
                    raise missing(key, "field", name, path, members)
                require_numbers(layout.dtype[name].base, path)
                layouts[key] = replace(layout, member=name)
        else:
            keys, _ = split_name(path, Selection(probe.selection.config).arrays())
            # With a single name, as in prediction, any file is that one unless it is named for a target.
            if not keys and len(words) == 1:
                keys = list(words)
            layouts = {key: layout for key in keys if key in words}
            if layouts:
                require_numbers(layout.dtype, path)
        info = describe_arrays(path, layouts)
        info.pairing_words = words
        return info


def _member_layout(path: str, name: str, member: zipfile.ZipInfo) -> RawLayout:
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise InputError(f'{path}: "{name}" is not stored or deflated. Save it again with np.savez.')
    name_and_extra = struct.unpack("<HH", read_at(path, member.header_offset + _ZIP_SIZES_AT, 4))
    origin = member.header_offset + _ZIP_HEADER + sum(name_and_extra)
    layout = _read_header(path, "deflate" if member.compress_type == zipfile.ZIP_DEFLATED else None, origin)
    require_numbers(layout.dtype, f'{path}: "{name}"')
    if layout.offset + layout.nbytes > member.file_size:
        raise cut_short(path, origin + member.compress_size)
    if layout.compression and layout.offset + layout.nbytes == member.file_size:
        layout.crc = member.CRC
    return layout


class NpzFile(RawFile):
    @staticmethod
    def probe(probe: Probe) -> FileInfo[RawLayouts]:
        path = probe.path
        with zipfile.ZipFile(path) as archive:
            items = archive.infolist()
        members = {
            item.filename.removesuffix(".npy"): item for item in items if item.filename.endswith(".npy")
        }
        if not members:
            raise InputError(f"{path} is a zip archive without arrays. Unpack it; save a spreadsheet as CSV.")
        layouts = {}
        for key, name in probe.selection.arrays().items():
            if name not in members:
                raise missing(key, "array", name, path, list(members))
            layouts[key] = _member_layout(path, name, members[name])
        return describe_arrays(path, layouts)
