"""Numbers as people and spreadsheets write them."""

import math
import re
from collections.abc import Iterable

_WORDS = {"true": 1.0, "false": 0.0}
_DECORATION = re.compile(r"^[='\"]+|\"$|[$€£¥]")
_GROUP_MARKS = " '\xa0\u202f\u2009\u2019"


def _pattern(decimal: str, group: str) -> re.Pattern[str]:
    mark = f"[{group}{_GROUP_MARKS}]"
    whole = rf"(?:[1-9]\d{{0,2}}(?:{mark}\d{{3}})+|[1-9]\d?(?:{mark}\d\d)+{mark}\d{{3}}|\d+)"
    return re.compile(rf"[-+]?(?:{whole}(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eEdD][-+]?\d+)?")


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}
_TO_PYTHON = {
    decimal: str.maketrans({decimal: ".", "d": "e", "D": "e"} | dict.fromkeys(group + _GROUP_MARKS))
    for decimal, group in (".,", ",.")
}


def parse_number(cell: str, decimal: str) -> float | None:
    """The cell's value, or None if it is not a finite number with that decimal mark."""
    text = _DECORATION.sub("", cell.strip()).strip().replace("\u2212", "-")
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    divisor = 1
    if text.startswith("(") and text.endswith(")"):
        text, divisor = text[1:-1].strip(), -1
    if text.endswith("%"):
        text, divisor = text[:-1].strip(), divisor * 100
    if not _PATTERNS[decimal].fullmatch(text):
        return None
    value = float(text.translate(_TO_PYTHON[decimal])) / divisor
    return value if math.isfinite(value) else None


def is_number(cell: str) -> bool:
    return parse_number(cell, ".") is not None or parse_number(cell, ",") is not None


def decimal_evidence(cells: Iterable[str]) -> tuple[str | None, str | None]:
    """The decimal mark that most cells prove, if any; and a cell that can be read both ways, if any."""
    votes, ambiguous = {".": 0, ",": 0}, None
    for cell in cells:
        point, comma = parse_number(cell, "."), parse_number(cell, ",")
        if (point is None) != (comma is None):
            votes["," if point is None else "."] += 1
        elif point != comma:
            ambiguous = ambiguous or cell
    return (max(votes, key=votes.__getitem__) if any(votes.values()) else None), ambiguous
