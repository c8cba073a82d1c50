"""From globs, folders and files to a list of files."""

import glob
import os
from collections.abc import Iterator
from pathlib import Path

from hvdtrain.errors import InputError, did_you_mean

_LITTER = (
    "thumbs.db",
    "desktop.ini",
    "license",
    "readme",
    "readme.txt",
    "license.txt",
    "_success",
    "__macosx",
)
_LITTER_ENDINGS = (".md", ".json", ".yaml", ".yml", ".crc", ".sha256", ".py", ".log", "_metadata")


def _is_litter(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in _LITTER or name.lower().endswith(_LITTER_ENDINGS)


def _walk(folder: str) -> Iterator[str]:
    def refuse(error: OSError) -> None:
        raise InputError(f"Cannot list {error.filename}: {error.strerror}.")

    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        folders[:] = [name for name in folders if not _is_litter(name)]
        yield from (f"{parent}/{name}" for name in files if not _is_litter(name))


def _nothing_found(key: str, pattern: str) -> InputError:
    path = Path(pattern)
    nearest = next(parent for parent in (path, *path.parents) if parent.is_dir())
    held = sorted(entry.name for entry in nearest.iterdir())
    wanted = next(iter(path.relative_to(nearest).parts), "")
    hint = did_you_mean(wanted, held) or f" {nearest} holds: {', '.join(held[:8]) or 'nothing'}."
    return InputError(f"{key}: no data files at {pattern}.{hint}")


def list_files(patterns: str | list[str], key: str) -> list[str]:
    """Each pattern's files in name order. A file that two patterns match counts once."""
    files: list[str] = []
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        matches = [pattern] if Path(pattern).exists() else glob.glob(pattern, recursive=True)  # noqa: PTH207
        found = sorted(
            file for match in matches for file in (_walk(match) if Path(match).is_dir() else [match])
        )
        if not found:
            raise _nothing_found(key, pattern)
        files += found
    if not files:
        raise InputError(f"{key}: the list of files is empty.")
    return list(dict.fromkeys(files))
