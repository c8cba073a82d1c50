"""What tables share: columns side by side, columns of words, and class names as numbers."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from hvdtrain.errors import InputError
from hvdtrain.formats.encoded.sample_file import reads_literally
from hvdtrain.formats.info import FileInfo, missing
from hvdtrain.formats.schema import Columns
from hvdtrain.formats.selection import WORDS, Selection, leaves, role_of
from hvdtrain.formats.source import MISSING_CLASS, TEXT, Field, Rows

MOST_CLASSES = 100_000
LONGEST_IN_FLOAT = 2**53 - 1  # Above it, a float64 stands for several integers.
MISSING_ADVICE = "set data.missing to mean, median, a number, drop or mask"
WORDS_ADVICE = "list it under data.categorical or data.text"
_OBJECT_BYTES = 64  # About what Python adds to a str or an array.


def without_target_words(keys: dict[str, Any], selection: Selection, default_y: str = "y") -> dict[str, Any]:
    """Refuses words where numbers are needed, and keeps a default target out of the inputs."""
    config = selection.config
    if config.y is None and default_y not in leaves(config.x):
        keys = {key: names for key, names in keys.items() if key != WORDS + default_y}
    for key, names in keys.items():
        for name in leaves(names) if role_of(key) in ("y", "weight") else []:
            is_class = key == "y" and names == name and name in config.categorical
            if name in config.word_columns and not is_class:
                raise InputError(
                    f'data.{role_of(key)}: "{name}" is listed under data.categorical or data.text. Besides '
                    "inputs, only a single target can be categorical. Take it off that list."
                )
    return keys


def choose_columns(available: list[str], path: str, selection: Selection) -> Columns:
    columns = without_target_words(selection.columns(available, path), selection)
    counts = Counter(available)
    for key, names in columns.items():
        if not names:
            raise InputError(f"data.x: {path} has no column besides the target. Is its delimiter unusual?")
        for name in leaves(names):
            if name not in counts:
                raise missing(key, "column", name, path, available)
            if counts[name] > 1:
                raise InputError(f'{path} has two columns named "{name}". Rename one.')
    return columns


def used_columns(columns: Columns) -> list[str]:
    return list(dict.fromkeys(leaves(columns)))


def words_in(columns: Columns) -> list[str]:
    return [key.removeprefix(WORDS) for key in columns if key.startswith(WORDS)]


def mean_bytes(fields: Mapping[str, Field], content_bytes: int, length: int) -> int:
    """Returns `FileInfo.mean_bytes`. `content_bytes` counts the ragged and text fields of all samples."""
    if not any(found.holds_objects for found in fields.values()):
        return 0
    fixed = sum(_OBJECT_BYTES if found.holds_objects else found.nbytes for found in fields.values())
    return fixed + content_bytes // max(1, length)


def number_labels(labels: Iterable[str | None], class_numbers: Mapping[str, int]) -> np.ndarray:
    return np.array([MISSING_CLASS if label is None else class_numbers[label] for label in labels], np.int32)


def has_use_for(class_names: list[str], selection: Selection) -> bool:
    """Returns whether to read a file's class numbers as its own names. The config may have given others."""
    given = selection.config.classes
    is_renamed = given is not None and set(given).isdisjoint(class_names)
    are_distinct = len(set(class_names)) == len(class_names) > 0 and all(class_names)
    return are_distinct and not is_renamed and not reads_literally(selection.schema.rules)


def class_name(number: int, class_names: list[str], where: str) -> str:
    if not 0 <= number < len(class_names):
        raise InputError(f"{where} is {number}, but the file names only {len(class_names)} classes. Mend it.")
    return class_names[number]


def require_few_classes(labels: set[str], name: str, path: str) -> None:
    if len(labels) > MOST_CLASSES:
        raise InputError(
            f'{path}: column "{name}" has over {MOST_CLASSES:,} different texts, too many for classes.'
        )


def has_long_integers(values: np.ndarray) -> bool:
    if values.dtype.kind not in "iu" or values.dtype.itemsize < 8 or not values.size:
        return False
    if values.size == 1:  # NumPy is slow to find the extremes of a label.
        return abs(values.item()) > LONGEST_IN_FLOAT
    return max(int(values.max()), -int(values.min())) > LONGEST_IN_FLOAT


def integer_dtype(low: float, high: float) -> str | None:
    for dtype in ("int64", "uint64"):
        if np.iinfo(dtype).min <= low and high <= np.iinfo(dtype).max + 1:  # A float may have rounded up.
            return dtype
    return None


def long_integer_keys(info: FileInfo[Any], long_columns: Collection[str]) -> list[str]:
    """Returns the keys that keep long integers whole. Those that round them get a fault in `info`."""
    keys = []
    for key, names in info.columns.items():
        if info.fields[key].dtype == TEXT:
            continue
        long_names = [name for name in leaves(names) if name in long_columns]
        if long_names and np.dtype(info.fields[key].dtype).kind in "iu":
            keys.append(key)
        elif long_names:
            info.faults.append(
                f'the integers in "{long_names[0]}" pass 2**53, and would be rounded to share a matrix of '
                f"floats with other columns or with missing values. Leave them out, or keep them apart: "
                f"{role_of(key)}: [[{long_names[0]}], [OTHER, COLUMNS]]."
            )
    return keys


def assemble(columns: Columns, values: Mapping[str, np.ndarray]) -> Rows:
    """Returns each key's rows, made from the values of its columns.

    A list of columns is a matrix. So is an input of one column, since Keras layers expect features.
    """
    rows = {}
    for key, names in columns.items():
        if isinstance(names, list):
            rows[key] = np.column_stack([values[name].reshape(len(values[name]), -1) for name in names])
        elif role_of(key) == "x" and values[names].ndim == 1 and values[names].dtype != object:
            rows[key] = values[names][:, None]
        else:
            rows[key] = values[names]
    return rows
