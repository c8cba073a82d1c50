"""From globs, folders and files to a list of files."""

import glob
import mimetypes
import os
from collections.abc import Iterator
from pathlib import Path

from hvdtrain.errors import InputError, did_you_mean

MOST_FILES = 5_000_000
_LITTER = ("thumbs.db", "desktop.ini", "license", "readme", "readme.txt", "license.txt", "_success")
_LITTER_ENDINGS = (".md", ".json", ".yaml", ".yml", ".crc", ".sha256", ".py", ".log", "_metadata")


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() == "__macosx"


def _is_litter(name: str) -> bool:
    return _is_hidden(name) or name.lower() in _LITTER or name.lower().endswith(_LITTER_ENDINGS)


def _kind(name: str) -> str:
    ending = name.rpartition(".")[2].lower() if "." in name else ""
    return "image" if mimetypes.types_map.get(f".{ending}", "").startswith("image/") else ending


def _leads_back(parent: str, name: str, top: str) -> bool:
    """Whether a link leads to a folder that the walk came through, which would repeat its files."""
    folder = Path(parent, name)
    if not folder.is_symlink():
        return False
    walked = (above for above in folder.parents if above.is_relative_to(top))
    return any(folder.samefile(above) for above in walked)


def _walk(top: str, keep_named_like_litter: bool) -> Iterator[str]:
    """A folder called "license" may be a class. Its files count if they are of a kind with the others."""

    def refuse(error: OSError) -> None:
        raise InputError(f"Cannot list {error.filename}: {error.strerror}.")

    kinds: set[str] = set()
    doubtful: list[str] = []
    for parent, folders, names in os.walk(top, onerror=refuse, followlinks=True):
        is_passed_over = _is_hidden if keep_named_like_litter else _is_litter
        folders[:] = [
            name for name in folders if not (is_passed_over(name) or _leads_back(parent, name, top))
        ]
        names = [name for name in names if not _is_litter(name)]
        if any(map(_is_litter, Path(parent).relative_to(top).parts)):
            doubtful += (f"{parent}/{name}" for name in names)
        else:
            kinds.update(map(_kind, names))
            yield from (f"{parent}/{name}" for name in names)
    yield from (path for path in doubtful if _kind(Path(path).name) in kinds)


def _matching(pattern: str, keep_named_like_litter: bool) -> Iterator[str]:
    matches = [pattern] if Path(pattern).exists() else glob.iglob(pattern, recursive=True)  # noqa: PTH207
    for match in matches:
        if Path(match).is_dir():
            yield from _walk(match, keep_named_like_litter)
        else:
            yield match


def _nothing_found(key: str, pattern: str) -> InputError:
    path = Path(pattern)
    nearest = next(parent for parent in (path, *path.parents) if parent.is_dir())
    held = sorted(entry.name for entry in nearest.iterdir())
    wanted = next(iter(path.relative_to(nearest).parts), "")
    hint = did_you_mean(wanted, held) or f" {nearest} holds: {', '.join(held[:8]) or 'nothing'}."
    return InputError(f"{key}: no data files at {pattern}.{hint}")


def list_files(patterns: str | list[str], key: str, keep_named_like_litter: bool = True) -> list[str]:
    """Each pattern's files in name order. A file that two patterns match counts once."""
    files: dict[str, None] = {}
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        found: set[str] = set()
        for path in _matching(pattern, keep_named_like_litter):
            found.add(path)
            if len(found) > MOST_FILES:
                break
        if not found:
            raise _nothing_found(key, pattern)
        files.update(dict.fromkeys(sorted(found)))
        if len(files) > MOST_FILES:
            raise InputError(f"{key}: over {MOST_FILES:,} files, which is the limit. Pack them into shards.")
    if not files:
        raise InputError(f"{key}: the list of files is empty.")
    return list(files)
