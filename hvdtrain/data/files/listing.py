"""From globs, folders, files and URLs to a list of files. A Zarr store counts as one file."""

import glob
import mimetypes
import os
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

from hvdtrain.errors import InputError, did_you_mean
from hvdtrain.files import is_url
from hvdtrain.formats.selection import leaves
from hvdtrain.formats.storage.locations import ZARR_MARKERS, is_zarr_store, remote, url_of
from hvdtrain.redaction import HIDDEN

MOST_FILES = 5_000_000
# Runs of earlier releases pass over these alone, so further names belong in `leftovers.py`.
_LITTER = ("thumbs.db", "desktop.ini", "license", "readme", "readme.txt", "license.txt", "_success")
_LITTER_ENDINGS = (".md", ".json", ".yaml", ".yml", ".crc", ".sha256", ".py", ".log", "_metadata")
_Level = tuple[str, list[str], list[str]]  # A folder, and the folders and files in it.


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() == "__macosx"


def is_litter(name: str) -> bool:
    return _is_hidden(name) or name.lower() in _LITTER or name.lower().endswith(_LITTER_ENDINGS)


def is_files(given: Any) -> bool:
    if isinstance(given, list):
        return all(isinstance(item, str) for item in given)
    return isinstance(given, str)


def kind_of(name: str) -> str:
    """Returns "image" for the name of any image, and otherwise its ending."""
    ending = name.rpartition(".")[2].lower() if "." in name else ""
    return "image" if mimetypes.types_map.get(f".{ending}", "").startswith("image/") else ending


def _leads_back(parent: str, name: str, top: str) -> bool:
    """Returns whether a link leads to a folder that the walk came through, which would repeat its files."""
    folder = Path(parent, name)
    if not folder.is_symlink():
        return False
    walked = (above for above in folder.parents if above.is_relative_to(top))
    return any(folder.samefile(above) for above in walked)


def _local_levels(top: str) -> Iterator[_Level]:
    def refuse(error: OSError) -> None:
        raise InputError(f"Cannot list {error.filename}: {error.strerror}.")

    for parent, folders, names in os.walk(top, onerror=refuse, followlinks=True):
        folders[:] = [name for name in folders if not _leads_back(parent, name, top)]
        yield parent, folders, names


def _remote_levels(system: Any, top: str) -> Iterator[_Level]:
    """Walks a remote folder. Like os.walk, it skips the folders that the caller removes from the list."""
    folders: list[str] = []
    names: list[str] = []
    for entry in system.ls(top, detail=True):
        # Some tools mark a folder with an empty object of its name.
        if entry["name"].strip("/") != top.strip("/"):
            name = entry["name"].rstrip("/").rpartition("/")[2]
            (folders if entry["type"] == "directory" else names).append(name)
    yield top, folders, names
    for name in folders:
        yield from _remote_levels(system, f"{top}/{name}")


def _holds_results(folders: list[str], names: list[str]) -> bool:
    """Returns whether a folder with these entries is a run's or a sweep's."""
    is_run = "run.json" in names and (".hvdtrain" in folders or "checkpoints" in folders)
    return is_run or ("sweep.json" in names and "source" in folders)


def _walk(top: str, levels: Iterable[_Level]) -> Iterator[str]:
    """Yields the files and Zarr stores under `top`, without litter and the folders of runs and sweeps.

    A folder called "license" may be a class, so its files count if other folders hold files of their kind.
    """
    kinds: set[str] = set()
    doubtful: list[str] = []
    for parent, folders, names in levels:
        if any(marker in names for marker in ZARR_MARKERS):
            folders.clear()
            yield parent.rstrip("/")
            continue
        if _holds_results(folders, names):
            folders.clear()
            continue
        folders[:] = [name for name in folders if not _is_hidden(name)]
        names = [name for name in names if not is_litter(name)]
        if any(map(is_litter, Path(parent).relative_to(top).parts)):
            doubtful += (f"{parent}/{name}" for name in names)
        else:
            kinds.update(map(kind_of, names))
            yield from (f"{parent}/{name}" for name in names)
    yield from (path for path in doubtful if kind_of(Path(path).name) in kinds)


def _local_matches(pattern: str) -> Iterator[str]:
    matches = [pattern] if Path(pattern).exists() else glob.iglob(pattern, recursive=True)  # noqa: PTH207
    for match in matches:
        if Path(match).is_dir():
            yield from _walk(match, _local_levels(match))
        else:
            yield match


def _remote_matches(url: str) -> Iterator[str]:
    system, pattern = remote(url)
    if system.isfile(pattern) or (url.endswith(".zarr") and is_zarr_store(url)):
        yield url
        return
    if glob.has_magic(pattern):
        matches = {name: entry["type"] for name, entry in system.glob(pattern, detail=True).items()}
    else:
        matches = {pattern: "directory"} if system.isdir(pattern) else {}
    for match, kind in matches.items():
        # As on a disk, a wildcard matches no hidden name.
        if any(name.startswith(".") for name in match.split("/")) and "/." not in pattern:
            continue
        top = match.rstrip("/")
        names = _walk(top, _remote_levels(system, top)) if kind == "directory" else [match]
        yield from (url_of(name, like=url) for name in names)


def _matching(pattern: str, key: str) -> Iterator[str]:
    if not is_url(pattern):
        yield from _local_matches(pattern)
        return
    try:
        yield from _remote_matches(pattern.rstrip("/"))
    except InputError:
        raise
    except FileNotFoundError:
        return
    except Exception as error:  # Each store's library has different errors for credentials and connections.
        raise InputError(
            f"{key}: cannot list {pattern}: {error}. Check the address, the connection and the credentials."
        ) from error


def _without_parts_of_stores(paths: set[str]) -> list[str]:
    """Returns the paths sorted, without those inside a Zarr store, which a glob such as ** also matches."""

    @cache
    def is_in_a_store(folder: str) -> bool:
        return bool(folder) and (folder in paths or is_in_a_store(folder.rpartition("/")[0]))

    places = (path.rpartition("/") for path in paths)
    return sorted(
        folder + slash + name
        for folder, slash, name in places
        if name not in ZARR_MARKERS and not is_in_a_store(folder)
    )


def _nothing_found(key: str, pattern: str) -> InputError:
    if is_url(pattern):
        return InputError(f"{key}: no data files at {pattern}. Check the address, and that you may list it.")
    path = Path(pattern)
    nearest = next(parent for parent in (path, *path.parents) if parent.is_dir())
    held = sorted(entry.name for entry in nearest.iterdir())
    wanted = next(iter(path.relative_to(nearest).parts), "")
    hint = did_you_mean(wanted, held) or f" {nearest} holds: {', '.join(held[:8]) or 'nothing'}."
    return InputError(f"{key}: no data files at {pattern}.{hint}")


def common_folder(paths: list[str]) -> str:
    """Returns the folder that holds all the paths, with a slash at its end, or "" if there is none."""
    start = os.path.commonprefix(paths)  # noqa: RUF071  (commonpath would spoil a URL)
    return start[: start.rfind("/") + 1]


def files_by_pattern(patterns: str | list[str], key: str) -> dict[str, list[str]]:
    """Returns each pattern's files in name order. `membership.py` decides which of them are data."""
    files: dict[str, list[str]] = {}
    for pattern in leaves(patterns):
        if HIDDEN in pattern:
            raise InputError(
                f"{key}: the run recorded {pattern}, without its password or signature. Give the data "
                f"again, with --data or {key}=URL."
            )
        found: set[str] = set()
        for path in _matching(pattern, key):
            found.add(path)
            if len(found) > MOST_FILES:
                break
        if not found:
            raise _nothing_found(key, pattern)
        files[pattern] = _without_parts_of_stores(found)
        if sum(map(len, files.values())) > MOST_FILES:
            raise InputError(f"{key}: over {MOST_FILES:,} files, which is the limit. Pack them into shards.")
    if not any(files.values()):
        raise InputError(f"{key}: the list of files is empty.")
    return files


def list_files(patterns: str | list[str], key: str) -> list[str]:
    """Returns all that the patterns find. A file that two of them match counts once."""
    return list(dict.fromkeys(path for paths in files_by_pattern(patterns, key).values() for path in paths))
