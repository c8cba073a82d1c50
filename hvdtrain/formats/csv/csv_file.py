"""CSV and TSV tables. Every cell is checked once, when the file is indexed."""

import bisect
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import numpy as np

from hvdtrain.errors import InputError
from hvdtrain.formats.csv.cells import rows_of
from hvdtrain.formats.csv.chunks import as_utf8, chunks_of, count_lines
from hvdtrain.formats.csv.column_values import Values, parse_values
from hvdtrain.formats.csv.dialect import Conclusions, Dialect, column_names, delimiter_of, sniff
from hvdtrain.formats.csv.missing_markers import NO_WORD
from hvdtrain.formats.csv.quotes import (
    has_open_quote,
    quoted_cell,
    quotes_are_text,
    runaway_quote,
    with_quotes_escaped,
)
from hvdtrain.formats.info import FileInfo, FileSource, Inventory, Probe
from hvdtrain.formats.schema import Columns
from hvdtrain.formats.selection import WORDS, leaves
from hvdtrain.formats.source import TEXT, Field, Rows, as_objects, field_of
from hvdtrain.formats.storage.streams import Stream, open_stream
from hvdtrain.formats.tables.table_file import (
    LONGEST_IN_FLOAT,
    assemble,
    integer_dtype,
    long_integer_keys,
    mean_bytes,
    number_labels,
    require_few_classes,
)
from hvdtrain.text import Charset, find_charset

_SUMMARY_ROW = re.compile(r"((grand|sub) ?)?(totals?|sum|average|mean):?", re.IGNORECASE)
_ENCODING_REMEDY = "Name the encoding in data.csv.encoding, or save the file as UTF-8"


@dataclass
class CsvLayout:
    dialect: Dialect
    encoding: str
    compression: str | None
    quotes_are_text: bool = False
    # These count the samples, the bytes and the lines before each chunk, and last in the whole file.
    starts: list[int] = field(default_factory=lambda: [0])
    offsets: list[int] = field(default_factory=lambda: [0])
    lines: list[int] = field(default_factory=lambda: [0])

    def chunks(self, stream: Stream) -> Iterator[bytes]:
        quoted = None if self.quotes_are_text else quoted_cell(self.dialect.delimiter)
        return chunks_of(stream, self.encoding, quoted)

    def content(self, stored: bytes, path: str, lines_before: int) -> bytes:
        content = as_utf8(stored, self.encoding, path, lines_before)
        return with_quotes_escaped(content) if self.quotes_are_text else content


@dataclass
class _Range:
    low: float = 0
    high: float = 0
    is_whole: bool = True
    has_gaps: bool = False

    def add(self, values: np.ndarray) -> None:
        if (gaps := np.isnan(values)).any():
            self.has_gaps = True
            values = values[~gaps]
        self.is_whole = self.is_whole and bool((values == np.floor(values)).all())
        if self.is_whole:
            self.low = float(values.min(initial=self.low))
            self.high = float(values.max(initial=self.high))

    @property
    def is_long(self) -> bool:
        return self.is_whole and max(-self.low, self.high) > LONGEST_IN_FLOAT


def _require_clean_end(content: bytes, dialect: Dialect, path: str, lines_before: int) -> None:
    """Refuses a file that ends in an open quote or a summary row, which would otherwise pass for data."""
    if has_open_quote(content, dialect.delimiter):
        raise InputError(f"{path}: a quote after line {lines_before} is never closed. Close or remove it.")
    if not _SUMMARY_ROW.search(content.decode()):
        return
    for row in list(rows_of(content, dialect.delimiter))[-1:]:
        first = next(cell for cell in row.cells if cell)
        if _SUMMARY_ROW.fullmatch(first) and content.count(first.encode()) == 1:
            raise InputError(
                f'{path}, line {lines_before + row.line}: "{first}" looks like a summary row. Delete it.'
            )


def _require_closed_quotes(content: bytes, dialect: Dialect, path: str, lines_before: int) -> None:
    """Refuses a stray quote that joins rows, which would pass for one row where cells are text."""
    if dialect.words and (start := runaway_quote(content, dialect.delimiter)) is not None:
        raise InputError(
            f"{path}, line {lines_before + count_lines(content[:start]) + 1}: a quote opens a cell that runs "
            'into the next rows. Close it, and write a quote inside a cell as "".'
        )


def _are_integers(integers: dict[str, str], stream: Stream, layout: CsvLayout) -> bool:
    """Returns whether these columns are written as integers throughout, and not as in 1e20 or 3.0."""
    dialect = replace(layout.dialect, used=list(integers), label=None, words=[], integers=integers)
    try:
        for chunk, lines_before in zip(layout.chunks(stream), layout.lines, strict=False):
            parse_values(layout.content(chunk, stream.path, lines_before), dialect, stream.path, lines_before)
    except (InputError, OverflowError):
        return False
    return True


def _choose_integers(
    ranges: dict[str, _Range], columns: Columns, stream: Stream, layout: CsvLayout
) -> tuple[dict[str, str], list[str]]:
    """Returns the dtypes of the columns to read as integers, and the columns that hold long integers.

    A float64 would round those long integers.
    """
    integers: dict[str, str] = {}
    long_columns = []
    for group in map(leaves, columns.values()):
        long_names = [name for name in group if name in ranges and ranges[name].is_long]
        if not long_names:
            continue
        # If the whole matrix cannot be integers, the long columns must still be noticed.
        for names in (group, long_names):
            own = [ranges[name] for name in names]
            dtype = integer_dtype(min(found.low for found in own), max(found.high for found in own))
            if dtype and _are_integers(dict.fromkeys(names, dtype), stream, layout):
                if not any(ranges[name].has_gaps for name in names):
                    integers |= dict.fromkeys(names, dtype)
                long_columns += long_names
                break
    return integers, long_columns


def _fields(columns: Columns, dialect: Dialect) -> dict[str, Field]:
    dtypes = dict.fromkeys(dialect.used, "float64") | dialect.integers
    if dialect.label:
        dtypes[dialect.label] = "int32"
    sample = assemble(columns, {name: np.zeros(1, dtype) for name, dtype in dtypes.items()})
    return {
        key: Field((), TEXT) if key.startswith(WORDS) else field_of(row.shape[1:], row.dtype)
        for key, row in sample.items()
    }


def _lines_in_utf8(stream: Stream, encoding: str) -> Iterator[bytes]:
    """Yields the file in pieces of whole lines."""
    lines_before = 0
    for chunk in chunks_of(stream, encoding):
        content = as_utf8(chunk, encoding, stream.path, lines_before)
        yield content
        lines_before += count_lines(content)


@contextmanager
def _doubting_the_encoding(head: bytes, encoding: str) -> Iterator[None]:
    """Adds to an error that the encoding may be its cause, unless that is certain to be right."""
    try:
        yield
    except InputError as error:
        if head.isascii() or encoding.startswith("utf"):
            raise
        raise InputError(f"{error} If its text looks garbled: {_ENCODING_REMEDY}.") from None


def _text_in(values: Values, dialect: Dialect) -> Iterator[str]:
    """Yields the text that reaches the model or the run's records."""
    yield from dialect.used if dialect.uses_all else ()
    for column in values.values():
        yield from filter(None, column) if isinstance(column, list) else ()


def _marker_warnings(values: Values, dialect: Dialect) -> list[str]:
    return [
        f'"{marker}" in column "{name}" is read as a category. If it marks a missing value, set data.missing.'
        for name in dialect.words
        if name not in dialect.texts
        for marker in sorted(NO_WORD.intersection(values[name]))
    ]


class CsvFile(FileSource[CsvLayout]):
    layout_type = CsvLayout
    choose_integers = staticmethod(_choose_integers)

    @classmethod
    def charset_of(cls, stream: Stream, probe: Probe) -> Charset:
        if given := probe.selection.config.csv.encoding:
            return Charset(given)
        return find_charset(chunks_of(stream, "utf-8"))

    @classmethod
    def has_quotes_as_text(cls, stream: Stream, encoding: str) -> bool:
        return quotes_are_text(_lines_in_utf8(stream, encoding))

    @classmethod
    def _head(cls, stream: Stream, encoding: str, probe: Probe) -> tuple[bytes, bool]:
        """Returns the start of the file as the parser needs it, and whether the file's quotes are text."""
        head = next(_lines_in_utf8(stream, encoding), b"")
        if probe.selection.config.csv.delimiter in (None, "\t") and cls.has_quotes_as_text(stream, encoding):
            escaped = with_quotes_escaped(head)
            if delimiter_of(escaped, probe.selection) == "\t":
                return escaped, True
        return head, False

    @classmethod
    def layout_of(cls, stream: Stream, encoding: str, probe: Probe) -> tuple[CsvLayout, Conclusions]:
        head, has_quotes_as_text = cls._head(stream, encoding, probe)
        with _doubting_the_encoding(head, encoding):
            dialect, conclusions = sniff(head, probe.path, probe.selection)
        return CsvLayout(dialect, encoding, probe.compression, has_quotes_as_text), conclusions

    @classmethod
    def inventory(cls, probe: Probe) -> Inventory:
        stream = open_stream(probe.path, probe.compression)
        encoding = cls.charset_of(stream, probe).name
        head, _ = cls._head(stream, encoding, probe)
        with _doubting_the_encoding(head, encoding):
            return Inventory(column_names(head, probe.path, probe.selection), is_plain_table=True)

    @classmethod
    def probe(cls, probe: Probe) -> FileInfo[CsvLayout]:
        path = probe.path
        stream = open_stream(path, probe.compression)
        charset = cls.charset_of(stream, probe)
        layout, conclusions = cls.layout_of(stream, charset.name, probe)
        dialect, columns = layout.dialect, conclusions.columns

        labels: set[str] = set()
        ranges = {name: _Range() for name in dialect.numeric}
        word_bytes = 0
        encoding_remark = None
        for chunk in layout.chunks(stream):
            content = layout.content(chunk, path, layout.lines[-1])
            _require_closed_quotes(content, dialect, path, layout.lines[-1])
            values = parse_values(content, dialect, path, layout.lines[-1])
            if dialect.label:
                labels.update(filter(None, values[dialect.label]))
                require_few_classes(labels, dialect.label, path)
            if charset.is_guessed:
                remark = charset.check_guess(_text_in(values, dialect), path, _ENCODING_REMEDY)
                encoding_remark = encoding_remark or remark
            for name, found in ranges.items():
                found.add(values[name])
            word_bytes += sum(len(word) for name in dialect.words for word in values[name] if word)
            conclusions.warnings = list(
                dict.fromkeys(conclusions.warnings + _marker_warnings(values, dialect))
            )
            layout.starts.append(layout.starts[-1] + len(values[dialect.used[0]]))
            layout.offsets.append(layout.offsets[-1] + len(chunk))
            layout.lines.append(layout.lines[-1] + count_lines(content))
        _require_clean_end(content, dialect, path, layout.lines[-2])

        dialect.integers, long_columns = cls.choose_integers(ranges, columns, stream, layout)
        length = layout.starts[-1]
        fields = _fields(columns, dialect)
        info = FileInfo(
            length,
            fields,
            layout,
            chunks=sorted(set(layout.starts) - {length}),
            is_compressed_stream=bool(probe.compression),
            labels=sorted(labels),
            columns=columns,
            proven=conclusions.proven,
            assumed=conclusions.assumed,
            warnings=conclusions.warnings + ([encoding_remark] if encoding_remark else []),
            faults=conclusions.faults,
            mean_bytes=mean_bytes(fields, word_bytes, length),
            encoding=charset.name,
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
        content = layout.content(content, self.path, layout.lines[first])
        values = parse_values(content, layout.dialect, self.path, layout.lines[first])
        wanted = slice(start - layout.starts[first], stop - layout.starts[first])
        values = {name: column[wanted] for name, column in values.items()}
        if label := layout.dialect.label:
            values[label] = number_labels(values[label], self.class_numbers)
        values |= {name: as_objects(values[name]) for name in layout.dialect.words}
        return assemble(self.info.columns, values)
