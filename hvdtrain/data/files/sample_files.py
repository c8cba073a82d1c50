"""Settles the roles of files that are one sample each, which only all the files together can tell."""

import warnings
from collections import Counter
from typing import Any

from hvdtrain.config.units import counted
from hvdtrain.data.files.index import Index
from hvdtrain.errors import InputError
from hvdtrain.formats.info import FileInfo
from hvdtrain.formats.selection import Selection, leaves, role_of
from hvdtrain.formats.source import Field
from hvdtrain.formats.storage.locations import shown_name


def _roles(info: FileInfo[Any]) -> set[str]:
    return set(map(role_of, info.fields))


def _is_named(info: FileInfo[Any]) -> bool:
    return info.is_one_sample and bool(info.pairing_words) and not info.is_unnamed


def has_arrays_beside_samples(index: Index) -> bool:
    """Returns whether files of one array lie beside files of one sample, as masks/7.npy beside images/7.png.

    Each array is then one sample too.
    """
    has_rows = any(info.pairing_words and info.fields and not info.is_one_sample for info in index.infos)
    return has_rows and any(map(_is_named, index.infos))


def _pass_over_unnamed(index: Index, key: str) -> None:
    """Leaves out the files whose names have no role's word, unless no file is named as an input."""
    unnamed = [number for number, info in enumerate(index.infos) if info.is_unnamed]
    if not unnamed:
        return
    first, path = index.infos[unnamed[0]], index.first_paths[unnamed[0]]
    words = " or ".join(f'"{word}"' for word in dict.fromkeys(first.pairing_words.values()) if word)
    if not any(_is_named(info) and "x" in _roles(info) for info in index.infos):
        if not first.fields:
            raise InputError(
                f"data.x: {path} has no {words} in its name or folder, to say which input it is."
            )
        return
    files_per_info = Counter(index.info_numbers)
    count = sum(files_per_info[number] for number in unnamed)
    others = f" and {counted(count - 1, 'other file')}" if count > 1 else ""
    warnings.warn(
        f"{key}: left out {shown_name(path)}{others}, since an input or a target must have {words} in its "
        "name or folder. To predict for such files, give them alone to --data.",
        stacklevel=2,
    )
    for number in unnamed:
        index.infos[number].fields, index.infos[number].length = {}, 0


def _are_images_by_class(infos: list[FileInfo[Any]], selection: Selection) -> bool:
    """Returns whether the files are images in one folder for each class, although data.y is set.

    That setting may be meant for another split, in another format.
    """
    is_all_images = all(info.format == "image" and info.fields for info in infos)
    has_one_input = all(len(info.fields) == 1 for info in infos)
    folders = {info.folder for info in infos}
    has_classes = folders <= set(selection.classes) if selection.classes else len(folders) > 1
    return is_all_images and has_one_input and has_classes


def _class_by_folder(index: Index, selection: Selection, key: str) -> None:
    infos = [info for info in index.infos if info.is_one_sample]
    if not infos or any("y" in _roles(info) for info in infos):
        return
    if selection.config.y is not None:
        if not _are_images_by_class(infos, selection):
            return
        text = f'data.y: {key} has no file named for "{leaves(selection.config.y)[0]}"'
        if selection.classes:
            warnings.warn(f"{text}, so the class of each image is the name of its folder.", stacklevel=2)
        else:
            selection.schema.rules.refuse(
                f"{text}. Check that word. If the images' folders are their classes, remove data.y, or list "
                "them in data.classes."
            )
    for info in infos:
        inputs = [name for name in info.pairing_words if role_of(name) == "x"]
        if selection.config.y is not None:
            info.pairing_words = {}
        elif info.pairing_words:
            info.pairing_words = info.pairing_words | {"y": ""}
        if info.fields and (not inputs or inputs[0] in info.fields):  # One file of a sample gives its class.
            info.labels = [info.folder]
            info.fields["y"] = Field((), "int32")


def settle_roles(index: Index, selection: Selection, key: str) -> None:
    _pass_over_unnamed(index, key)
    if selection.targets:
        _class_by_folder(index, selection, key)
