"""A Dataset over files, with one decision for all of them on columns, dtypes and classes."""

import dataclasses

from hvdtrain.cluster.ranks import Ranks
from hvdtrain.data.dataset import Dataset, Origin
from hvdtrain.data.files.agreement import common_fields, mean_bytes, require_one_scale, require_sound_files
from hvdtrain.data.files.classes import number_classes
from hvdtrain.data.files.entry_sharing import share_entry_points
from hvdtrain.data.files.file_parts import FileParts
from hvdtrain.data.files.index import Index, build_index
from hvdtrain.data.files.listed_files import open_listed_files
from hvdtrain.data.files.pairing import pair_up
from hvdtrain.data.files.sample_files import has_arrays_beside_samples, settle_roles
from hvdtrain.data.lining.description import Describer
from hvdtrain.data.lining.places import require_same_places
from hvdtrain.errors import InputError
from hvdtrain.formats.csv.numbers import is_number
from hvdtrain.formats.reading_rules import ReadingRules
from hvdtrain.formats.schema import Columns, Schema
from hvdtrain.formats.selection import Selection


def _first_with_numeric_targets(index: Index) -> str | None:
    for info, path in zip(index.infos, index.first_paths, strict=True):
        if info.length and "y" in info.fields and not (info.labels or info.class_order):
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
    """Builds the index, and builds it again with targets as text if numbers may be the names of classes.

    A class may be called "7". A table that has only such classes does not show by itself that they are names.
    """
    index = _settled_index(patterns, key, selection, ranks)
    numeric = _first_with_numeric_targets(index)
    if numeric is None:
        return index
    known = selection.classes
    if not known and not any(info.labels for info in index.infos):
        return index
    if not known or any(map(is_number, known)):
        index = _settled_index(patterns, key, dataclasses.replace(selection, text_targets=True), ranks)
    if selection.config.classes:  # A number that is no listed name is a place in the list, from 0.
        return index
    if still_numeric := _first_with_numeric_targets(index):
        selection.schema.rules.refuse(
            f"{key}: the targets of {still_numeric} are numbers, and other files have class names. List the "
            "classes in data.classes, in the order of those numbers, or write the targets alike."
        )
    elif not known:
        selection.schema.rules.refuse(
            f"{key}: the targets of {numeric} look like numbers, and other files have class names. If the "
            "numbers are names too, list all in data.classes. Otherwise write the targets alike."
        )
    return index


def _align_columns(index: Index, columns: Columns, key: str) -> Columns:
    """Makes every table give its columns in the order of the first table, and returns those columns."""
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


def _require_no_contradicted_assumption(index: Index, rules: ReadingRules) -> None:
    described = list(zip(index.infos, index.first_paths, strict=True))
    proofs = {item: path for info, path in described for item in info.proven.items()}
    for info, path in described:
        for (setting, value), proof in proofs.items():
            if info.assumed.get(setting, value) != value:
                rules.refuse(
                    f'{path} does not show its {setting}, which is "{info.assumed[setting]}" by default. '
                    f'But {proof} has "{value}". Set {setting}, and write all files with that.'
                )
                return


def open_files(patterns: str | list[str], key: str, selection: Selection, ranks: Ranks) -> Dataset:
    if selection.config.paths:
        return open_listed_files(
            lambda derived: open_files(patterns, key, derived, ranks), key, selection, ranks
        )
    index = _index_with_one_kind_of_target(patterns, key, selection, ranks)
    rules = selection.schema.rules
    groups = pair_up(index, key, selection.targets)
    if len(groups) == 0:
        raise InputError(f"{key}: the files hold no samples.")
    require_sound_files(index, rules)
    _require_no_contradicted_assumption(index, rules)
    describer = Describer([index], key, selection)
    require_same_places(
        ([(index, file) for file in group] for group in groups if len(group) > 1), key, selection
    )
    columns = _align_columns(index, selection.schema.columns, key)
    fields = common_fields(groups, index, key, selection.config.takes_any_shapes)
    require_one_scale(index, key, rules)
    fields = rules.ordered(fields, key)
    classes, class_numbers = number_classes(index, selection, key)

    parts = FileParts(index, groups, fields, class_numbers, selection.config.stage, ranks)
    origin = Origin(
        formats=sorted({info.format for info in index.infos}),
        encodings=sorted({info.encoding for info in index.infos} - {""}),
        files=index.paths,
        linked_files=sorted({path for info in index.infos for path in info.linked_files}),
        schema=Schema(classes, columns, rules, description=selection.schema.description),
        lead_in=share_entry_points(parts, index.cache.with_suffix(".entries"), ranks),
        mean_bytes=mean_bytes(groups, index) if any(found.holds_objects for found in fields.values()) else 0,
        meanings=describer.meanings,
        lined_up=describer.changed_files,
        file_of=parts.file_of,
    )
    return Dataset(parts, fields, origin)
