""".npy and .npz files. Only headers are parsed, so nothing is ever unpickled."""

import struct
import zipfile
from dataclasses import replace
from typing import Any

import numpy as np

from hvdtrain.errors import InputError
from hvdtrain.formats.arrays.raw import RawFile, RawLayout, RawLayouts, describe_arrays, describe_dtype
from hvdtrain.formats.info import FileInfo, Inventory, Probe, missing
from hvdtrain.formats.roles import Roles, require_no_resizing, roles_of_array, roles_of_group
from hvdtrain.formats.source import require_numbers
from hvdtrain.formats.storage.handles import cut_short, read_at
from hvdtrain.formats.storage.locations import open_binary
from hvdtrain.formats.storage.streams import header_cursor

# A zip member's header: its fixed size, and where in it the sizes of the name and the extra field are.
_ZIP_HEADER, _ZIP_SIZES_AT = 30, 26


def _read_header(path: str, compression: str | None, origin: int = 0) -> RawLayout:
    cursor: Any = header_cursor(path, compression, origin)
    major, _ = np.lib.format.read_magic(cursor)
    read = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
    shape, fortran, dtype = read(cursor)
    return RawLayout(shape, describe_dtype(dtype), cursor.position, origin, compression, fortran)


def _describe(layouts: RawLayouts, roles: Roles, probe: Probe) -> FileInfo[RawLayouts]:
    if layouts and roles.is_one_sample:
        require_no_resizing(probe.selection.config.image.size, probe.path)
        layouts = {key: replace(layout, shape=(1, *layout.shape)) for key, layout in layouts.items()}
    return roles.noted_in(describe_arrays(probe.path, layouts), probe)


class NpyFile(RawFile):
    @classmethod
    def probe(cls, probe: Probe) -> FileInfo[RawLayouts]:
        path = probe.path
        layout = _read_header(path, probe.compression)
        members = layout.dtype.names
        if not members:
            roles = roles_of_array(probe)
            if roles.names:
                require_numbers(layout.dtype, path)
            return _describe(dict.fromkeys(roles.names, layout), roles, probe)
        roles = roles_of_group(probe, members.__contains__, lambda: members)
        for key, name in roles.names.items():
            if name not in members:
                raise missing(key, "field", name, path, members)
            require_numbers(layout.dtype[name].base, path)
        if not roles.is_one_sample:
            roles.words = roles.names
        return _describe(
            {key: replace(layout, member=name) for key, name in roles.names.items()}, roles, probe
        )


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


def _arrays_in_archive(path: str) -> dict[str, zipfile.ZipInfo]:
    with open_binary(path) as file, zipfile.ZipFile(file) as archive:
        items = archive.infolist()
    members = {item.filename.removesuffix(".npy"): item for item in items if item.filename.endswith(".npy")}
    if not members:
        raise InputError(f"{path} is a zip archive without arrays. Unpack it; save a spreadsheet as CSV.")
    return members


class NpzFile(RawFile):
    @classmethod
    def probe(cls, probe: Probe) -> FileInfo[RawLayouts]:
        path = probe.path
        members = _arrays_in_archive(path)
        roles = roles_of_group(probe, members.__contains__, members.keys)
        layouts = {}
        for key, name in roles.names.items():
            if name not in members:
                raise missing(key, "array", name, path, list(members))
            layouts[key] = _member_layout(path, name, members[name])
        return _describe(layouts, roles, probe)

    @classmethod
    def inventory(cls, probe: Probe) -> Inventory:
        return Inventory(list(_arrays_in_archive(probe.path)))
