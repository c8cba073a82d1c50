"""A Dataset over files, with one decision for all of them on columns, dtypes and classes."""

import dataclasses
import warnings
from collections import Counter
from typing import Any

import numpy as np

from hvdtrain.config.units import counted
from hvdtrain.data.classes import number_classes
from hvdtrain.data.dataset import Dataset, Origin
from hvdtrain.data.entry_sharing import share_entry_points
from hvdtrain.data.file_parts import file_parts
from hvdtrain.data.formats.csv_numbers import is_number
from hvdtrain.data.formats.detect import reader_of
from hvdtrain.data.index import Index, build_index
from hvdtrain.data.pairing import Groups, pair_up
from hvdtrain.data.sample_files import has_arrays_beside_samples, settle_roles
from hvdtrain.data.schema import Columns, Schema
from hvdtrain.data.selection import Selection, role_of
from hvdtrain.data.source import Field, common_shape, describe
from hvdtrain.errors import InputError
from hvdtrain.system.ranks import Ranks


def _first_with_numeric_targets(index: Index) -> str | None:
    for info, path in zip(index.infos, index.first_paths, strict=True):
        if info.length and "y" in info.fields and not info.labels:
            return path
    return None


def _settled_index(patterns: str | list[str], key: str, selection: Selection, ranks: Ranks) -> Index:
    index = build_index(patterns, key, selection, ranks)
    if has_arrays_beside_samples(index):
        config = selection.config.model_copy(update={"per_file": True})
        index = build_index(patterns, key, dataclasses.replace(selection, config=config), ranks)
    settle_roles(index, selection, key)
    return index


def _index_with_one_kind_of_target(
    patterns: str | list[str], key: str, selection: Selection, ranks: Ranks
) -> Index:
    """A class may be called "7". A table that has only such classes cannot tell that alone."""
    index = _settled_index(patterns, key, selection, ranks)
    numeric = _first_with_numeric_targets(index)
    if numeric is None or selection.config.classes or selection.has_first_rules:
        return index
    known = selection.classes
    if not known and not any(info.labels for info in index.infos):
        return index
    if not known or any(map(is_number, known)):
        index = _settled_index(patterns, key, dataclasses.replace(selection, text_targets=True), ranks)
    if still_numeric := _first_with_numeric_targets(index):
        warnings.warn(
            f"{key}: the targets of {still_numeric} are numbers, and other files have class names. The "
            "numbers are taken to count those classes from 0. Give data.classes to fix their order.",
            stacklevel=2,
        )
    elif not known:
        warnings.warn(
            f"{key}: the targets of {numeric} look like numbers. They are read as class names, as those of "
            "the other files are.",
            stacklevel=2,
        )
    return index


def _align_columns(index: Index, columns: Columns, key: str) -> Columns:
    """Tables may order their columns differently; every file is read in the order of the first."""
    for info, path in zip(index.infos, index.first_paths, strict=True):
        if not info.columns:
            continue
        columns = columns or info.columns
        for name, names in info.columns.items():
            if isinstance(names, list) and (odd := set(names) ^ set(columns.get(name, names))):
                raise InputError(
                    f'{key}: {path} and the first training table differ in the column "{min(odd)}". '
                    f"List the input columns in data.x."
                )
        info.columns = {name: columns.get(name, names) for name, names in info.columns.items()}
    return columns


def _fields_of(group: list[int], index: Index) -> dict[str, Field]:
    """By role, and within a role in the order of the config."""
    fields = {name: found for file in group for name, found in index.info(file).fields.items()}
    in_given_order = index.info(group[0]).pairing_words or fields
    return {name: fields[name] for name in sorted(in_given_order, key=role_of)}


def _shapes(fields: dict[str, Field], takes_any: bool) -> dict[str, Any]:
    """What must be equal in all files."""
    return {name: len(found.shape) if takes_any else found.shape for name, found in fields.items()}


def _mean_bytes(groups: Groups, index: Index) -> int:
    total = sum(index.info(file).length * index.info(file).sample_bytes for group in groups for file in group)
    return max(1, total // sum(index.info(group[0]).length for group in groups))


def _common_fields(groups: Groups, index: Index, key: str, takes_any: bool) -> dict[str, Field]:
    distinct: dict[tuple[int, ...], list[int]] = {}
    for group in groups:
        distinct.setdefault(tuple(index.info_numbers[file] for file in group), group)
    first = _fields_of(groups[0], index)
    # For each key, its dtypes and a file that has each.
    dtypes: dict[str, dict[str, str]] = {name: {} for name in first}
    shapes: dict[str, set[tuple[Any, ...]]] = {name: set() for name in first}
    for group in distinct.values():
        own = _fields_of(group, index)
        path = index.paths[group[0]]
        if _shapes(own, takes_any) != _shapes(first, takes_any):
            raise InputError(
                f"{key}: samples differ between files. {index.paths[groups[0][0]]} has {describe(first)}; "
                f"{path} has {describe(own)}. {reader_of(index.info(group[0]).format).reshaping_advice}"
            )
        for name, found in own.items():
            if found.is_ragged and not takes_any:
                raise InputError(
                    f'{key}: "{name}" varies in length in {path}. Set data.pad: 0 to pad each batch, or even '
                    "the samples out in data.transform."
                )
            dtypes[name].setdefault(found.dtype, path)
            shapes[name].add(found.shape)
    return {
        name: Field(common_shape(shapes[name]) or (), _common_dtype(name, dtypes[name], index, key))
        for name in first
    }


def _common_dtype(name: str, paths_by_dtype: dict[str, str], index: Index, key: str) -> str:
    dtypes = list(paths_by_dtype)
    if "uint8" in dtypes and len(dtypes) > 1 and role_of(name) == "x":
        other = next(dtype for dtype in dtypes if dtype != "uint8")
        warnings.warn(
            f'{key}: "{name}" is uint8 in {paths_by_dtype["uint8"]} and {other} in {paths_by_dtype[other]}. '
            "Values are read as stored, so their scales may differ. For images, data.image.bits: 8 evens "
            "that out.",
            stacklevel=2,
        )
    long_dtypes = {info.fields[name].dtype for info in index.infos if name in info.long_integers}
    if long_dtypes:
        return "uint64" if "uint64" in long_dtypes else "int64"
    common = np.dtype(dtypes[0])
    for dtype in dtypes[1:]:
        common = np.result_type(dtype, common)
    return common.name


def _in_first_order(fields: dict[str, Field], key: str) -> dict[str, Field]:
    if "x#10" in fields or "y#10" in fields:
        warnings.warn(
            f"{key}: this run was trained with its 11th input or target in the 3rd place, and so on in the "
            "order of their numbers as text. It keeps that order. A new run has them as listed.",
            stacklevel=2,
        )
    return dict(sorted(fields.items()))


def _pass_on_warnings(index: Index) -> None:
    """Each once, however many files it is true of."""
    files_per_info = Counter(index.info_numbers)
    first_paths: dict[str, str] = {}
    counts: Counter[str] = Counter()
    for number, info in enumerate(index.infos):
        for text in info.warnings:
            first_paths.setdefault(text, index.first_paths[number])
            counts[text] += files_per_info[number]
    for text, path in first_paths.items():
        others = f" (and {counted(counts[text] - 1, 'other file')})" if counts[text] > 1 else ""
        warnings.warn(f"{path}{others}: {text}", stacklevel=2)


def _warn_of_contradicted_assumption(index: Index) -> None:
    described = list(zip(index.infos, index.first_paths, strict=True))
    proofs = {item: path for info, path in described for item in info.proven.items()}
    for info, path in described:
        for (setting, value), proof in proofs.items():
            if info.assumed.get(setting, value) != value:
                warnings.warn(
                    f'{path} does not show its {setting}, and is read with "{info.assumed[setting]}". '
                    f'But {proof} has "{value}". If they are written alike, set {setting}.',
                    stacklevel=2,
                )
                return


def open_files(patterns: str | list[str], key: str, selection: Selection, ranks: Ranks) -> Dataset:
    index = _index_with_one_kind_of_target(patterns, key, selection, ranks)
    groups = pair_up(index, key, selection.targets)
    if len(groups) == 0:
        raise InputError(f"{key}: the files hold no samples.")
    _pass_on_warnings(index)
    _warn_of_contradicted_assumption(index)
    columns = _align_columns(index, selection.schema.columns, key)
    fields = _common_fields(groups, index, key, selection.config.takes_any_shapes)
    if selection.has_first_rules:
        fields = _in_first_order(fields, key)
    classes, class_numbers = number_classes(index, selection, key)

    parts = file_parts(index, groups, fields, class_numbers, selection.config.stage, ranks)
    origin = Origin(
        formats=sorted({info.format for info in index.infos}),
        files=index.paths,
        linked_files=sorted({path for info in index.infos for path in info.linked_files}),
        schema=Schema(classes, columns, selection.schema.rules),
        lead_in=share_entry_points(parts, index.cache.with_suffix(".entries"), ranks),
        mean_bytes=_mean_bytes(groups, index) if any(found.holds_objects for found in fields.values()) else 0,
        axes=index.info(groups[0][0]).axes,
        time_units=parts.time_units,
    )
    return Dataset(parts, fields, origin)
