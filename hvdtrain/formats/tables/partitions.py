"""Hive partitions: a folder such as year=2020 gives each table in it a column."""

import math
import re
from urllib.parse import unquote

Value = str | int | float | None
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"
_BOOLEANS = {"true": 1, "false": 0}
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)


def partitions_of(path: str) -> dict[str, str | None]:
    """From the folders right above the file, outermost first."""
    found: dict[str, str | None] = {}
    for folder in reversed(path.split("/")[:-1]):
        name, equals, value = folder.partition("=")
        if not (name and equals):
            break
        found.setdefault(unquote(name), None if value in (_NO_VALUE, "") else unquote(value))
    return dict(reversed(found.items()))


def as_number(text: str | None) -> Value:
    """The text itself, if it is no number."""
    if text is None or not _NUMBER.fullmatch(text):
        return _BOOLEANS.get(text.lower(), text) if text else None
    if text.lstrip("+-").isdecimal() and abs(int(text)) < 2**63:
        return int(text)
    return float(text) if math.isfinite(float(text)) else text
