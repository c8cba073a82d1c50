"""A Dataset over arrays or Sources that were passed from Python."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hvdtrain.data.dataset import Dataset, Origin
from hvdtrain.data.formats.info import missing
from hvdtrain.data.part import Part
from hvdtrain.data.schema import Schema
from hvdtrain.data.selection import Selection, unnest
from hvdtrain.data.source import Arrays, Field, Rows, Source, field_of, require_numbers
from hvdtrain.errors import InputError


class _Selected(Source):
    """A user's source under the data layer's keys, with its reads checked."""

    def __init__(self, source: Source, key: str, selection: Selection) -> None:
        self._source = source
        self._key = key
        self.chunk = source.chunk
        first = unnest(source.read(0, 1))
        config = selection.config
        self._names = {name: name for name in first}
        if config.x or config.y or config.weight:
            wanted = selection.arrays()
            # The config may name what files hold, while these samples already have their roles as keys.
            has_roles = wanted.keys() <= first.keys() - set(wanted.values())
            if not has_roles:
                self._names = wanted
        self.fields: dict[str, Field] = {}
        for role, name in self._names.items():
            if name not in first:
                raise missing(role, "array", name, key, list(first))
            values = np.asarray(first[name])
            require_numbers(values.dtype, f'{key}: "{name}"')
            self.fields[role] = field_of(values.shape[1:], values.dtype)

    def __len__(self) -> int:
        return len(self._source)

    def read(self, start: int, stop: int) -> Rows:
        given = unnest(self._source.read(start, stop))
        rows = {role: np.asarray(given[name]) for role, name in self._names.items()}
        for role, (shape, dtype) in self.fields.items():
            if rows[role].shape != (stop - start, *shape) or not np.can_cast(rows[role].dtype, dtype):
                raise InputError(
                    f'{self._key}: read({start}, {stop}) gave "{self._names[role]}" as {rows[role].shape} '
                    f"{rows[role].dtype}, not as {(stop - start, *shape)} {dtype}."
                )
        return rows


def _as_sources(given: Any, key: str) -> list[Source]:
    if isinstance(given, Source):
        return [given]
    if isinstance(given, list) and all(isinstance(item, Source) for item in given):
        return given
    if isinstance(given, tuple) and len(given) <= 3:
        given = dict(zip(("x", "y", "weight"), given, strict=False))
    if isinstance(given, np.ndarray):
        given = {"x": given}
    if not isinstance(given, Mapping):
        raise InputError(
            f"{key}: expected files, a hvdtrain.Source, (x, y) or a dict of arrays, not "
            f"{type(given).__name__}."
        )
    if any(isinstance(value, str) for value in given.values()):
        raise InputError(
            f"{key}: expected a glob, a folder, a file or a list of them, but got {dict(given)}."
        )
    return [Arrays(unnest(given))]


def open_objects(given: Any, key: str, selection: Selection) -> Dataset:
    sources = [source for source in _as_sources(given, key) if len(source)]
    if not sources:
        raise InputError(f"{key} holds no samples.")
    selected = [_Selected(source, key, selection) for source in sources]
    if any(source.fields != selected[0].fields for source in selected):
        raise InputError(f"{key}: the sources give different names, shapes or dtypes.")
    origin = Origin([type(sources[0]).__name__], schema=Schema(selection.classes, {}, selection.schema.rules))
    return Dataset([_part(key, source) for source in selected], selected[0].fields, origin)


def _part(name: str, source: Source) -> Part:
    return Part(name, len(source), source.chunk, lambda: source)
