"""Working out how a text table is written: encoding, delimiter, header and decimal mark."""

import codecs
import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from hvdtrain.data.formats.csv_numbers import decimal_evidence, is_number
from hvdtrain.data.formats.tables import Columns, choose_columns, names_in
from hvdtrain.data.selection import Selection, leaves
from hvdtrain.errors import InputError

_DELIMITERS = ",;\t| "
_SAMPLE_ROWS = 200
_SAMPLE_CELLS = 20_000


@dataclass
class Dialect:
    encoding: str
    delimiter: str
    decimal: str
    header_lines: int  # Lines before the data.
    names: list[str]
    columns: Columns
    label: str | None  # The target column, if it holds class names.
    uses_all: bool  # Whether x is every other column.


def encoding_of(head: bytes) -> str | None:
    """The encoding that the first bytes show, or None if they are not text."""
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    for encoding, zeros, letters in (
        ("utf-16-le", head[1::2], head[::2]),
        ("utf-16-be", head[::2], head[1::2]),
    ):
        if zeros.count(0) > 0.8 * len(zeros) and 0 not in letters and len(head) > 8:
            return encoding
    return None if re.search(rb"[\x00-\x08\x0e-\x19]", head) else "utf-8"


def decode(content: bytes, encoding: str) -> str:
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError:
        text = content.decode("cp1252" if encoding == "utf-8" else encoding, errors="replace")
    return text.replace("\ufeff", "").rstrip("\x1a")


def rows_of(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not blank, with the number of its last line."""
    lines = io.StringIO(text, newline=None)
    stripped = (line.strip().replace("\t", " ") for line in lines) if delimiter == " " else lines
    reader = csv.reader(stripped, delimiter=delimiter, skipinitialspace=True)
    for row in reader:
        if any(cells := [cell.strip() for cell in row]):
            yield reader.line_num, cells


def _fit(text: str, delimiter: str) -> float:
    """How much the text looks like a table of numbers when cut at this delimiter."""
    try:
        rows = [
            row for _, row in islice(rows_of(text, delimiter), _SAMPLE_ROWS) if not row[0].startswith("#")
        ]
    except csv.Error:
        return 0
    width, count = Counter(len(row) for row in reversed(rows)).most_common(1)[0] if rows else (0, 0)
    if width < 2:
        return 0
    cells = [cell for row in rows if len(row) == width for cell in row[:50]]
    header_fits = any(len(row) == width and not all(map(is_number, row[:50])) for row in rows[:30])
    return (
        count * (0.1 + sum(map(is_number, cells)) / len(cells)) * (1 + header_fits) / (1 + (delimiter == " "))
    )


def _respelled(names: list[str], wanted: set[str]) -> list[str]:
    """A header in other capitals than the config's still means those columns."""
    absent = {name.casefold(): name for name in wanted - set(names)}
    return [name if name in wanted else absent.get(name.casefold(), name) for name in names]


def _header(rows: list[tuple[int, list[str]]], path: str, selection: Selection) -> tuple[int, list[str]]:
    config = selection.config
    if config.csv.columns:
        return config.csv.header_line or 0, config.csv.columns
    # np.savetxt writes its header as a comment.
    rows = [(line, row[1:] if row[0] == "#" else [row[0].removeprefix("# "), *row[1:]]) for line, row in rows]
    if config.csv.header_line:
        candidates = [found for found in rows if found[0] == config.csv.header_line]
    else:
        named = {*leaves(config.x), *(leaves(config.y) if selection.targets else ())} or {"y"}
        filled = Counter(sum(map(bool, row)) for _, row in reversed(rows)).most_common(1)[0][0]
        wide = [found for found in rows if sum(map(bool, found[1])) >= max(filled - 1, min(filled, 2))]
        candidates = [found for found in wide if named <= set(_respelled(found[1], named))]
        candidates = candidates or [
            found for found in wide[:1] if not all(map(is_number, filter(None, found[1])))
        ]
    if not candidates:
        raise InputError(
            f"{path}: found no line of column names. Give its number as data.csv.header_line, or, if there "
            "is none, the names as data.csv.columns."
        )
    return candidates[0]


def _decimal(cells: list[str], delimiter: str, path: str) -> str:
    proven, ambiguous = decimal_evidence(cells)
    if proven is None and ambiguous is not None and ("," in ambiguous or delimiter == ";"):
        raise InputError(
            f'{path}: "{ambiguous}" could hold a decimal mark or a thousands mark. '
            f'Set data.csv.decimal to "." or ",".'
        )
    return proven or "."


def sniff(text: str, encoding: str, path: str, selection: Selection) -> Dialect:
    """`text` is the start of the file, in whole lines."""
    config = selection.config
    declared = re.match(r'"?sep=(.)"?\s*$', text[:12].splitlines()[0] if text else "")
    delimiter = config.csv.delimiter or (
        declared[1] if declared else max(_DELIMITERS, key=lambda d: _fit(text, d))
    )
    rows = list(islice(rows_of(text, delimiter), bool(declared), 5000))
    if not rows:
        raise InputError(f"{path} has no rows.")
    header_lines, names = _header(rows, path, selection)
    # A first column without a name is the row index that pandas and R write.
    names = ["" if name == "Unnamed: 0" else name for name in names]
    names = _respelled(names, {*leaves(config.x), *leaves(config.y or "y"), *leaves(config.weight)})
    columns = choose_columns([name for name in names if name], path, selection)
    body = [row for line, row in rows if line > header_lines and row != names]
    body = body[: max(_SAMPLE_CELLS // len(names), 20)]
    place = {name: index for index, name in enumerate(names)}
    cells = {name: [row[place[name]] for row in body if place[name] < len(row)] for name in names_in(columns)}
    target = columns.get("y")
    is_label = isinstance(target, str) and (config.classes or not any(map(is_number, cells[target])))
    label = str(target) if is_label else None
    numeric = [cell for name in cells if name != label for cell in cells[name]]
    decimal = config.csv.decimal or _decimal(numeric, delimiter, path)
    return Dialect(encoding, delimiter, decimal, header_lines, names, columns, label, config.x is None)
