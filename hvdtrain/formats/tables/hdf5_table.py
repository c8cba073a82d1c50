"""An HDF5 dataset of records, read as a table whose columns are its fields."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import h5py
import numpy as np

from hvdtrain.errors import InputError
from hvdtrain.files import is_url
from hvdtrain.formats.arrays.hdf5_arrays import LibraryArray
from hvdtrain.formats.arrays.hdf5_storage import gaps_fault, require_no_links, trace_storage
from hvdtrain.formats.arrays.raw import RawArray, RawLayout, describe_dtype
from hvdtrain.formats.arrays.stored_array import StoredArray
from hvdtrain.formats.info import FileInfo, FileSource, Inventory, Probe
from hvdtrain.formats.selection import WORDS, Selection, leaves, role_of
from hvdtrain.formats.source import TEXT, Field, Rows, as_objects, field_of, require_numbers
from hvdtrain.formats.storage.stamps import stamp_of
from hvdtrain.formats.tables import table_file

_SCANNED_BYTES = 16 << 20  # A scan reads this much at a time.


@dataclass
class TableLayout:
    name: str
    prefix: str
    raw: RawLayout | None = None
    has_classes: bool = False
    allows_missing: bool = False
    enums: dict[str, dict[str, int]] = field(default_factory=dict)  # These columns are read as their names.


@dataclass
class Table:
    dataset: h5py.Dataset
    prefix: str = ""  # Each column's name starts with this, if the config says which table it means.

    @cached_property
    def dtype(self) -> np.dtype:
        stored = self.dataset.dtype
        return np.dtype([(self.prefix + name, stored[name]) for name in stored.names])

    def __len__(self) -> int:
        return len(self.dataset)


def _is_table(item: Any) -> bool:
    return isinstance(item, h5py.Dataset) and item.dtype.names is not None and item.ndim == 1


def _refuse_pandas(file: h5py.File, path: str) -> None:
    """Refuses a file that pandas wrote. Only the names of attributes are looked at."""

    def is_pandas_node(name: str, item: Any) -> bool | None:
        return True if "pandas_type" in item.attrs else None

    if file.visititems(is_pandas_node):
        raise InputError(
            f"{path} was written by pandas, which keeps its columns' names in pickles or apart from the "
            "values. Pickles are never loaded. Save it with to_parquet, or with format='table' and "
            "data_columns=True."
        )


def _tables(file: h5py.File, path: str) -> tuple[list[h5py.Dataset], bool]:
    """Returns the file's tables, and whether it has other datasets too."""
    datasets: list[h5py.Dataset] = []
    file.visititems(lambda name, item: datasets.append(item) if isinstance(item, h5py.Dataset) else None)
    found = list(filter(_is_table, datasets))
    if not found or any(name.startswith("values_block_") for table in found for name in table.dtype.names):
        _refuse_pandas(file, path)
    return found, len(found) < len(datasets)


def table_inventory(file: h5py.File, probe: Probe) -> Inventory | None:
    """Lists the columns of the first table, or returns None if the file is to be read as arrays."""
    if probe.selection.config.per_file:
        return None
    found, has_arrays = _tables(file, probe.path)
    if has_arrays or not found:
        return None
    dtype = found[0].dtype
    is_plain = all(_is_text(dtype[name]) or dtype[name].kind in "biuf" for name in dtype.names)
    return Inventory(list(dtype.names), is_plain)


def find_table(file: h5py.File, probe: Probe) -> Table | None:
    """Returns the table to read, or None if the config names datasets or the file has no table."""
    config = probe.selection.config
    wanted = leaves([config.x, config.y])
    names = leaves(config.x or "x")
    folder = names[0].rpartition("/")[0]
    if folder and not config.per_file and _is_table(file.get(folder)):
        return Table(file[folder], f"{folder}/")
    if config.per_file or any(name in file and not _is_table(file.get(name)) for name in names):
        return None
    found, has_arrays = _tables(file, probe.path)
    if has_arrays:  # Beside arrays, a table that the config names nothing of only has notes.
        found = [table for table in found if set(wanted) & set(table.dtype.names)]
    needed = wanted if probe.selection.targets else leaves(config.x)
    fitting = [table for table in found if set(needed) <= set(table.dtype.names)]
    if len(fitting) > 1:
        listing = ", ".join(table.name for table in fitting[:5])
        raise InputError(
            f"{probe.path} has several tables with these columns: {listing}. Say which in data.x and data.y, "
            f"as in {fitting[0].name.lstrip('/')}/{fitting[0].dtype.names[0]}."
        )
    return Table((fitting or found)[0]) if found else None


def _is_text(dtype: np.dtype) -> bool:
    return h5py.check_string_dtype(dtype) is not None


def _enum_of(dtype: np.dtype, selection: Selection) -> dict[str, int]:
    """Returns an enum's names in the order of their numbers, if they are to be used."""
    numbers = h5py.check_enum_dtype(dtype) or {}
    names = sorted(numbers, key=numbers.__getitem__)
    return {name: int(numbers[name]) for name in names} if table_file.has_use_for(names, selection) else {}


def _words(values: np.ndarray, what: str, first_sample: int, enum: Mapping[str, int] | None) -> np.ndarray:
    """Returns a column as words, with None for an empty text, NaN, or a number that the enum lacks."""
    if enum:
        return as_objects(map({number: name for name, number in enum.items()}.get, values.tolist()))
    words: list[str | None] = []
    for sample, value in enumerate(values.tolist(), first_sample):
        if isinstance(value, bytes):
            try:
                words.append(value.decode().strip() or None)
            except UnicodeDecodeError:
                raise InputError(f"{what} is not UTF-8 in sample {sample}: {value!r}. Mend it.") from None
        elif isinstance(value, float) and (math.isnan(value) or value.is_integer()):
            words.append(None if math.isnan(value) else str(int(value)))
        else:
            words.append(str(value))
    return as_objects(words)


def _column_in_pieces(table: Table, name: str) -> Iterator[tuple[int, np.ndarray]]:
    rows = max(1, _SCANNED_BYTES // table.dtype.itemsize)
    for start in range(0, len(table), rows):
        yield start, table.dataset.fields(name.removeprefix(table.prefix))[start : start + rows]


def _labels(table: Table, name: str, path: str, enum: Mapping[str, int] | None) -> list[str]:
    labels: set[str] = set()
    for start, values in _column_in_pieces(table, name):
        labels.update(filter(None, _words(values, f'{path}: "{name}"', start, enum)))
        table_file.require_few_classes(labels, name, path)
    return sorted(labels)


def _text_bytes(table: Table, name: str) -> int:
    if table.dtype[name].kind != "O":
        return len(table) * table.dtype[name].itemsize
    return sum(sum(map(len, values)) for _, values in _column_in_pieces(table, name))


def _has_long_integers(table: Table, name: str) -> bool:
    dtype = table.dtype[name].base
    if dtype.kind not in "iu" or dtype.itemsize < 8:
        return False
    return any(table_file.has_long_integers(values) for _, values in _column_in_pieces(table, name))


def _numeric_field(table: Table, key: str, names: str | list[str], path: str) -> Field:
    for name in leaves(names):
        if _is_text(table.dtype[name]):
            raise InputError(
                f'{path}: the column "{name}" holds text. Leave it out, or {table_file.WORDS_ADVICE}.'
            )
        require_numbers(table.dtype[name].base, f'{path}: the column "{name}"')
    record = np.zeros(1, table.dtype)
    sample = table_file.assemble({key: names}, {name: record[name] for name in leaves(names)})[key]
    return field_of(sample.shape[1:], sample.dtype)


def _layout(table: Table, probe: Probe) -> TableLayout:
    dataset = table.dataset
    layout = TableLayout(dataset.name, table.prefix, allows_missing=probe.selection.config.handles_missing)
    if dataset.chunks or dataset.dtype.hasobject or dataset.id.get_offset() is None:
        return layout
    if dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype, logical=True):
        dtype = describe_dtype(np.lib.format.drop_metadata(dataset.dtype))
        layout.raw = RawLayout(dataset.shape, dtype, dataset.id.get_offset())
    return layout


def describe_table(table: Table, probe: Probe) -> FileInfo[TableLayout]:
    path, selection, dataset = probe.path, probe.selection, table.dataset
    what = f'{path}: "{dataset.name}"'
    if is_url(path):
        require_no_links(dataset.file, dataset.name, what)
    storage = trace_storage(dataset.file, dataset.name, what)
    layout = _layout(table, probe)
    info = FileInfo(len(table), {}, layout, dataset.chunks[0] if dataset.chunks else 1, format="HDF5 table")
    info.linked_files = {linked: stamp_of(linked) for linked in sorted(storage.files)}
    if storage.has_gaps and selection.config.missing != "keep":
        info.faults.append(gaps_fault(dataset.name))

    available = list(table.dtype.names or ())
    if "pandas_type" in dataset.parent.attrs and selection.config.x is None and "index" in available:
        available.remove("index")
    info.columns = table_file.choose_columns(available, path, selection)
    numeric: list[str] = []
    for key, names in info.columns.items():
        name = leaves(names)[0]
        if enum := _enum_of(table.dtype[name], selection):
            layout.enums[name] = enum
        has_words = enum or _is_text(table.dtype[name]) or name in selection.config.categorical
        is_class = key == "y" and names == name and has_words
        if not (is_class or key.startswith(WORDS)):
            info.fields[key] = _numeric_field(table, key, names, path)
            numeric += leaves(names)
        elif not _is_text(table.dtype[name]) and table.dtype[name].kind not in "biuf":
            raise InputError(
                f'{path}: the column "{name}" holds {table.dtype[name]}, not a word in each row.'
            )
        elif is_class:
            layout.has_classes, info.class_order = True, list(enum)
            info.fields[key], info.labels = Field((), "int32"), _labels(table, name, path, enum)
        else:
            info.fields[key] = Field((), TEXT)
    long_columns = [name for name in numeric if _has_long_integers(table, name)]
    info.long_integers = table_file.long_integer_keys(info, long_columns)
    text_bytes = sum(_text_bytes(table, name) for name in table_file.words_in(info.columns))
    info.mean_bytes = table_file.mean_bytes(info.fields, text_bytes, len(table))
    return info


class Hdf5Table(FileSource[TableLayout]):
    layout_type = TableLayout

    def __init__(self, path: str, info: FileInfo[TableLayout], class_numbers: Mapping[str, int]) -> None:
        super().__init__(path, info, class_numbers)
        raw = self.layout.raw
        self._records: StoredArray = RawArray(path, raw) if raw else LibraryArray(path, self.layout.name)

    def _refuse_missing(self, is_missing: np.ndarray, name: str, start: int) -> None:
        if not self.layout.allows_missing and is_missing.any():
            raise InputError(
                f'{self.path}: "{name}" has no value in sample {start + np.argwhere(is_missing)[0, 0]}. Fill '
                f"it in, or {table_file.MISSING_ADVICE}."
            )

    def read(self, start: int, stop: int) -> Rows:
        stored = self._records.read(start, stop)
        records = {self.layout.prefix + name: stored[name] for name in stored.dtype.names or ()}
        rows: Rows = {}
        for key, names in self.info.columns.items():
            if key.startswith(WORDS) or (role_of(key) == "y" and self.layout.has_classes):
                (name,) = leaves(names)
                rows[key] = _words(
                    records[name], f'{self.path}: "{name}"', start, self.layout.enums.get(name)
                )
                if key == "y":
                    self._refuse_missing(np.array([word is None for word in rows[key]]), name, start)
                    rows[key] = table_file.number_labels(rows[key], self.class_numbers)
            else:
                rows |= table_file.assemble({key: names}, {name: records[name] for name in leaves(names)})
        return rows
