"""Chooses a table's target and inputs from the values in its columns."""

import re
from typing import Literal

import numpy as np

from hvdtrain.cli.starter.draft import Draft, listed
from hvdtrain.cli.starter.usual_names import TARGET_WORDS, first_named
from hvdtrain.cluster.ranks import Ranks
from hvdtrain.data.files.from_files import open_files
from hvdtrain.errors import InputError
from hvdtrain.formats.csv.missing_markers import is_missing_number
from hvdtrain.formats.csv.numbers import is_number, parse_integer
from hvdtrain.formats.info import missing
from hvdtrain.formats.selection import WORDS, leaves

# The config gives a column's kind as the reason why it is left out.
Kind = Literal["numbers", "categories", "text", "an id", "one value", "mostly empty", "too many names"]

VOCABULARY = 10_000
_MOST_CELLS = 1_000_000
_MOST_CATEGORIES = 100
_MOST_NUMBERED_CLASSES = 20
_WORDS_IN_A_TEXT = 6
_FEWEST_GROUPS = 20
_ID = re.compile(r"(?i:(.*[_ ])?(id|index))|.*[a-z]I[dD]")


def _cells(names: list[str], data: Draft) -> dict[str, list[str]]:
    """Returns the cells that are not missing, from rows all over the files."""
    selection = data.selection(targets=False, x=names, y=None, text=names, categorical=[])
    table = open_files(data.values["train"], "data.train", selection, Ranks())
    rows = table.gather(np.arange(0, len(table), 1 + len(table) * len(names) // _MOST_CELLS))
    return {
        name: [cell for cell in rows[WORDS + name] if cell and not is_missing_number(cell)] for name in names
    }


def _kind(name: str, cells: list[str], rows: int) -> Kind:
    distinct = set(cells)
    if len(cells) < rows / 2:
        return "mostly empty"
    if len(distinct) < 2:
        return "one value"
    if _ID.fullmatch(name):
        return "an id"
    if all(map(is_number, distinct)):
        return "numbers"
    if len(distinct) <= min(_MOST_CATEGORIES, len(cells) / 2):
        return "categories"
    return "text" if np.mean([len(cell.split()) for cell in cells]) >= _WORDS_IN_A_TEXT else "too many names"


def _comment_on_inputs(unused: dict[str, Kind]) -> str:
    by_kind = {kind: [name for name in unused if unused[name] == kind] for kind in unused.values()}
    reasons = ", ".join(f"{listed(names)} ({kind})" for kind, names in by_kind.items())
    return f"the inputs; left out: {reasons}" if unused else "the inputs"


def _suggest_uses_of_ids(ids: dict[str, list[str]], rows: int, data: Draft) -> None:
    """Puts an id beside the predictions, and holds out whole groups by an id that repeats."""
    unique = [name for name, cells in ids.items() if len(set(cells)) == len(cells)]
    groups = [name for name, cells in ids.items() if _FEWEST_GROUPS <= len(set(cells)) < len(cells) == rows]
    if unique or groups:
        data.suggest("id", [*unique, *groups][0], "predict writes it beside each answer")
    if groups and "valid" not in data.values:
        data.suggest("split_by", groups[0], "rows that share it are held out together")


def _holds_classes(cells: list[str]) -> bool:
    distinct = set(cells)
    are_whole = all(parse_integer(cell, ".") is not None for cell in distinct)
    are_few = len(distinct) <= min(_MOST_NUMBERED_CLASSES, len(cells) / 5)
    return len(distinct) == 2 or (are_whole and are_few) or not all(map(is_number, distinct))


def choose_columns(path: str, names: list[str], data: Draft) -> None:
    cells = _cells(names, data)
    rows = max(map(len, cells.values()))
    kinds = {name: _kind(name, own, rows) for name, own in cells.items()}
    if named := first_named(cells, TARGET_WORDS) or data.values.get("y"):
        data.suggest("y", named, "the column to predict")
    else:
        filled = [name for name in cells if kinds[name] != "mostly empty"]
        data.suggest("y", filled[-1], "the column to predict; the last one is a guess")
    targets = leaves(data.values["y"])
    for name in [*targets, *leaves(data.values.get("x"))]:
        if name not in cells:
            raise missing("y" if name in targets else "x", "column", name, path, cells)

    others = [name for name in cells if name not in [*targets, data.values.get("split_by")]]
    ids, texts = ([name for name in others if kinds[name] == kind] for kind in ("an id", "text"))
    inputs = leaves(data.values.get("x")) or texts[:1]
    inputs = inputs or [name for name in others if kinds[name] in ("numbers", "categories")]
    if not inputs:
        raise InputError(f"{path} has no column of numbers, categories or text besides {listed(targets)}.")
    _suggest_uses_of_ids({name: cells[name] for name in ids if name not in inputs}, rows, data)
    used = [*inputs, data.values.get("id"), data.values.get("split_by")]
    comment = _comment_on_inputs({name: kinds[name] for name in others if name not in used})
    if inputs == texts[:1]:
        data.suggest("x", inputs[0], comment)
        data.suggest("text", inputs[0], "it is cut into words")
        data.suggest("tokens", {"vocabulary": VOCABULARY, "length": 256})
        categories = []
    else:
        data.suggest("x", inputs, comment)
        categories = [name for name in inputs if not all(map(is_number, set(cells[name])))]
    if len(targets) == 1 and _holds_classes(cells[targets[0]]):
        categories += targets
    if categories:
        data.suggest("categorical", categories, "these hold names, not amounts")
