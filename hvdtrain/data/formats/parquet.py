"""Parquet tables. A row group is the chunk."""

import bisect
import itertools
from collections.abc import Iterator, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from hvdtrain.data.formats.info import FileInfo, FileSource
from hvdtrain.data.formats.tables import (
    assemble,
    choose_columns,
    class_numbers,
    names_in,
    require_few_classes,
)
from hvdtrain.data.selection import Selection
from hvdtrain.data.source import Rows, field_of
from hvdtrain.errors import InputError

_BATCH_BYTES = 8 << 20


def _is_text(kind: pa.DataType) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind)


def _require_filled(column: pa.Array, what: str, first_row: int, per_row: int = 1) -> None:
    if column.null_count:
        row = first_row + pc.index(column.is_null(), True).as_py() // per_row
        raise InputError(f"{what} is empty in row {row} (counting from 0). Fill or drop that row.")


def _numbers(column: pa.Array, what: str, first_row: int) -> np.ndarray:
    """A column of numbers, or of nested lists of equal length, as an array."""
    shape = [len(column)]
    while True:
        _require_filled(column, what, first_row, int(np.prod(shape[1:])))
        column = column.storage if isinstance(column, pa.ExtensionArray) else column
        if not hasattr(column.type, "value_field"):
            break
        lengths = pc.list_value_length(column).to_numpy()
        if (lengths != lengths[0]).any():
            raise InputError(f"{what} has lists of different lengths from row {first_row} on. Pad them.")
        shape.append(int(lengths[0]))
        column = column.flatten()
    column = column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
    column = column.cast(pa.float64()) if pa.types.is_decimal(column.type) else column
    if not any(
        test(column.type) for test in (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean)
    ):
        raise InputError(
            f"{what} holds {column.type}, not numbers. List the input columns in data.x without it."
        )
    return column.to_numpy(zero_copy_only=False).reshape(shape)


def _require_no_nulls(file: pq.ParquetFile, names: list[str], path: str) -> None:
    """The statistics show most empty cells without reading the data."""
    first_row = 0
    for index in range(file.num_row_groups):
        group = file.metadata.row_group(index)
        for column in map(group.column, range(group.num_columns)):
            name = column.path_in_schema
            if name in names and column.statistics is not None and column.statistics.null_count:
                cells = file.read_row_group(index, [name])[name].combine_chunks()
                _require_filled(cells, f'{path}: column "{name}"', first_row)
        first_row += group.num_rows


class ParquetFile(FileSource):
    @staticmethod
    def probe(path: str, compression: str | None, selection: Selection) -> FileInfo:
        with pq.ParquetFile(path) as file:
            schema = file.schema_arrow
            # pandas stores its row index as a column, which is no feature.
            unnamed = [name for name in schema.names if name.startswith("__index_level_")]
            columns = choose_columns([name for name in schema.names if name not in unnamed], path, selection)
            _require_no_nulls(file, names_in(columns), path)
            sizes = [file.metadata.row_group(index).num_rows for index in range(file.num_row_groups)]
            target, labels = columns.get("y"), set()
            label = target if isinstance(target, str) and _is_text(schema.field(target).type) else None
            for batch in file.iter_batches(columns=[label]) if label else ():
                labels |= set(batch[0].unique().to_pylist()) - {None}
                require_few_classes(labels, str(label), path)
        edges = list(itertools.accumulate(sizes, initial=0))
        layout = {"columns": columns, "label": label, "edges": edges}
        info = FileInfo(edges[-1], {}, sorted(set(edges) - {edges[-1]}), labels=sorted(labels), layout=layout)
        if info.length:
            first = ParquetFile(path, info, dict.fromkeys(labels, 0)).read(0, 1)
            info.fields = {key: field_of(values.shape[1:], values.dtype) for key, values in first.items()}
        return info

    def _convert(self, batch: pa.RecordBatch, first_row: int) -> Mapping[str, np.ndarray]:
        values = {}
        for name in batch.schema.names:
            what = f'{self.path}: column "{name}"'
            if name == self.info.layout["label"]:
                _require_filled(batch[name], what, first_row)
                values[name] = class_numbers(batch[name].to_pylist(), self.classes)
            else:
                values[name] = _numbers(batch[name], what, first_row)
        return values

    def _pieces(self, start: int, stop: int) -> Iterator[Rows]:
        edges, columns = self.info.layout["edges"], self.info.layout["columns"]
        groups = range(bisect.bisect_right(edges, start) - 1, bisect.bisect_left(edges, stop))
        row_bytes = sum(found.nbytes for found in self.info.fields.values()) or _BATCH_BYTES
        row = edges[groups.start]
        with pq.ParquetFile(self.path, buffer_size=1 << 20, pre_buffer=False) as file:
            size = max(1, _BATCH_BYTES // row_bytes)
            for batch in file.iter_batches(size, groups, names_in(columns), use_threads=False):
                first, last = max(row, start), min(row + len(batch), stop)
                if first < last:
                    rows = assemble(columns, self._convert(batch.slice(first - row, last - first), first))
                    for key, found in self.info.fields.items():
                        if rows[key].shape[1:] != found.shape:
                            raise InputError(
                                f"{self.path}: lists change their length near row {first}. Pad them."
                            )
                    yield rows
                row += len(batch)
                if row >= stop:
                    return

    def read(self, start: int, stop: int) -> Rows:
        pieces = list(self._pieces(start, stop))
        return {key: np.concatenate([piece[key] for piece in pieces]) for key in pieces[0]}
