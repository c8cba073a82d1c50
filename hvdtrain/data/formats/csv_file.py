"""CSV and TSV tables. Every cell is checked once, when the file is indexed."""

import bisect
import csv
import dataclasses
import io
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from hvdtrain.data.formats.csv_dialect import Dialect, decode, encoding_of, rows_of, sniff
from hvdtrain.data.formats.csv_numbers import is_number, parse_number
from hvdtrain.data.formats.info import FileInfo, FileSource
from hvdtrain.data.formats.streams import Cursor, Stored, open_stream
from hvdtrain.data.formats.tables import assemble, class_numbers, names_in, require_few_classes
from hvdtrain.data.selection import Selection
from hvdtrain.data.source import Rows, field_of
from hvdtrain.errors import InputError

_CHUNK_BYTES = 256 << 10
MOST_ROW_BYTES = 64 << 20
_MOST_WIDE_TEXT_BYTES = 1 << 30
_MISSING_LABELS = {"", "NA", "N/A", "#N/A", "NaN", "nan", "NULL", "null"}
_SUMMARY_ROW = re.compile(r"((grand|sub) ?)?(totals?|sum|average|mean):?", re.IGNORECASE)
_QUOTED_CELL = re.compile(rb'(?:(?<=[,;\t| \r\n])|^)"(?:[^"]|"")*+("|\Z)')

csv.field_size_limit(max(csv.field_size_limit(), MOST_ROW_BYTES))


def _end_of_rows(content: bytes) -> int:
    """The end of the last whole row, or 0. A line break inside quotes ends no row."""
    end = max(content.rfind(b"\n"), content.rfind(b"\r", 0, -1)) + 1
    if b'"' in content:
        for cell in reversed(list(_QUOTED_CELL.finditer(content))):
            if cell.start() < end <= cell.end():
                end = max(content.rfind(b"\n", 0, cell.start()), content.rfind(b"\r", 0, cell.start())) + 1
    return end


def _chunks(stream: Stored, encoding: str, path: str) -> Iterator[bytes]:
    cursor, content = Cursor(stream), b""
    if not _is_narrow(encoding):
        content = cursor.read(_MOST_WIDE_TEXT_BYTES)
        if cursor.read(1):
            raise InputError(
                f"{path} is {encoding} text of over 1 GB. Convert it: iconv -f {encoding} -t utf-8"
            )
    while more := cursor.read(max(_CHUNK_BYTES, len(content))):
        content += more
        end = _end_of_rows(content) if len(more) >= _CHUNK_BYTES else 0
        # The first chunk must show the header and enough rows to judge the dialect by.
        if end and (
            cursor.position > len(content) or content.count(b"\n") > 40 or len(content) > MOST_ROW_BYTES
        ):
            yield content[:end]
            content = content[end:]
        elif len(content) > MOST_ROW_BYTES:
            start = cursor.position - len(content)
            raise InputError(f"{path}: the row at byte {start:,} is over 64 MB. Is a closing quote missing?")
    if content:
        yield content


def _is_narrow(encoding: str) -> bool:
    return (
        "\n".encode(encoding).endswith(b"\n") and len("aa".encode(encoding)) - len("a".encode(encoding)) == 1
    )


def _parse_quickly(text: str, dialect: Dialect) -> dict[str, Any] | None:
    """The columns, if the rows are plain enough for Arrow, which is faster and leaves other threads free."""
    if dialect.delimiter == " " or (dialect.uses_all and "" in dialect.names[1:]):
        return None
    place = {name: str(index) for index, name in enumerate(dialect.names)}
    kinds = {
        place[name]: pa.string() if name == dialect.label else pa.float64()
        for name in names_in(dialect.columns)
    }
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(content := text.encode()),
            pyarrow.csv.ReadOptions(
                use_threads=False,
                block_size=len(content) + 1,
                column_names=[*map(str, range(len(dialect.names)))],
            ),
            pyarrow.csv.ParseOptions(delimiter=dialect.delimiter, newlines_in_values=True),
            pyarrow.csv.ConvertOptions(
                column_types=kinds, include_columns=list(kinds), null_values=[], decimal_point=dialect.decimal
            ),
        )
    except pa.ArrowInvalid:
        return None
    values: dict[str, Any] = {name: table[place[name]].to_numpy() for name in names_in(dialect.columns)}
    if dialect.label:
        values[dialect.label] = labels = [label.strip() for label in values[dialect.label]]
        if any(label in _MISSING_LABELS or '"' in label for label in set(labels)):
            return None
    return (
        values if all(np.isfinite(values[name]).all() for name in values if name != dialect.label) else None
    )


def _cell_fault(cell: str, dialect: Dialect) -> str:
    if not cell:
        return "is empty. Fill it in or delete the row"
    if is_number(cell):
        return (
            f'holds "{cell}", but the decimal mark is "{dialect.decimal}". Mend it, or set data.csv.decimal'
        )
    return (
        f'holds "{cell[:60]}", which is not a number. Mend it, or list the input columns in data.x without it'
    )


def _parse_carefully(text: str, dialect: Dialect, path: str, lines_before: int) -> dict[str, Any]:
    names = dialect.names
    width = max(index for index, name in enumerate(names) if name) + 1
    place = {name: index for index, name in enumerate(names)}
    unnamed = [index for index in range(place[next(filter(None, names))], width) if not names[index]]
    values: dict[str, Any] = {name: [] for name in names_in(dialect.columns)}
    for line, row in rows_of(text, dialect.delimiter):
        where = f"{path}, line {lines_before + line}"
        fits = len(row) >= width and not any(row[width:])
        if row[:width] == names[:width] or (row[0].startswith("#") and not fits):
            continue
        if not fits:
            raise InputError(
                f"{where} has {len(row)} cells, but the header names {width} columns. "
                f"Mend or delete that line, or set data.csv.delimiter."
            )
        if dialect.uses_all and any(row[index] for index in unnamed):
            raise InputError(
                f"{where} has a value in a column without a name. Name it, or list the inputs in data.x."
            )
        for name, column in values.items():
            cell = row[place[name]]
            if name == dialect.label and cell in _MISSING_LABELS:
                raise InputError(
                    f'{where}: column "{name}" has no class ("{cell}"). Fill it in or delete the row.'
                )
            column.append(cell if name == dialect.label else parse_number(cell, dialect.decimal))
            if column[-1] is None:
                raise InputError(f'{where}: column "{name}" {_cell_fault(cell, dialect)}.')
    return {
        name: column if name == dialect.label else np.array(column, float) for name, column in values.items()
    }


def _parse(content: bytes, dialect: Dialect, path: str, lines_before: int) -> dict[str, Any]:
    text = decode(content, dialect.encoding)
    if lines_before == 0:
        text = "".join(io.StringIO(text, newline="").readlines()[dialect.header_lines :])
        lines_before = dialect.header_lines
    return _parse_quickly(text, dialect) or _parse_carefully(text, dialect, path, lines_before)


def _require_clean_end(content: bytes, dialect: Dialect, path: str, lines_before: int) -> None:
    """Two faults at the end of a file that would otherwise pass for data."""
    text = decode(content, dialect.encoding)
    if any(not cell[1] for cell in _QUOTED_CELL.finditer(text.encode())):
        raise InputError(f"{path}: a quote after line {lines_before} is never closed. Close or remove it.")
    for line, row in list(rows_of(text, dialect.delimiter))[-1:]:
        first = next(index for index, cell in enumerate(row) if cell)
        if _SUMMARY_ROW.fullmatch(row[first]) and text.count(row[first]) == 1:
            raise InputError(
                f'{path}, line {lines_before + line}: "{row[first]}" looks like a summary row. Delete it.'
            )


class CsvFile(FileSource):
    @staticmethod
    def probe(path: str, compression: str | None, selection: Selection) -> FileInfo:
        stream = open_stream(path, compression)
        encoding = selection.config.csv.encoding or encoding_of(Cursor(stream).read(512)) or "utf-8"
        starts, offsets, lines = [0], [0], [0]
        labels: set[str] = set()
        dialect = None
        for content in _chunks(stream, encoding, path):
            text = decode(content, encoding)
            dialect = dialect or sniff(text, encoding, path, selection)
            values = _parse(content, dialect, path, lines[-1])
            if dialect.label:
                labels.update(values[dialect.label])
                require_few_classes(labels, dialect.label, path)
            starts.append(starts[-1] + len(next(iter(values.values()))))
            offsets.append(offsets[-1] + len(content))
            lines.append(lines[-1] + text.count("\n") + text.count("\r") - text.count("\r\n"))
        assert dialect is not None
        _require_clean_end(content, dialect, path, lines[-2])
        one_row = {name: np.zeros(1, np.int32 if name == dialect.label else float) for name in values}
        fields = {
            key: field_of(row.shape[1:], row.dtype) for key, row in assemble(dialect.columns, one_row).items()
        }
        layout = {
            "dialect": dataclasses.asdict(dialect),
            "compression": compression,
            "edges": [starts, offsets, lines],
            "columns": dialect.columns,
        }
        chunks = sorted(set(starts) - {starts[-1]})
        return FileInfo(starts[-1], fields, chunks, bool(compression), sorted(labels), layout)

    def __init__(self, path: str, info: FileInfo, classes: Mapping[str, int]) -> None:
        super().__init__(path, info, classes)
        self._dialect = Dialect(**info.layout["dialect"])
        self._starts, self._offsets, self._lines = info.layout["edges"]
        assert isinstance(info.chunks, list)
        marks = [self._offsets[bisect.bisect_right(self._starts, start) - 1] for start in info.chunks[1:]]
        self._stream = open_stream(path, info.layout["compression"], marks=marks)

    def read(self, start: int, stop: int) -> Rows:
        first, last = bisect.bisect_right(self._starts, start) - 1, bisect.bisect_left(self._starts, stop)
        content = self._stream.read(
            self._offsets[first], self._offsets[last] - self._offsets[first]
        ).tobytes()
        values = _parse(content, self._dialect, self.path, self._lines[first])
        values = {
            name: column[start - self._starts[first] : stop - self._starts[first]]
            for name, column in values.items()
        }
        if label := self._dialect.label:
            values[label] = class_numbers(values[label], self.classes)
        return assemble(self.info.layout["columns"], values)
