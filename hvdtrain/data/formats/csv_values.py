"""The values of a text table's columns, with an error that names the line for each bad cell."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from hvdtrain.data.formats.csv_cells import Row, name_from, read_table, rows_of
from hvdtrain.data.formats.csv_dialect import Dialect
from hvdtrain.data.formats.csv_numbers import is_number, parse_integer, parse_number
from hvdtrain.errors import InputError

Values = dict[str, Any]  # By column: an array, or a list of class names.
_MISSING_LABELS = {"", "NA", "N/A", "#N/A", "NaN", "nan", "NULL", "null"}


def _plain_values(content: bytes, dialect: Dialect) -> Values | None:
    """If Arrow can convert every cell itself, which is faster and leaves other threads free."""
    if dialect.delimiter == " " or (dialect.uses_all and "" in dialect.names[1:]):
        return None
    place = {name: str(number) for number, name in enumerate(dialect.names)}
    kinds = {place[name]: dialect.integers.get(name, "float64") for name in dialect.used}
    if dialect.label:
        kinds[place[dialect.label]] = "binary"
    conversion = pyarrow.csv.ConvertOptions(
        column_types=kinds, include_columns=list(kinds), null_values=[], decimal_point=dialect.decimal
    )
    try:
        table = read_table(content, dialect.delimiter, len(dialect.names), conversion)
    except pa.ArrowInvalid:
        return None
    values: Values = {}
    for name in dialect.used:
        column = table[place[name]].to_numpy()
        if name == dialect.label:
            values[name] = [name_from(stored) for stored in column]
            is_plain = not any(label in _MISSING_LABELS or '"' in label for label in set(values[name]))
        else:
            values[name] = column
            is_plain = bool(np.isfinite(column).all())
        if not is_plain:
            return None
    return values


def _cell_fault(cell: str, name: str, dialect: Dialect) -> str:
    if not cell:
        return "is empty. Fill it in or delete the row"
    if is_number(cell):
        return (
            f'holds "{cell}", but the decimal mark is "{dialect.decimal}". Mend it, or set data.csv.decimal'
        )
    if name == dialect.target:
        remedy = "or list the names in data.classes if the column holds classes"
    else:
        remedy = "or list the input columns in data.x without it"
    return f'holds "{cell[:60]}", which is not a number. Mend it, {remedy}'


def _cell_value(row: Row, place: int, name: str, dialect: Dialect, where: str) -> str | float:
    if name == dialect.label:
        label = row.name(place)
        if label in _MISSING_LABELS:
            raise InputError(
                f'{where}: column "{name}" has no class ("{label}"). Fill it in or delete the row.'
            )
        return label
    parse = parse_integer if name in dialect.integers else parse_number
    value = parse(row.cells[place], dialect.decimal)
    if value is None:
        raise InputError(f'{where}: column "{name}" {_cell_fault(row.cells[place], name, dialect)}.')
    return value


def _values_by_cell(content: bytes, dialect: Dialect, path: str, lines_before: int) -> Values:
    """For what people and spreadsheets write: rows that are no samples, and numbers with decoration."""
    names = dialect.names
    named_places = [place for place, name in enumerate(names) if name]
    width = named_places[-1] + 1
    unnamed_places = [place for place in range(named_places[0], width) if not names[place]]
    place_of = {name: place for place, name in enumerate(names)}
    values: Values = {name: [] for name in dialect.used}
    for row in rows_of(content, dialect.delimiter):
        cells = row.cells
        where = f"{path}, line {lines_before + row.line}"
        fits = len(cells) >= width and not any(cells[width:])
        is_comment = cells[0].startswith("#") and not fits
        if is_comment or cells[:width] == names[:width]:
            continue
        if not fits:
            raise InputError(
                f"{where} has {len(cells)} cells, but the header names {width} columns. "
                f"Mend or delete that line, or set data.csv.delimiter."
            )
        if dialect.uses_all and any(cells[place] for place in unnamed_places):
            raise InputError(
                f"{where} has a value in a column without a name. Name it, or list the inputs in data.x."
            )
        for name, column in values.items():
            column.append(_cell_value(row, place_of[name], name, dialect, where))
    for name in values.keys() - {dialect.label}:
        values[name] = np.array(values[name], dialect.integers.get(name, "float64"))
    return values


def parse_values(content: bytes, dialect: Dialect, path: str, lines_before: int) -> Values:
    if lines_before == 0:
        content = b"".join(content.splitlines(keepends=True)[dialect.header_lines :])
        lines_before = dialect.header_lines
    return _plain_values(content, dialect) or _values_by_cell(content, dialect, path, lines_before)
