"""What CSV and Parquet share: columns side by side, and class names as numbers."""

from collections.abc import Iterable, Mapping

import numpy as np

from hvdtrain.data.formats.info import missing
from hvdtrain.data.selection import Selection
from hvdtrain.data.source import Rows
from hvdtrain.errors import InputError

MOST_CLASSES = 100_000
Columns = dict[str, str | list[str]]


def choose_columns(available: list[str], path: str, selection: Selection) -> Columns:
    columns = selection.columns(available, path)
    for key, names in columns.items():
        if not names:
            raise InputError(f"data.x: {path} has no column besides the target. Is its delimiter unusual?")
        for name in [names] if isinstance(names, str) else names:
            if name not in available:
                raise missing(key, "column", name, path, available)
            if available.count(name) > 1:
                raise InputError(f'{path} has two columns named "{name}". Rename one.')
    return columns


def names_in(columns: Columns) -> list[str]:
    groups = ([names] if isinstance(names, str) else names for names in columns.values())
    return list(dict.fromkeys(name for group in groups for name in group))


def class_numbers(labels: Iterable[str], classes: Mapping[str, int]) -> np.ndarray:
    return np.array([classes[label] for label in labels], np.int32)


def require_few_classes(labels: set[str], name: str, path: str) -> None:
    if len(labels) > MOST_CLASSES:
        raise InputError(
            f'{path}: column "{name}" has over {MOST_CLASSES:,} different texts, too many for classes.'
        )


def assemble(columns: Columns, values: Mapping[str, np.ndarray]) -> Rows:
    """A list of columns is a matrix. So is an input of one column, since Keras layers expect features."""
    rows = {}
    for key, names in columns.items():
        if isinstance(names, str):
            rows[key] = values[names][:, None] if key[0] == "x" and values[names].ndim == 1 else values[names]
        else:
            rows[key] = np.column_stack([values[name].reshape(len(values[name]), -1) for name in names])
    return rows
