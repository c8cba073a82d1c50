"""Parquet tables. A row group is the chunk."""

import bisect
import itertools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from hvdtrain.data.formats.arrow_columns import as_numbers, choose_arrow_columns, label_column, require_filled
from hvdtrain.data.formats.info import FileInfo, FileSource, Probe
from hvdtrain.data.formats.tables import (
    LONGEST_IN_FLOAT,
    assemble,
    integer_dtype,
    long_integer_keys,
    names_in,
    number_labels,
    require_few_classes,
)
from hvdtrain.data.source import Rows, field_of
from hvdtrain.errors import InputError

_BATCH_BYTES = 8 << 20


@dataclass
class ParquetLayout:
    edges: list[int]  # Of the row groups.
    label: str | None  # The target column, if it holds class names.
    long_decimals: dict[str, str] = field(default_factory=dict)  # Columns of ids, with a dtype for each.


@contextmanager
def _opened(path: str) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(
            path, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
        ) as file:
            yield file
    except (OSError, pa.ArrowException) as error:
        if getattr(error, "errno", None):
            raise  # The storage failed, and may recover.
        if "decrypt" in str(error).lower():
            raise InputError(
                f"{path} has an encrypted column. Write it without encryption, or list the others in data.x."
            ) from None
        raise InputError(f"{path} is damaged ({str(error).strip()}). Copy or write it again.") from None


def _statistics(file: pq.ParquetFile, names: list[str]) -> Iterator[tuple[int, str, pq.Statistics]]:
    """By row group and column. Arrow aborts the process if it is asked for those of an encrypted column."""
    for _ in itertools.islice(file.iter_batches(1, columns=names, use_threads=False), 1):
        pass  # This raises an error for such a column, and the others are left alone.
    paths = [file.schema.column(number).path for number in range(len(file.schema))]
    wanted = set(names)
    for group_number in range(file.num_row_groups):
        group = file.metadata.row_group(group_number)
        for number, path in enumerate(paths):
            if group.num_rows and path in wanted and (found := group.column(number).statistics) is not None:
                yield group_number, path, found


def _survey(file: pq.ParquetFile, names: list[str], edges: list[int], path: str) -> dict[str, str]:
    """Refuses empty cells, and returns the columns of integers that no float can hold, with a dtype each.

    The statistics show most of both without reading the data.
    """
    schema = file.schema_arrow
    ranges: dict[str, list[int]] = {}
    for group, name, statistics in _statistics(file, names):
        if statistics.null_count:
            cells = file.read_row_group(group, [name])[name].combine_chunks()
            require_filled(cells, f'{path}: column "{name}"', edges[group])
        kind = schema.field(name).type
        is_whole = pa.types.is_integer(kind) or (pa.types.is_decimal(kind) and kind.scale == 0)
        if is_whole and statistics.has_min_max:
            ranges.setdefault(name, []).extend([int(statistics.min), int(statistics.max)])
    return {
        name: dtype
        for name, ends in ranges.items()
        if max(map(abs, ends)) > LONGEST_IN_FLOAT and (dtype := integer_dtype(min(ends), max(ends)))
    }


def _labels(file: pq.ParquetFile, label: str, path: str) -> list[str]:
    labels: set[str] = set()
    for batch in file.iter_batches(columns=[label]):
        labels.update(batch[0].unique().drop_null().cast(pa.string()).to_pylist())
        require_few_classes(labels, label, path)
    return sorted(labels)


def _category_order_warnings(file: pq.ParquetFile, label: str) -> list[str]:
    kind = file.schema_arrow.field(label).type
    if not (pa.types.is_dictionary(kind) and kind.ordered):
        return []
    categories = next(file.iter_batches(1, columns=[label]))[0].dictionary.to_pylist()
    if categories == sorted(categories):
        return []
    return [
        f'the categories of "{label}" have an order, but classes are numbered alphabetically. To keep it, '
        f"set data.classes: [{', '.join(categories[:20])}]."
    ]


class ParquetFile(FileSource[ParquetLayout]):
    layout_type = ParquetLayout

    @staticmethod
    def probe(probe: Probe) -> FileInfo[ParquetLayout]:
        path, selection = probe.path, probe.selection
        with _opened(path) as file:
            schema = file.schema_arrow
            columns, warnings = choose_arrow_columns(schema, path, selection)
            sizes = [file.metadata.row_group(number).num_rows for number in range(file.num_row_groups)]
            edges = list(itertools.accumulate(sizes, initial=0))
            layout = ParquetLayout(edges, label_column(schema, columns, selection))
            chunks = sorted(set(edges) - {edges[-1]})
            info = FileInfo(edges[-1], {}, layout, chunks, columns=columns, warnings=warnings)
            if info.length == 0:
                return info
            long_columns = _survey(file, names_in(columns), edges, path)
            if layout.label:
                info.labels = _labels(file, layout.label, path)
                if not selection.config.classes:
                    warnings += _category_order_warnings(file, layout.label)
        if not selection.has_first_rules:
            layout.long_decimals = {
                name: dtype
                for name, dtype in long_columns.items()
                if pa.types.is_decimal(schema.field(name).type)
            }
        first = ParquetFile(path, info, dict.fromkeys(info.labels, 0)).read(0, 1)
        info.fields = {key: field_of(values.shape[1:], values.dtype) for key, values in first.items()}
        if not selection.has_first_rules:
            info.long_integers = long_integer_keys(info, long_columns.keys() - {layout.label})
        return info

    def _convert(self, batch: pa.RecordBatch, first_row: int) -> Mapping[str, np.ndarray]:
        values = {}
        for name in names_in(self.info.columns):
            what = f'{self.path}: column "{name}"'
            if name == self.layout.label:
                require_filled(batch[name], what, first_row)
                values[name] = number_labels(batch[name].cast(pa.string()).to_pylist(), self.class_numbers)
            else:
                decimals_as = self.layout.long_decimals.get(name, "float64")
                values[name] = as_numbers(batch[name], what, first_row, decimals_as)
        return values

    def _rows(self, batch: pa.RecordBatch, first_row: int) -> Rows:
        rows = assemble(self.info.columns, self._convert(batch, first_row))
        for key, found in self.info.fields.items():
            if rows[key].shape[1:] != found.shape:
                raise InputError(f"{self.path}: lists change their length near row {first_row}. Pad them.")
        return rows

    def read(self, start: int, stop: int) -> Rows:
        edges = self.layout.edges
        groups = range(bisect.bisect_right(edges, start) - 1, bisect.bisect_left(edges, stop))
        batch_rows = max(1, _BATCH_BYTES // (self.info.sample_bytes or _BATCH_BYTES))
        row = edges[groups.start]
        pieces = []
        with _opened(self.path) as file:
            for batch in file.iter_batches(
                batch_rows, groups, names_in(self.info.columns), use_threads=False
            ):
                first, last = max(row, start), min(row + len(batch), stop)
                if first < last:
                    pieces.append(self._rows(batch.slice(first - row, last - first), first))
                row += len(batch)
                if row >= stop:
                    break
        return {key: np.concatenate([piece[key] for piece in pieces]) for key in pieces[0]}
