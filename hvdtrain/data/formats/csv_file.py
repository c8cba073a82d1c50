"""CSV and TSV tables. Every cell is checked once, when the file is indexed."""

import bisect
import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from hvdtrain.data.formats.csv_cells import rows_of
from hvdtrain.data.formats.csv_dialect import Dialect, sniff
from hvdtrain.data.formats.csv_text import (
    HEAD_BYTES,
    chunks_of,
    count_lines,
    has_open_quote,
    normalized,
    wide_encoding,
)
from hvdtrain.data.formats.csv_values import Values, parse_values
from hvdtrain.data.formats.info import FileInfo, FileSource, Probe
from hvdtrain.data.formats.streams import Cursor, Stream, open_stream
from hvdtrain.data.formats.tables import (
    LONGEST_IN_FLOAT,
    assemble,
    integer_dtype,
    long_integer_keys,
    number_labels,
    require_few_classes,
)
from hvdtrain.data.schema import Columns
from hvdtrain.data.selection import leaves
from hvdtrain.data.source import Rows, field_of
from hvdtrain.errors import InputError

_SUMMARY_ROW = re.compile(r"((grand|sub) ?)?(totals?|sum|average|mean):?", re.IGNORECASE)


@dataclass
class CsvLayout:
    dialect: Dialect
    encoding: str | None  # If it was given, or is UTF-16 or UTF-32.
    compression: str | None
    # Before each chunk, and in all: the samples, the bytes and the lines.
    starts: list[int] = field(default_factory=lambda: [0])
    offsets: list[int] = field(default_factory=lambda: [0])
    lines: list[int] = field(default_factory=lambda: [0])


@dataclass
class _Range:
    low: float = 0
    high: float = 0
    is_whole: bool = True

    def add(self, values: np.ndarray) -> None:
        self.is_whole = self.is_whole and bool((values == np.floor(values)).all())
        if self.is_whole:
            self.low = float(values.min(initial=self.low))
            self.high = float(values.max(initial=self.high))

    @property
    def is_long(self) -> bool:
        return self.is_whole and max(-self.low, self.high) > LONGEST_IN_FLOAT


def _require_clean_end(content: bytes, dialect: Dialect, path: str, lines_before: int) -> None:
    """Two faults at the end of a file that would otherwise pass for data."""
    if has_open_quote(content):
        raise InputError(f"{path}: a quote after line {lines_before} is never closed. Close or remove it.")
    if not _SUMMARY_ROW.search(content.decode("latin-1")):
        return
    for row in list(rows_of(content, dialect.delimiter))[-1:]:
        first = next(cell for cell in row.cells if cell)
        if _SUMMARY_ROW.fullmatch(first) and content.count(first.encode()) == 1:
            raise InputError(
                f'{path}, line {lines_before + row.line}: "{first}" looks like a summary row. Delete it.'
            )


def _are_integers(integers: dict[str, str], stream: Stream, layout: CsvLayout) -> bool:
    """Whether these columns are written as integers throughout, and not as in 1e20 or 3.0."""
    dialect = replace(layout.dialect, used=list(integers), label=None, integers=integers)
    try:
        for chunk, lines_before in zip(chunks_of(stream, layout.encoding), layout.lines, strict=False):
            parse_values(normalized(chunk, layout.encoding), dialect, stream.path, lines_before)
    except (InputError, OverflowError):
        return False
    return True


def _choose_integers(
    ranges: dict[str, _Range], columns: Columns, stream: Stream, layout: CsvLayout
) -> tuple[dict[str, str], list[str]]:
    """The columns to read as integers, since a float64 would round some; and the long ones among them."""
    integers: dict[str, str] = {}
    long_columns = []
    for group in map(leaves, columns.values()):
        long_names = [name for name in group if name in ranges and ranges[name].is_long]
        if not long_names:
            continue
        # If the whole matrix cannot be integers, the long columns are still worth a warning.
        for names in (group, long_names):
            own = [ranges[name] for name in names]
            dtype = integer_dtype(min(found.low for found in own), max(found.high for found in own))
            if dtype and _are_integers(dict.fromkeys(names, dtype), stream, layout):
                integers |= dict.fromkeys(names, dtype)
                long_columns += long_names
                break
    return integers, long_columns


def _one_row(dialect: Dialect) -> Values:
    dtypes = dict.fromkeys(dialect.used, "float64") | dialect.integers
    if dialect.label:
        dtypes[dialect.label] = "int32"
    return {name: np.zeros(1, dtype) for name, dtype in dtypes.items()}


class CsvFile(FileSource[CsvLayout]):
    layout_type = CsvLayout

    @staticmethod
    def probe(probe: Probe) -> FileInfo[CsvLayout]:
        path, selection = probe.path, probe.selection
        stream = open_stream(path, probe.compression)
        encoding = selection.config.csv.encoding or wide_encoding(Cursor(stream).read(HEAD_BYTES))
        chunks = chunks_of(stream, encoding)
        first_chunk = next(chunks, b"")
        dialect, findings = sniff(normalized(first_chunk, encoding), path, selection)
        columns = findings.columns
        layout = CsvLayout(dialect, encoding, probe.compression)

        labels: set[str] = set()
        ranges = {name: _Range() for name in dialect.used if name != dialect.label}
        for chunk in itertools.chain([first_chunk], chunks):
            content = normalized(chunk, encoding)
            values = parse_values(content, dialect, path, layout.lines[-1])
            if dialect.label:
                labels.update(values[dialect.label])
                require_few_classes(labels, dialect.label, path)
            for name, found in ranges.items():
                found.add(values[name])
            layout.starts.append(layout.starts[-1] + len(values[dialect.used[0]]))
            layout.offsets.append(layout.offsets[-1] + len(chunk))
            layout.lines.append(layout.lines[-1] + count_lines(content))
        _require_clean_end(content, dialect, path, layout.lines[-2])

        long_columns: list[str] = []
        if not selection.has_first_rules:
            dialect.integers, long_columns = _choose_integers(ranges, columns, stream, layout)
        length = layout.starts[-1]
        sample = assemble(columns, _one_row(dialect))
        info = FileInfo(
            length,
            {key: field_of(row.shape[1:], row.dtype) for key, row in sample.items()},
            layout,
            chunks=sorted(set(layout.starts) - {length}),
            is_compressed_stream=bool(probe.compression),
            labels=sorted(labels),
            columns=columns,
            proven=findings.proven,
            assumed=findings.assumed,
            warnings=findings.warnings,
        )
        info.long_integers = long_integer_keys(info, long_columns)
        return info

    def __init__(self, path: str, info: FileInfo[CsvLayout], class_numbers: Mapping[str, int]) -> None:
        super().__init__(path, info, class_numbers)
        assert isinstance(info.chunks, list)
        marks = [self.layout.offsets[self._chunk_of(start)] for start in info.chunks[1:]]
        self._stream = open_stream(path, self.layout.compression, marks=marks)
        self.streams = [self._stream]

    def _chunk_of(self, sample: int) -> int:
        return bisect.bisect_right(self.layout.starts, sample) - 1

    def read(self, start: int, stop: int) -> Rows:
        layout = self.layout
        first, last = self._chunk_of(start), self._chunk_of(stop - 1)
        content = self._stream.read_between(layout.offsets[first], layout.offsets[last + 1])
        values = parse_values(
            normalized(content, layout.encoding), layout.dialect, self.path, layout.lines[first]
        )
        wanted = slice(start - layout.starts[first], stop - layout.starts[first])
        values = {name: column[wanted] for name, column in values.items()}
        if label := layout.dialect.label:
            values[label] = number_labels(values[label], self.class_numbers)
        return assemble(self.info.columns, values)
