"""Values that order or group the rows and are no part of a sample: times, series and groups."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from hvdtrain.data.dataset import Dataset
from hvdtrain.errors import InputError
from hvdtrain.formats.selection import WORDS
from hvdtrain.formats.storage.locations import shown_name

# It opens the same files without targets, with some of the data's settings changed.
Open = Callable[..., Dataset]


def is_absent(error: InputError, name: str) -> bool:
    return f'"{name}" in ' in str(error) and "It holds:" in str(error)


class SideColumn:
    """A column that orders, groups or names the rows, and is no part of a sample.

    All ranks open it together. Only rank 0 reads it, and tells the others what follows from it.
    """

    def __init__(self, name: str, key: str, others: list[str], reopen: Open, whole: Dataset) -> None:
        """Opens the column `name`. `others` are the names that samples are made from."""
        self.name = name
        self.key = key
        try:
            # Files that are named for the others are then not mistaken for this column's.
            targets = {other: other for other in others if other != name}
            self.dataset = reopen(x=name, y=targets or None, categorical=[name], missing=None)
        except InputError as error:
            raise InputError(f"{key}: {str(error).removeprefix('data.categorical or data.text: ')}") from None
        if len(self.dataset) != whole.stored_length:
            raise InputError(
                f'{key}: "{name}" has {len(self.dataset):,} values, for {whole.stored_length:,} rows. Name '
                "one that has a value for each."
            )

    @cached_property
    def stored(self) -> np.ndarray:
        (values,) = self.dataset.gather(np.arange(len(self.dataset))).values()
        if values.size != len(values):
            raise InputError(f'{self.key}: "{self.name}" has {values.shape[1:]} values in a row, not one.')
        return values.reshape(-1)

    def time_units(self, part_number: int) -> tuple[str, str] | None:
        return self.dataset.origin.time_units(part_number, WORDS + self.name)

    def fault(self, row: Any, text: str) -> InputError:
        return InputError(f'{self.key}: "{self.name}" of {self.dataset.locate(int(row))} {text}')

    @cached_property
    def groups(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the distinct values in order, and each row's place among them."""
        values = self.stored
        if values.dtype.kind == "f" and np.isnan(values).any():
            raise self.fault(np.isnan(values).argmax(), "is missing. Fill it in.")
        return np.unique(values.astype(str) if values.dtype == object else values, return_inverse=True)


class FileGroups:
    """Stands for a column that names each row's file."""

    def __init__(self, whole: Dataset) -> None:
        self._parts = whole.parts

    @cached_property
    def groups(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the files' names and each row's file number, in an order that survives moving the files."""
        names, lengths = zip(*((shown_name(part.name), part.length) for part in self._parts), strict=True)
        return np.array(names, object), np.repeat(np.arange(len(names)), lengths)
