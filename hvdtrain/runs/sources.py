"""Copies of users' code, kept with a run or sweep so that its folder is all that later commands need."""

import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hvdtrain.config.loading import CODE_KEYS
from hvdtrain.config.references import split_file_reference
from hvdtrain.system.files import replacing


def _map_files(value: Any, change: Callable[[Path], Path], key: str = "") -> Any:
    """Plain settings, with `change` applied to the file of each FILE.py:callable."""
    if isinstance(value, dict):
        return {name: _map_files(item, change, f"{key}.{name}".lstrip(".")) for name, item in value.items()}
    if isinstance(value, list):
        return [_map_files(item, change, key) for item in value]
    if key in CODE_KEYS and isinstance(value, str) and (reference := split_file_reference(value)):
        return f"{change(reference[0])}:{reference[1]}"
    return value


def _named_files(settings: dict[str, Any]) -> list[Path]:
    files: list[Path] = []

    def collect(file: Path) -> Path:
        files.append(file.absolute())
        return file

    _map_files(settings, collect)
    return files


def _root(files: list[Path]) -> Path:
    return Path(os.path.commonpath([file.parent for file in files]))


def _imported_from(folder: Path) -> list[Path]:
    """The modules that were found because `folder` is on the import path."""
    files = []
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        stem = str(folder / name.replace(".", "/"))
        if file in (f"{stem}.py", f"{stem}/__init__.py") and name.split(".")[0] != "hvdtrain":
            files.append(Path(file))
    return files


def keep_sources(settings: dict[str, Any], target: Path) -> None:
    """Copy the files that the settings name, and the modules beside them that have been imported."""
    named = _named_files(settings)
    for file in {*named, *(module for path in named for module in _imported_from(path.parent))}:
        copy = target / file.relative_to(_root(named))
        if file.is_file() and copy != file:
            copy.parent.mkdir(parents=True, exist_ok=True)
            with replacing(copy) as draft:
                shutil.copyfile(file, draft)


def use_kept_sources(settings: dict[str, Any], kept: Path) -> dict[str, Any]:
    """The settings, naming the copies in `kept` in place of the originals."""
    named = _named_files(settings)

    def to_copy(file: Path) -> Path:
        copy = kept / file.absolute().relative_to(_root(named))
        return copy if copy.is_file() else file

    return _map_files(settings, to_copy)
