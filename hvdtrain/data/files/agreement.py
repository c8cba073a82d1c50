"""What the files of a data set have in common: their samples' shapes and dtypes, and warnings."""

import warnings
from collections import Counter
from typing import Any

import numpy as np

from hvdtrain.config.units import counted
from hvdtrain.data.files.index import Index
from hvdtrain.data.files.pairing import Groups
from hvdtrain.errors import InputError
from hvdtrain.formats.detect import reader_of
from hvdtrain.formats.selection import role_of
from hvdtrain.formats.source import Field, common_shape, describe


def _fields_of(group: list[int], index: Index) -> dict[str, Field]:
    """By role, and within a role in the order of the config."""
    fields = {name: found for file in group for name, found in index.info(file).fields.items()}
    in_given_order = index.info(group[0]).pairing_words or fields
    return {name: fields[name] for name in sorted(in_given_order, key=role_of)}


def _shapes(fields: dict[str, Field], takes_any: bool) -> dict[str, Any]:
    """What must be equal in all files."""
    return {name: len(found.shape) if takes_any else found.shape for name, found in fields.items()}


def mean_bytes(groups: Groups, index: Index) -> int:
    total = sum(index.info(file).length * index.info(file).sample_bytes for group in groups for file in group)
    return max(1, total // sum(index.info(group[0]).length for group in groups))


def common_fields(groups: Groups, index: Index, key: str, takes_any: bool) -> dict[str, Field]:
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


def pass_on_warnings(index: Index) -> None:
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
