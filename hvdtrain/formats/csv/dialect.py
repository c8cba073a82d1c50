"""Working out how a text table is written: delimiter, header and decimal mark."""

import bisect
import itertools
import re
from collections import Counter
from dataclasses import dataclass, field

from hvdtrain.errors import InputError
from hvdtrain.formats.csv.cells import Row, first_rows
from hvdtrain.formats.csv.missing_markers import NO_WORD, is_missing_number
from hvdtrain.formats.csv.numbers import decimal_evidence, is_number
from hvdtrain.formats.schema import Columns
from hvdtrain.formats.selection import Selection, leaves
from hvdtrain.formats.tables.table_file import choose_columns, used_columns, words_in

_DELIMITERS = ",;\t| "
_DECLARED_DELIMITER = re.compile(rb'"?sep=([ -~\t])"?[ \t]*(\r|\n|$)')  # Excel's first line.
# These limit how much of the table is looked at.
_DELIMITER_ROWS, _DELIMITER_BYTES, _FEWEST_ROWS, _HEADER_ROWS = 200, 8192, 4, 30
_SAMPLE_ROWS, _SAMPLE_CELLS = 5000, 20_000
_HEADER_ADVICE = (
    "If it has no line of column names, list them in data.csv.columns. If it has one, give its number as "
    "data.csv.header_line."
)


@dataclass
class Dialect:
    delimiter: str
    decimal: str
    header_lines: int  # So many lines come before the data.
    names: list[str]  # Every column has an entry, which is "" if it has no name.
    used: list[str]
    target: str | None  # It is None unless a single column is the target.
    label: str | None  # The target, if it holds class names.
    uses_all: bool  # Whether x is every other column.
    integers: dict[str, str] = field(default_factory=dict)  # Columns not read as float64, with their dtypes.
    words: list[str] = field(default_factory=list)  # These used columns stay text.
    texts: list[str] = field(default_factory=list)  # In these of the `words`, an empty cell is a value.
    allows_missing: bool = False
    marker_classes: list[str] = field(default_factory=list)  # data.classes lists these markers, such as "?".
    header: list[str] = field(default_factory=list)  # This keeps the file's capitals.

    @property
    def numeric(self) -> list[str]:
        return [name for name in self.used if name != self.label and name not in self.words]


@dataclass
class Conclusions:
    """Holds what sniffing found out, for the FileInfo's fields of the same names."""

    columns: Columns
    proven: dict[str, str] = field(default_factory=dict)
    assumed: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)


def _most_common(counts: list[int]) -> int:
    """Returns the commonest count. Of two that are equally common the later wins, since titles come first."""
    return Counter(reversed(counts)).most_common(1)[0][0]


def _named_columns(selection: Selection) -> set[str]:
    """Returns the names of the columns that the file must have."""
    config = selection.config
    words = set(config.word_columns) - set(leaves(config.y or "y"))
    return set(leaves([config.x, config.y if selection.targets else None])) | words or {"y"}


def _rows_like_header(content: bytes, delimiter: str, selection: Selection) -> float:
    """Returns the share of rows as wide as the header, which shows a table where numbers do not."""
    rows = first_rows(content, delimiter, _DELIMITER_ROWS)
    if given := selection.config.csv.columns:
        width = len(given)
    else:
        named = _named_columns(selection)
        headers = (row for row in rows if named <= set(_respelled(_as_names(row), named)))
        width = next((len(row.cells) for row in headers), 0)
    return sum(len(row.cells) == width for row in rows) / max(1, len(rows))


def _sniffed(content: bytes) -> str:
    import clevercsv  # Commands that read no table start sooner without it.

    lines = content.splitlines(keepends=True)[:_DELIMITER_ROWS]
    count = max(bisect.bisect(list(itertools.accumulate(map(len, lines))), _DELIMITER_BYTES), _FEWEST_ROWS)
    sample = b"".join(lines[:count]).decode(errors="replace")
    found = clevercsv.Sniffer().sniff(sample, delimiters=list(_DELIMITERS))
    return (found and found.delimiter) or ","


def _guessed_delimiter(content: bytes, selection: Selection) -> str:
    sniffed = _sniffed(content)
    if not selection.config.word_columns:
        return sniffed
    # The library fails five of our tests on tables of sentences, which it cuts at their spaces or commas.
    return max(sniffed + _DELIMITERS, key=lambda candidate: _rows_like_header(content, candidate, selection))


def delimiter_of(content: bytes, selection: Selection) -> str:
    """Returns the delimiter that the config or the file states, or else the likeliest one."""
    if given := selection.config.csv.delimiter:
        return given
    declared = _DECLARED_DELIMITER.match(content)
    return declared[1].decode() if declared else _guessed_delimiter(content, selection)


def _sample_rows(content: bytes, delimiter: str, path: str) -> list[Row]:
    rows = first_rows(content, delimiter, _SAMPLE_ROWS)[1 if _DECLARED_DELIMITER.match(content) else 0 :]
    if not rows:
        raise InputError(f"{path} has no rows.")
    return rows


def _respelled(names: list[str], wanted: set[str]) -> list[str]:
    """Returns the header's names, spelled as in the config where they differ only in capitals."""
    absent = {name.casefold(): name for name in wanted - set(names)}
    return [name if name in wanted else absent.get(name.casefold(), name) for name in names]


def _as_names(row: Row) -> list[str]:
    names = row.cells
    # np.savetxt writes its header as a comment.
    return names[1:] if names[0] == "#" else [names[0].removeprefix("# "), *names[1:]]


def _filled(cells: list[str]) -> list[str]:
    return [cell for cell in cells if cell and cell != "#"]


def _find_header(rows: list[Row], named: set[str], selection: Selection) -> Row | None:
    """Returns the first full row that has all the `named` columns, or else the first full row of words."""
    config = selection.config
    if config.csv.header_line:
        return next((row for row in rows if row.line == config.csv.header_line), None)
    usual = _most_common([len(_filled(row.cells)) for row in rows])
    # Titles fill fewer cells, and a header may leave one empty.
    wide = [row for row in rows if len(_filled(row.cells)) >= max(usual - 1, min(usual, 2))]
    for row in wide:
        if named and named <= set(_respelled(_as_names(row), named)):
            return row
    if wide and not all(map(is_number, _filled(_as_names(wide[0])))):
        return wide[0]
    return None


def _header(rows: list[Row], named: set[str], path: str, selection: Selection) -> tuple[int, list[str]]:
    """Returns the number of the header's line, and the columns' names."""
    config = selection.config
    if config.csv.columns:
        line, names = config.csv.header_line or 0, config.csv.columns
    elif header := _find_header(rows, named, selection):
        line, names = header.line, _as_names(header)
    else:
        raise InputError(f"{path}: found no line of column names. {_HEADER_ADVICE}")
    # A first column without a name is the row index that pandas and R write.
    names = ["" if name == "Unnamed: 0" else name for name in names]
    groups = None if config.split_by == "file" else config.split_by
    wanted = [config.x, config.y or "y", config.weight, config.word_columns, config.paths, groups]
    return line, _respelled(names, set(leaves(wanted)))


def _looks_like_data(names: list[str], selection: Selection) -> bool:
    settings = selection.config.csv
    return not settings.columns and not settings.header_line and any(map(is_number, names))


def _decimal(cells: list[str], delimiter: str, path: str, conclusions: Conclusions) -> str:
    proven, ambiguous = decimal_evidence(cells)
    if proven is None and ambiguous is not None and ("," in ambiguous or delimiter == ";"):
        raise InputError(
            f'{path}: "{ambiguous}" could hold a decimal mark or a thousands mark. '
            f'Set data.csv.decimal to "." or ",".'
        )
    if proven:
        conclusions.proven["data.csv.decimal"] = proven
    elif ambiguous:
        conclusions.assumed["data.csv.decimal"] = "."
    return proven or "."


def _holds_classes(target: str, cells: list[str], selection: Selection) -> bool:
    config = selection.config
    if config.classes or selection.text_targets or target in config.categorical:
        return True
    if config.handles_missing and all(map(is_missing_number, cells)):
        return False
    return not any(map(is_number, cells))


def column_names(content: bytes, path: str, selection: Selection) -> list[str]:
    """Returns the names in the header, for a caller that does not know yet which columns it wants."""
    rows = _sample_rows(content, delimiter_of(content, selection), path)
    line, names = _header(rows, set(), path, selection)
    if _looks_like_data(names, selection):
        raise InputError(f"No column names in {path}. Line {line} looks like data. {_HEADER_ADVICE}")
    return [name for name in names if name]


def sniff(content: bytes, path: str, selection: Selection) -> tuple[Dialect, Conclusions]:
    """Works out how a table is written from `content`, which is the start of the file in whole rows."""
    config = selection.config
    delimiter = delimiter_of(content, selection)
    rows = _sample_rows(content, delimiter, path)
    header_line, names = _header(rows, _named_columns(selection), path, selection)
    try:
        columns = choose_columns([name for name in names if name], path, selection)
    except InputError as error:
        if _looks_like_data(names, selection):
            raise InputError(f"{error} Line {header_line} looks like data. {_HEADER_ADVICE}") from None
        raise
    used = used_columns(columns)

    body = [row.cells for row in rows if row.line > header_line and row.cells != names]
    body = body[: max(_SAMPLE_CELLS // len(names), 20)]
    place = {name: number for number, name in enumerate(names)}
    cells = {name: [row[place[name]] for row in body if place[name] < len(row)] for name in used}
    y = columns.get("y")
    target = y if isinstance(y, str) else None
    label = target if target and _holds_classes(target, cells[target], selection) else None
    words = words_in(columns)
    numeric = [cell for name in used if name != label and name not in words for cell in cells[name]]
    conclusions = Conclusions(columns)
    decimal = config.csv.decimal or _decimal(numeric, delimiter, path, conclusions)
    is_guessed = config.x is None and config.csv.header_line is None and config.csv.columns is None
    if is_guessed and _looks_like_data(used, selection) and _repeats_a_column(names, body):
        conclusions.faults.append(
            f"line {header_line} should hold column names, but looks like data. {_HEADER_ADVICE}"
        )
    dialect = Dialect(delimiter, decimal, header_line, names, used, target, label, uses_all=config.x is None)
    dialect.words = words
    dialect.texts = [name for name in words if name in config.text]
    dialect.allows_missing = config.handles_missing
    dialect.marker_classes = sorted(NO_WORD.intersection(config.classes or []))
    dialect.header = next((row.cells for row in rows if row.line == header_line), [])
    return dialect, conclusions


def _repeats_a_column(names: list[str], body: list[list[str]]) -> bool:
    """Returns whether a word of the header comes again below it, which shows it to be a class.

    Numbers in the header prove nothing, since they may name columns, as wavelengths do.
    """
    words = [(place, name) for place, name in enumerate(names) if name and not is_number(name)]
    return any(row[place : place + 1] == [word] for place, word in words for row in body)
