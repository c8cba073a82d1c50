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

Kind = Literal["id", "number", "category", "text", "unusable"]

VOCABULARY = 10_000
_MOST_CELLS = 1_000_000
_MOST_CATEGORIES = 100
_MOST_NUMBERED_CLASSES = 20
_WORDS_IN_A_TEXT = 6
_ID = re.compile(r"(?i:(.*[_ ])?(id|index))|.*[a-z]I[dD]")


def _cells(names: list[str], data: Draft) -> dict[str, list[str]]:
    """Returns the cells that are not missing, from rows all over the files."""
    selection = data.selection(targets=False, x=names, y=None, text=names, categorical=[])
    table = open_files(data.values["train"], "data.train", selection, Ranks())
    rows = table.gather(np.arange(0, len(table), 1 + len(table) * len(names) // _MOST_CELLS))
    return {
        name: [cell for cell in rows[WORDS + name] if cell and not is_missing_number(cell)] for name in names
    }


def _kind(name: str, cells: list[str]) -> Kind:
    distinct = set(cells)
    if len(distinct) < 2:
        return "unusable"
    if _ID.fullmatch(name):
        return "id" if len(distinct) == len(cells) else "unusable"
    if all(map(is_number, distinct)):
        return "number"
    if len(distinct) <= min(_MOST_CATEGORIES, len(cells) / 2):
        return "category"
    return "text" if np.mean([len(cell.split()) for cell in cells]) >= _WORDS_IN_A_TEXT else "unusable"


def _holds_classes(cells: list[str]) -> bool:
    distinct = set(cells)
    are_whole = all(parse_integer(cell, ".") is not None for cell in distinct)
    are_few = len(distinct) <= min(_MOST_NUMBERED_CLASSES, len(cells) / 5)
    return len(distinct) == 2 or (are_whole and are_few) or not all(map(is_number, distinct))


def choose_columns(path: str, names: list[str], data: Draft) -> None:
    cells = _cells(names, data)
    if named := first_named(cells, TARGET_WORDS) or data.values.get("y"):
        data.suggest("y", named, "the column to predict")
    else:
        data.suggest("y", list(cells)[-1], "the column to predict; the last one is a guess")
    targets = leaves(data.values["y"])
    for name in [*targets, *leaves(data.values.get("x"))]:
        if name not in cells:
            raise missing("y" if name in targets else "x", "column", name, path, cells)

    others = [name for name in cells if name not in [*targets, data.values.get("split_by")]]
    kinds = {name: _kind(name, cells[name]) for name in others}
    ids, texts = ([name for name in others if kinds[name] == kind] for kind in ("id", "text"))
    inputs = leaves(data.values.get("x")) or texts[:1]
    inputs = inputs or [name for name in others if kinds[name] in ("number", "category")]
    if not inputs:
        raise InputError(f"{path} has no column of numbers, categories or text besides {listed(targets)}.")
    unused = [name for name in others if name not in [*inputs, *ids[:1]]]
    comment = f"the inputs; left out: {listed(unused)}" if unused else "the inputs"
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
    if ids:
        data.suggest("id", ids[0], "predict writes it beside each answer")
