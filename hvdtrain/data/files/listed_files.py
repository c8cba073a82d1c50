"""A Dataset of the files that a table lists, with one sample for each row."""

import dataclasses
import posixpath
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from hvdtrain.cluster.ranks import Ranks
from hvdtrain.config.data_settings import DataConfig
from hvdtrain.data.dataset import Dataset, Origin
from hvdtrain.data.files.agreement import common_fields, mean_bytes, require_one_scale, require_sound_files
from hvdtrain.data.files.file_parts import FileParts
from hvdtrain.data.files.index import Index, index_listed_files
from hvdtrain.data.files.pairing import Groups
from hvdtrain.data.lining.description import Describer
from hvdtrain.data.lining.places import require_same_places
from hvdtrain.data.part import Part
from hvdtrain.errors import InputError
from hvdtrain.files import is_url
from hvdtrain.formats.schema import Columns
from hvdtrain.formats.selection import WORDS, Selection, grouped, leaves, role_of
from hvdtrain.formats.source import Box, Field, Rows, Source
from hvdtrain.formats.storage.locations import exists


def _keys_of(role: str, names: Any, config: DataConfig) -> Columns:
    """Returns the columns that make each key of a role.

    In a plain list, each column of paths is a separate input, and the other columns share a matrix.
    """
    is_plain_list = isinstance(names, list) and all(isinstance(name, str) for name in names)
    if (
        is_plain_list
        and len(names) > 1
        and set(names) & set(config.paths)
        and not set(names) & set(config.word_columns)
    ):
        others = [name for name in names if name not in config.paths]
        names = [[name] if name in config.paths else others for name in names if name not in others[1:]]
    keys: Columns = {}
    for key, columns in grouped(role, names).items():
        listing = [name for name in leaves(columns) if name in config.paths]
        if listing and len(leaves(columns)) > 1:
            raise InputError(
                f'data.{role}: "{listing[0]}" names files, so it cannot share a matrix with other columns. '
                f"Keep it apart, as in {role}: [{listing[0]}, [OTHER, COLUMNS]]."
            )
        keys[key] = listing[0] if listing else columns
    return keys


def _columns(selection: Selection) -> Columns:
    config = selection.config
    if idle := set(config.paths) - set(leaves([config.x, config.y or "y", config.weight])):
        raise InputError(f'data.paths: "{min(idle)}" is no input or target. Name it in data.x or data.y.')
    if twice := set(config.paths) & set(config.word_columns):
        raise InputError(
            f'data.paths: "{min(twice)}" is also under data.categorical or data.text. Choose one.'
        )
    if not set(config.paths) & set(leaves(config.x)) or config.time:
        raise InputError(
            "data.paths needs a column of paths in data.x, and cannot be combined with data.time."
        )
    columns = _keys_of("x", config.x, config)
    if selection.targets:
        columns |= _keys_of("y", config.y or "y", config)
        if config.weight is not None:
            columns["weight"] = config.weight
    return columns


def _table_selection(
    columns: Columns, listing: list[str], selection: Selection
) -> tuple[Selection, dict[str, str]]:
    """Returns a selection for the table alone, with paths as words, and its key for each sample key."""
    config = selection.config
    own = {key: names for key, names in columns.items() if names not in listing}
    targets = {key: names for key, names in own.items() if role_of(key) == "y"}
    inputs = {key: names for key, names in own.items() if key not in targets}
    table_keys = {key: f"x.{key}" for key in inputs}
    # Only a lone target can hold class names.
    table_keys |= {key: "y" if len(targets) == 1 else f"y.{key}" for key in targets}
    words = [name for name in config.word_columns if name in leaves(own)]
    settings = {
        "x": inputs | {f"path {name}": name for name in listing},
        "y": next(iter(targets.values())) if len(targets) == 1 else targets or None,
        "weight": None,
        "categorical": [*(name for name in config.categorical if name in words), *listing],
        "text": [name for name in config.text if name in words],
        "paths": [],
        "per_file": False,
        "stage": None,
    }
    schema = dataclasses.replace(selection.schema, columns={}, description={})
    derived = Selection(config.model_copy(update=settings), bool(targets), schema)
    return derived, table_keys | {WORDS + name: WORDS + name for name in words}


def _resolved(cell: str, table: str) -> str:
    cell = cell.strip().replace("\\", "/")
    if is_url(cell) or cell.startswith("/"):
        return cell.rstrip("/")
    if not is_url(table):
        return f"{posixpath.dirname(table)}/{cell.removeprefix('./').rstrip('/')}"
    scheme, _, name = table.partition("://")
    return f"{scheme}://{posixpath.normpath(posixpath.join(posixpath.dirname(name), cell))}"


def _row(table: Dataset, sample: int) -> str:
    (name,), (within,) = table.places_in_files(np.array([sample]))
    return f"data row {within + 1} of {name}"


def _paths(table: Dataset, cells: np.ndarray, column: str) -> list[str]:
    for sample, cell in enumerate(cells):
        if not isinstance(cell, str) or not cell.strip():
            raise InputError(
                f'data.paths: "{column}" names no file in {_row(table, sample)}. Remove that row.'
            )
    tables, _ = table.places_in_files(np.arange(len(table)))
    return list(map(_resolved, cells, tables))


def _require_files(table: Dataset, paths: list[str], column: str) -> None:
    for sample, path in enumerate(paths):
        if not exists(path):
            raise InputError(
                f'data.paths: {path}, which "{column}" names in {_row(table, sample)}, does not exist. Paths '
                "are relative to the table. Mend or remove that row."
            )


@dataclasses.dataclass
class _Column:
    """The files of one column, with a part for each row."""

    index: Index
    groups: Groups
    fields: dict[str, Field]
    parts: FileParts


def _index_of_column(
    table: Dataset, paths: list[str], keys: dict[str, str], selection: Selection, ranks: Ranks
) -> Index:
    per_file = dataclasses.replace(selection, config=selection.config.model_copy(update={"per_file": True}))
    try:
        index = index_listed_files(
            list(dict.fromkeys(paths)), list(table.origin.files), keys, per_file, ranks
        )
    except InputError:
        ranks.from_chief(lambda: _require_files(table, paths, next(iter(keys.values()))))
        raise
    require_sound_files(index, selection.schema.rules)
    return index


def _open_column(index: Index, paths: list[str], key: str, selection: Selection, ranks: Ranks) -> _Column:
    numbers = {path: number for number, path in enumerate(index.paths)}
    groups = Groups()
    for path in paths:
        groups.append([numbers[path]])
    fields = common_fields(groups, index, key, selection.config.takes_any_shapes)
    require_one_scale(index, key, selection.schema.rules)
    return _Column(index, groups, fields, FileParts(index, groups, fields, {}, selection.config.stage, ranks))


class _Sample(Source):
    def __init__(self, files: list[Part], cells: Rows) -> None:
        self._sources = [part.source for part in files]
        self._cells = cells

    def __len__(self) -> int:
        return 1

    def read(self, start: int, stop: int) -> Rows:
        rows = dict(self._cells)
        for source in self._sources:
            rows |= source.read(start, stop)
        return rows

    def read_box(self, sample: int, boxes: Mapping[str, Box]) -> Rows:
        parts = {
            key: values[0][boxes[key]] if key in boxes else values[0] for key, values in self._cells.items()
        }
        for source in self._sources:
            parts |= source.read_box(sample, boxes)
        return parts


class _RowParts(Sequence[Part]):
    def __init__(self, columns: list[_Column], cells: Rows, fields: dict[str, Field]) -> None:
        self._columns = columns
        self._cells = cells
        self._fields = fields

    def __len__(self) -> int:
        return len(self._columns[0].parts)

    def __getitem__(self, number: Any) -> Any:
        row = range(len(self))[number]
        files = [column.parts[row] for column in self._columns]
        return Part(
            files[0].name,
            length=1,
            chunks=1,
            open=lambda: _Sample(files, {key: values[row : row + 1] for key, values in self._cells.items()}),
            fields=self._fields | {key: found for part in files for key, found in part.fields.items()},
            tiles={key: tile for part in files for key, tile in part.tiles.items()},
        )


def open_listed_files(
    open_table: Callable[[Selection], Dataset], key: str, selection: Selection, ranks: Ranks
) -> Dataset:
    """Opens the files that a table lists. Every rank holds the table, which is small beside the files."""
    columns = _columns(selection)
    listing = [name for name in dict.fromkeys(leaves(columns)) if name in selection.config.paths]
    derived, table_keys = _table_selection(columns, listing, selection)
    table = open_table(derived)
    stored = table.gather(np.arange(len(table)))
    cells = {own: stored[name] for own, name in table_keys.items() if name in stored}
    fields = {own: table.fields[table_keys[own]] for own in cells}
    if "weight" in cells and fields["weight"].shape == (1,):  # It was read as an input, which gets an axis.
        cells["weight"], fields["weight"] = cells["weight"][:, 0], fields["weight"]._replace(shape=())

    paths = {name: _paths(table, stored[WORDS + name], name) for name in listing}
    keys = {name: {own: name for own, names in columns.items() if names == name} for name in listing}
    indexes = {name: _index_of_column(table, paths[name], keys[name], selection, ranks) for name in listing}
    describer = Describer(list(indexes.values()), key, selection)
    opened = [_open_column(indexes[name], paths[name], key, selection, ranks) for name in listing]
    for column in opened:
        fields |= column.fields
    samples = ([(column.index, column.groups[row][0]) for column in opened] for row in range(len(table)))
    require_same_places(samples, key, selection)
    fields = {own: fields[own] for own in sorted({**columns, **fields}, key=role_of) if own in fields}
    infos = [info for column in opened for info in column.index.infos]
    read_columns = table.origin.schema.columns
    numeric_columns = {own: read_columns[name] for own, name in table_keys.items() if name in read_columns}
    columns |= numeric_columns
    mean = table.sample_bytes + sum(mean_bytes(column.groups, column.index) for column in opened)
    origin = Origin(
        formats=sorted({info.format for info in infos}),
        files=list(dict.fromkeys(path for column in opened for path in column.index.paths)),
        linked_files=[*table.files, *sorted({path for info in infos for path in info.linked_files})],
        schema=dataclasses.replace(
            table.origin.schema, columns=columns, description=selection.schema.description
        ),
        meanings=describer.meanings,
        lined_up=describer.changed_files,
        file_of=lambda row, own: next(
            filter(None, (column.parts.file_of(row, own) for column in opened)), None
        ),
        mean_bytes=mean if any(found.holds_objects for found in fields.values()) else 0,
    )
    return Dataset(_RowParts(opened, cells, fields), fields, origin)
