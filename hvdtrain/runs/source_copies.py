"""Copies of users' files, kept with a run, a sweep or a checkpoint so that later commands need no others."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hvdtrain.config.references import file_of, is_code_key, is_reference
from hvdtrain.config.snapshot import is_source, source_of
from hvdtrain.config.user_modules import files_used_by, imported_from, is_library
from hvdtrain.files import make_private_folder, write_private


def map_code(value: Any, change: Callable[[str, Any], Any], key: str = "") -> Any:
    """Returns the settings with `change(key, value)` applied wherever code may be named."""
    if isinstance(value, dict):
        return {name: map_code(item, change, f"{key}.{name}".lstrip(".")) for name, item in value.items()}
    if isinstance(value, list):
        return [map_code(item, change, key) for item in value]
    return change(key, value) if is_code_key(key) else value


def named_code_files(settings: dict[str, Any]) -> set[Path]:
    """Returns the user's Python files that the settings name. They need not exist."""
    values: list[Any] = []
    map_code(settings, lambda key, value: values.append(value))
    return set(filter(None, map(file_of, filter(is_reference, values))))


def source_files(settings: dict[str, Any]) -> dict[Path, Path]:
    """Returns the files that the settings name or import, each under its place among the copies."""
    files: set[Path] = set()
    for named in named_code_files(settings):
        files |= files_used_by(named) | imported_from(named.parent)
    if not files:
        return {}
    root = Path(os.path.commonpath([file.parent for file in files]))
    while (root / "__init__.py") in files:  # A package is imported by its folder's name.
        root = root.parent
    return {file.relative_to(root): file for file in sorted(files) if is_source(file)}


def keep_sources(settings: dict[str, Any], target: Path) -> None:
    """Copies the user's code into `target`, for its owner alone, since code may hold a password."""
    for place, file in source_files(settings).items():
        if (copy := target / place) != file:
            for folder in reversed(place.parents):
                make_private_folder(target / folder)
            write_private(copy, source_of(file))


def _copy_of(reference: str, kept: Path) -> str:
    where, _, name = reference.rpartition(":")
    module = where.replace(".", "/")
    for file in [where] if where.endswith(".py") else [f"{module}.py", f"{module}/__init__.py"]:
        parts = Path(file.lstrip("/")).parts
        for first in range(len(parts)):
            if (copy := kept.joinpath(*parts[first:])).is_file():
                return f"{copy}:{name}"
    return reference


def use_kept_sources(settings: dict[str, Any], kept: Path) -> dict[str, Any]:
    """Returns the settings with the copies in `kept` named in place of the originals."""

    def to_copy(key: str, value: Any) -> Any:
        if not is_reference(value):
            return value
        where = value.rpartition(":")[0]
        return value if not where.endswith(".py") and is_library(where) else _copy_of(value, kept)

    return map_code(settings, to_copy)
