"""A Dataset over files."""

import dataclasses
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from hvdtrain.data.dataset import Dataset, Part
from hvdtrain.data.formats.detect import reader_of
from hvdtrain.data.formats.info import FileInfo
from hvdtrain.data.formats.numpy_files import role_of
from hvdtrain.data.index import build_index
from hvdtrain.data.selection import Selection, config_key
from hvdtrain.data.source import Field, Rows, Source
from hvdtrain.data.staging import stage
from hvdtrain.errors import InputError
from hvdtrain.system.ranks import Ranks

_Group = dict[str, FileInfo]  # The files that hold the same samples.
_MOST_MARKS = 2048  # Entry points into compressed streams, at 40 KB each.
_MARK_BYTES = 512 << 10


class _SideBySide(Source):
    def __init__(self, sources: list[Source]) -> None:
        self._sources = sources

    def __len__(self) -> int:
        return len(self._sources[0])

    def read(self, start: int, stop: int) -> Rows:
        return {key: values for source in self._sources for key, values in source.read(start, stop).items()}

    def read_into(self, start: int, stop: int, out: Rows) -> None:
        for source in self._sources:
            source.read_into(start, stop, out)


def _pair_up(index: dict[str, FileInfo], key: str, selection: Selection) -> list[_Group]:
    """A .npy or IDX file holds one array, so a sample lies in files whose names differ in one word."""
    groups: dict[str, _Group] = {}
    wanted: dict[str, dict[str, str]] = {}
    for path, info in index.items():
        name = path
        if info.format in ("npy", "IDX"):
            names = selection.arrays(*(("images", "labels") if info.format == "IDX" else ()))
            name = role_of(path, names)[1]
            if info.fields or selection.targets:
                wanted[name] = names
        if info.fields or name in wanted:
            groups.setdefault(name, {})[path] = info
    if any(info.fields for group in groups.values() for info in group.values()):
        groups = {
            name: group for name, group in groups.items() if any(info.fields for info in group.values())
        }
    for name in wanted.keys() & groups.keys():
        held = [found for info in groups[name].values() for found in info.fields]
        for absent in wanted[name].keys() - set(held):
            raise InputError(
                f'{config_key(absent)}: {key} has no "{wanted[name][absent]}" file to go with '
                f"{next(iter(groups[name]))}. Name the files alike, such as part0_x.npy and part0_y.npy."
            )
        if len(held) > len(set(held)) or len({info.length for info in groups[name].values()}) > 1:
            listing = ", ".join(f"{path} ({info.length})" for path, info in groups[name].items())
            raise InputError(
                f"{key}: these files should hold one array each, of the same samples: {listing}."
            )
    return [group for group in groups.values() if next(iter(group.values())).length]


def _common_fields(groups: list[_Group], key: str) -> dict[str, Field]:
    def fields_of(group: _Group) -> dict[str, Field]:
        return dict(sorted((name, found) for info in group.values() for name, found in info.fields.items()))

    fields = fields_of(groups[0])
    for group in groups:
        own = fields_of(group)
        if own == fields:
            continue
        if {name: found.shape for name, found in own.items()} != {
            name: found.shape for name, found in fields.items()
        }:
            is_image = next(iter(group.values())).format == "image"
            raise InputError(
                f"{key}: samples differ between files. {next(iter(groups[0]))} has {describe(fields)}; "
                f"{next(iter(group))} has {describe(own)}. "
                + (
                    "Set data.image: {size: [HEIGHT, WIDTH], mode: rgb}."
                    if is_image
                    else "Leave one of them out."
                )
            )
        fields = {
            name: Field(own[name].shape, np.result_type(own[name].dtype, fields[name].dtype).name)
            for name in own
        }
    return fields


def describe(fields: Mapping[str, Field]) -> str:
    return ", ".join(f"{name} {found}" for name, found in fields.items())


def _classes(index: dict[str, FileInfo], selection: Selection, key: str) -> list[str]:
    classes = selection.classes or sorted({label for info in index.values() for label in info.labels})
    known = set(classes)
    for path, info in index.items():
        if unknown := set(info.labels) - known:
            raise InputError(
                f'{key}: {path} has the class "{min(unknown)}", which is not among '
                f"{', '.join(classes[:20])}. "
                f"Mend it, or list all classes in data.classes."
            )
    return classes


def _align_columns(index: dict[str, FileInfo], columns: dict[str, Any], key: str) -> dict[str, Any]:
    """Tables may order their columns differently; every file is read in the order of the first."""
    for path, info in index.items():
        own = info.layout.get("columns") if info.format in ("CSV", "Parquet") else None
        if own is None:
            continue
        columns = columns or own
        for name, names in own.items():
            if isinstance(names, list) and (odd := set(names) ^ set(columns.get(name, names))):
                raise InputError(
                    f'{key}: {path} and the first training table differ in the column "{min(odd)}". '
                    f"List the input columns in data.x."
                )
        info.layout["columns"] = {name: columns.get(name, names) for name, names in own.items()}
    return columns


def _part(group: _Group, mark_samples: int, places: Mapping[str, str], classes: Mapping[str, int]) -> Part:
    largest = max(group.values(), key=lambda info: sum(found.nbytes for found in info.fields.values()))
    chunks = largest.chunks
    if any(info.sequential for info in group.values()):
        chunks = max(chunks, mark_samples) if isinstance(chunks, int) else _thinned(chunks, mark_samples)

    def open_file(path: str) -> Source:
        info = dataclasses.replace(group[path], chunks=chunks)
        return reader_of(info.format)(places.get(path, path), info, classes)

    first = next(iter(group))
    opener = partial(open_file, first) if len(group) == 1 else lambda: _SideBySide([*map(open_file, group)])
    return Part(first, largest.length, chunks, opener)


def _thinned(starts: list[int], gap: int) -> list[int]:
    kept = starts[:1]
    for start in starts:
        if start - kept[-1] >= gap:
            kept.append(start)
    return kept


def open_files(patterns: str | list[str], key: str, selection: Selection, ranks: Ranks) -> Dataset:
    index = build_index(patterns, key, selection, ranks)
    if not (groups := _pair_up(index, key, selection)):
        raise InputError(f"{key}: the files hold no samples.")
    columns = _align_columns(index, selection.columns_in_order, key)
    fields, classes = _common_fields(groups, key), _classes(index, selection, key)
    sample_bytes = max(1, sum(found.nbytes for found in fields.values()))
    streamed = sum(info.length for info in index.values() if info.sequential)
    mark_samples = max(1, _MARK_BYTES // sample_bytes, streamed // _MOST_MARKS)
    places: dict[str, str] = {}
    if selection.config.stage:
        movable = [path for path, info in index.items() if not info.linked]
        places = stage(movable, selection.config.stage, ranks)
    numbers = {label: number for number, label in enumerate(classes)}
    parts = [_part(group, mark_samples, places, numbers) for group in groups]
    formats = sorted({info.format for info in index.values()})
    return Dataset(
        parts,
        fields,
        {
            "classes": classes,
            "columns": columns,
            "formats": formats,
            "files": len(index),
            "paths": list(index),
        },
    )
