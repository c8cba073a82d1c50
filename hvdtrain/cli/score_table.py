"""The table of `evaluate`, as text for a terminal."""

from typing import Any

from hvdtrain.runs.report.wording import aligned_lines

_MOST_ROWS = 40


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    return "" if value is None else "".join(letter if letter.isprintable() else " " for letter in str(value))


def table_text(table: list[dict[str, Any]]) -> str:
    rows = [list(table[0]), *([_cell(value) for value in row.values()] for row in table[:_MOST_ROWS])]
    lines = aligned_lines(rows)
    if len(table) > _MOST_ROWS:
        lines.append(f"... and {len(table) - _MOST_ROWS:,} more rows. To get them all, add -o scores.csv.")
    return "\n".join(lines)
