""".npy, .npz and IDX files. Only headers are parsed, so nothing is ever unpickled."""

import math
import re
import struct
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from hvdtrain.data.formats.handles import cut_short, read_at
from hvdtrain.data.formats.info import FileInfo, common_length, missing
from hvdtrain.data.formats.raw import ArrayFile, raw_layout
from hvdtrain.data.formats.streams import Cursor, open_stream
from hvdtrain.data.selection import Selection
from hvdtrain.data.source import Field, field_of, require_numbers
from hvdtrain.errors import InputError

IDX_DTYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_MOST_COMPRESSED_FORTRAN_BYTES = 256 << 20
_SEPARATORS = r"[-_./ ]"


def _npy_header(
    path: str, compression: str | None, origin: int = 0
) -> tuple[tuple[int, ...], bool, np.dtype, int]:
    cursor: Any = Cursor(open_stream(path, compression, origin))
    major, _ = np.lib.format.read_magic(cursor)
    read_header = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
    return (*read_header(cursor), cursor.position)


def _describe(path: str, layouts: dict[str, dict[str, Any]], fields: dict[str, Field]) -> FileInfo:
    length = common_length({key: tuple(layout["shape"]) for key, layout in layouts.items()}, path)
    info = FileInfo(length, fields, layout=layouts)
    for key, layout in layouts.items():
        size = length * fields[key].nbytes
        info.sequential |= bool(layout["compression"])
        if (
            not layout["compression"]
            and (end := Path(path).stat().st_size) < layout["origin"] + layout["offset"] + size
        ):
            raise cut_short(path, end)
        if layout["compression"] and layout["fortran"]:
            info.chunks = max(length, 1)
            if size > _MOST_COMPRESSED_FORTRAN_BYTES:
                raise InputError(
                    f"{path}: a compressed array in Fortran order can only be read whole, and this one is "
                    "over 256 MB. Save it with np.savez, or pass it through np.ascontiguousarray first."
                )
    return info


def role_of(path: str, names: dict[str, str]) -> tuple[list[str], str]:
    """The keys that a one-array file is for, told by its name, and the rest of the name, which pairs it."""
    for depth in (1, 2):
        tail = "/".join(Path(path).parts[-depth:])
        for name in sorted(set(names.values()), key=len, reverse=True):
            pattern = rf"(?:^|(?<={_SEPARATORS})){re.escape(name)}(?={_SEPARATORS}|\d|$)"
            rest, found = re.subn(pattern, "", tail, count=1, flags=re.IGNORECASE)
            if found:
                keys = [key for key in names if names[key] == name]
                return keys, path.removesuffix(tail) + re.sub(r"idx\d|\.gz$", "", rest)
    return [], path


class NpyFile(ArrayFile):
    @staticmethod
    def probe(path: str, compression: str | None, selection: Selection) -> FileInfo:
        shape, fortran, dtype, offset = _npy_header(path, compression)
        names = selection.arrays()
        members: dict[str, Any] = dict(names)
        if dtype.names is None:
            # With a single name, as in prediction, any file is that one unless it is named for a target.
            keys = role_of(path, Selection(selection.config).arrays())[0] or list(names)[: len(names) == 1]
            members = {key: None for key in keys if key in names}
        fields, layouts = {}, {}
        for key, member in members.items():
            if member is not None and member not in (dtype.names or ()):
                raise missing(key, "field", member, path, dtype.names or ())
            stored = dtype[member] if member else dtype
            require_numbers(stored.base, path)
            fields[key] = field_of((*shape[1:], *stored.shape), stored.base)
            layouts[key] = raw_layout(
                shape, dtype, offset, compression=compression, fortran=fortran, member=member
            )
        return _describe(path, layouts, fields) if layouts else FileInfo(0, {})


class IdxFile(ArrayFile):
    @staticmethod
    def probe(path: str, compression: str | None, selection: Selection) -> FileInfo:
        cursor = Cursor(open_stream(path, compression))
        _, _, code, axes = cursor.read(4)
        shape, dtype = struct.unpack(f">{axes}I", cursor.read(4 * axes)), np.dtype(IDX_DTYPES[code])
        named = role_of(path, Selection(selection.config).arrays("images", "labels"))[0]
        keys = [key for key in named if key in selection.arrays("images", "labels")]
        layouts = {key: raw_layout(shape, dtype, cursor.position, compression=compression) for key in keys}
        return (
            _describe(path, layouts, dict.fromkeys(keys, field_of(shape[1:], dtype)))
            if keys
            else FileInfo(0, {})
        )


class NpzFile(ArrayFile):
    @staticmethod
    def probe(path: str, compression: str | None, selection: Selection) -> FileInfo:
        with zipfile.ZipFile(path) as archive:
            members = {
                item.filename[:-4]: item for item in archive.infolist() if item.filename.endswith(".npy")
            }
        if not members:
            raise InputError(f"{path} is a zip archive without arrays. Unpack it; save a spreadsheet as CSV.")
        fields, layouts = {}, {}
        for key, name in selection.arrays().items():
            if name not in members:
                raise missing(key, "array", name, path, list(members))
            member = members[name]
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise InputError(f'{path}: "{name}" is not stored or deflated. Save it again with np.savez.')
            name_and_extra = struct.unpack("<HH", read_at(path, member.header_offset + 26, 4))
            origin = member.header_offset + 30 + sum(name_and_extra)
            kind = "deflate" if member.compress_type == zipfile.ZIP_DEFLATED else None
            shape, fortran, dtype, offset = _npy_header(path, kind, origin)
            require_numbers(dtype, f'{path}: "{name}"')
            if offset + math.prod(shape) * dtype.itemsize > member.file_size:
                raise cut_short(path, origin + member.compress_size)
            fields[key] = field_of(shape[1:], dtype)
            layouts[key] = raw_layout(shape, dtype, offset, origin=origin, compression=kind, fortran=fortran)
        return _describe(path, layouts, fields)
