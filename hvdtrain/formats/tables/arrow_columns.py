"""Which of an Arrow table's columns make a sample, and as what each is read."""

import json
from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from hvdtrain.errors import InputError
from hvdtrain.formats.encoded.sample_decoder import SampleDecoder
from hvdtrain.formats.encoded.sample_file import reads_literally
from hvdtrain.formats.schema import Columns
from hvdtrain.formats.selection import Selection, leaves, role_of
from hvdtrain.formats.source import TEXT, Field, field_of
from hvdtrain.formats.tables.arrow_lists import nesting, stored_type
from hvdtrain.formats.tables.arrow_values import ColumnReader
from hvdtrain.formats.tables.table_file import (
    WORDS_ADVICE,
    assemble,
    choose_columns,
    has_use_for,
    used_columns,
    words_in,
)


def _is_text(kind: pa.DataType) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind)


def _is_bytes(kind: pa.DataType) -> bool:
    """Returns whether a type holds bytes, also as Hugging Face's struct of an image's bytes and path."""
    kind = stored_type(kind)
    if pa.types.is_struct(kind) and "bytes" in kind.names:
        kind = kind.field("bytes").type
    return pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or pa.types.is_binary_view(kind)


def _class_labels(schema: pa.Schema, selection: Selection) -> dict[str, list[str]]:
    """Returns the names that Hugging Face gives to the numbers in each of its ClassLabel columns."""
    if reads_literally(selection.schema.rules):
        return {}
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features")
    integers = {column.name for column in schema if pa.types.is_signed_integer(column.type)}
    return {
        name: list(map(str, feature.get("names") or []))
        for name, feature in (features or {}).items()
        if name in integers and isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    }


def named_columns(selection: Selection) -> set[str]:
    config = selection.config
    return set(leaves([config.x, config.y or "y", config.weight, config.word_columns]))


def _index_columns(schema: pa.Schema) -> tuple[set[str], set[str]]:
    """Returns the columns in which pandas stores its row index: those without a name, and those with one."""
    unnamed = {name for name in schema.names if name.startswith("__index_level_")}
    listed = (schema.pandas_metadata or {}).get("index_columns", [])
    return unnamed, {name for name in listed if isinstance(name, str)} - unnamed


def offered_columns(schema: pa.Schema, selection: Selection) -> list[str]:
    """Returns the columns' names, without those of a pandas index unless the config names them."""
    left_out = set.union(*_index_columns(schema)) - named_columns(selection)
    return [name for name in schema.names if name not in left_out]


def choose_arrow_columns(schema: pa.Schema, path: str, selection: Selection) -> tuple[Columns, list[str]]:
    """Returns the columns of each key, and warnings."""
    columns = choose_columns(offered_columns(schema, selection), path, selection)
    _, named_index = _index_columns(schema)
    warnings: list[str] = []
    if selection.config.x is None:
        warnings += (
            f'"{name}" is the index of a pandas table, so it is no input. To use it, list it in data.x.'
            for name in sorted(named_index - named_columns(selection) - {selection.config.split_by})
        )
    for name in used_columns(columns):
        kind = schema.field(name).type
        if not isinstance(kind, pa.FixedShapeTensorType) or len(kind.shape) < 2:
            continue
        axes = list(kind.permutation or [])
        if axes != np.argsort(axes).tolist():
            warnings.append(
                f'the axes of "{name}" are put in the order {axes}, as Arrow\'s specification says. '
                "pyarrow's from_numpy_ndarray records the inverse, so check the shape, or write contiguous "
                "arrays."
            )
    return columns, warnings


def _holds_classes(name: str, kind: pa.DataType, selection: Selection) -> bool:
    if _is_text(kind) or name in selection.config.categorical:
        return True
    return selection.text_targets and (pa.types.is_integer(kind) or pa.types.is_null(kind))


def _number_reader(kind: pa.DataType, what: str, selection: Selection) -> ColumnReader:
    *lists, value = nesting(kind)
    if pa.types.is_decimal(value) or pa.types.is_null(value):
        dtype = "float64"
    elif pa.types.is_integer(value) or pa.types.is_floating(value) or pa.types.is_boolean(value):
        dtype = pa.array([], value).to_numpy(zero_copy_only=False).dtype.name
    else:
        remedy = "list the input columns in data.x without it"
        if not lists and not pa.types.is_nested(value):
            remedy = f"{WORDS_ADVICE}, or {remedy}"
        raise InputError(f"{what} holds {value}, not numbers. To go on, {remedy}.")
    shape = tuple(getattr(stored_type(level), "list_size", None) for level in lists)
    reader = ColumnReader("numbers", Field(shape, dtype), selection.config.handles_missing)
    if lists and isinstance(lists[-1], pa.FixedShapeTensorType):
        reader.tensor_shape = list(lists[-1].shape)
        reader.tensor_axes = list(lists[-1].permutation or range(len(reader.tensor_shape)))
    return reader


def column_readers(
    schema: pa.Schema, columns: Columns, path: str, selection: Selection
) -> dict[str, ColumnReader]:
    """Returns a reader for each column, by its type. `ColumnReader.survey` adds what only the values tell."""
    config = selection.config
    words = words_in(columns)
    readers: dict[str, ColumnReader] = {}
    class_labels = _class_labels(schema, selection)
    for key, names in columns.items():
        for name in leaves(names):
            kind = schema.field(name).type
            has_names = has_use_for(class_labels.get(name, []), selection)
            if name in words:
                reader = ColumnReader(
                    "text" if name in config.text else "category", Field((), TEXT), config.handles_missing
                )
            elif name == columns.get("y") and (has_names or _holds_classes(name, kind, selection)):
                reader = ColumnReader("label", Field((), "int32"), config.handles_missing)
            elif _is_bytes(kind):
                decoder = SampleDecoder.for_key(key, name, selection)
                reader = ColumnReader("image", Field((None, None, None), "uint8"), False, decoder)
            else:
                reader = _number_reader(kind, f'{path}: column "{name}"', selection)
            is_kept = reader.kind == "numbers" and config.missing == "keep"
            reader.is_class_label = name in class_labels and not is_kept
            if has_names and reader.kind != "numbers":
                reader.class_names = class_labels[name]
            readers.setdefault(name, reader)
    return readers


def shaped_columns(
    columns: Columns, readers: Mapping[str, ColumnReader], path: str, selection: Selection
) -> list[str]:
    """Returns the columns that keep their shape although they are in a list, which usually is flattened."""
    config = selection.config
    shaped = []
    for key, names in columns.items():
        for name in names if isinstance(names, list) else []:
            reader = readers[name]
            must_keep = reader.kind == "image" or reader.stored.is_ragged
            if must_keep and len(names) > 1:
                raise InputError(
                    f'{path}: column "{name}" holds images or lists of different lengths, so it cannot share '
                    f"a matrix with others. Keep it apart: {role_of(key)}: [[{name}], [OTHER, COLUMNS]]."
                )
            may_vary = bool(reader.stored.shape) and (config.pad is not None or config.patch is not None)
            if len(names) == 1 and (must_keep or reader.tensor_shape or may_vary):
                shaped.append(name)
    return shaped


def arranged(columns: Columns, shaped: list[str]) -> Columns:
    """Returns the columns with each of `shaped` in place of the list that holds it alone."""
    alone = [[name] for name in shaped]
    return {key: names[0] if names in alone else names for key, names in columns.items()}


def fields_of(columns: Columns, readers: Mapping[str, ColumnReader]) -> dict[str, Field]:
    fields = {}
    for key, names in columns.items():
        own = {name: readers[name].sample_field for name in leaves(names)}
        if isinstance(names, str) and (own[names].shape or own[names].holds_objects):
            fields[key] = own[names]
        else:
            row = {name: np.zeros((1, *found.shape), found.dtype) for name, found in own.items()}
            values = assemble({key: names}, row)[key]
            fields[key] = field_of(values.shape[1:], values.dtype)
    return fields
