"""Arrow's columns as samples, whatever file they came from."""

import math

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hvdtrain.data.formats.tables import (
    choose_columns,
    names_in,
)
from hvdtrain.data.schema import Columns
from hvdtrain.data.selection import Selection, leaves
from hvdtrain.errors import InputError


def _is_text(kind: pa.DataType) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind)


def require_filled(column: pa.Array, what: str, first_row: int, per_row: int = 1) -> None:
    if column.null_count:
        row = first_row + pc.index(column.is_null(), True).as_py() // per_row
        raise InputError(f"{what} is empty in row {row} (counting from 0). Fill or drop that row.")


def as_numbers(column: pa.Array, what: str, first_row: int, decimals_as: str) -> np.ndarray:
    """A column of numbers, or of nested lists of equal length, as an array."""
    shape = [len(column)]
    while True:
        require_filled(column, what, first_row, math.prod(shape[1:]))
        if isinstance(column, pa.ExtensionArray):
            column = column.storage
        if not hasattr(column.type, "value_field"):
            break
        lengths = pc.list_value_length(column).to_numpy()
        if (lengths != lengths[0]).any():
            raise InputError(f"{what} has lists of different lengths from row {first_row} on. Pad them.")
        shape.append(int(lengths[0]))
        column = column.flatten()
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if pa.types.is_decimal(column.type):
        column = column.cast(decimals_as)
    kind = column.type
    if not (pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)):
        raise InputError(
            f"{what} holds {column.type}, not numbers. List the input columns in data.x without it."
        )
    return column.to_numpy(zero_copy_only=False).reshape(shape)


def choose_arrow_columns(schema: pa.Schema, path: str, selection: Selection) -> tuple[Columns, list[str]]:
    """With warnings. pandas stores its row index as columns, which are no inputs unless they are named."""
    index = {name for name in schema.names if name.startswith("__index_level_")}
    named_index = set()
    if not selection.has_first_rules:
        listed = (schema.pandas_metadata or {}).get("index_columns", [])
        named_index = {name for name in listed if isinstance(name, str)} - index
    config = selection.config
    asked_for = set(leaves([config.x, config.y or "y", config.weight]))
    left_out = (index | named_index) - asked_for
    columns = choose_columns([name for name in schema.names if name not in left_out], path, selection)
    warnings: list[str] = []
    if config.x is None:
        warnings += (
            f'"{name}" is the index of a pandas table, so it is no input. To use it, list it in data.x.'
            for name in sorted(named_index & left_out)
        )
    for name in names_in(columns):
        kind = schema.field(name).type
        if isinstance(kind, pa.FixedShapeTensorType) and len(kind.shape) > 1:
            warnings.append(
                f'the tensors of shape {kind.shape} in "{name}" are read flat, in their stored order. '
                "Reshape them in the model or in data.transform."
            )
    return columns, warnings


def label_column(schema: pa.Schema, columns: Columns, selection: Selection) -> str | None:
    target = columns.get("y")
    if not isinstance(target, str):
        return None
    kind = schema.field(target).type
    if _is_text(kind) or (selection.text_targets and pa.types.is_integer(kind)):
        return target
    return None
