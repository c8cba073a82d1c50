"""The index of a set of files: built once by all ranks together, shared among them, and cached."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from hvdtrain.data.formats.detect import probe
from hvdtrain.data.formats.handles import forget_handles
from hvdtrain.data.formats.info import FileInfo
from hvdtrain.data.listing import list_files
from hvdtrain.data.selection import Selection
from hvdtrain.errors import InputError
from hvdtrain.system.files import cache_folder, read_json, write_text
from hvdtrain.system.ranks import Ranks, even_part

_VERSION = 1  # Raise it when a probe's result changes.
MOST_FILES = 20_000_000
_READING_KEYS = {"x", "y", "weight", "classes", "csv", "image", "features"}


def _stamp(path: str) -> list[int]:
    try:
        status = Path(path).stat()
    except OSError as error:
        raise InputError(
            f"Cannot read {path}: {error.strerror}. Every rank's host must see the data."
        ) from None
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _probe_all(paths: list[str], selection: Selection, ranks: Ranks) -> list[dict[str, Any]]:
    infos: list[FileInfo] = []
    for path in paths:
        infos.append(probe(path, selection, infos[-1] if infos else None))
        ranks.tick()
    return [vars(info) for info in infos]


def build_index(
    patterns: str | list[str], key: str, selection: Selection, ranks: Ranks
) -> dict[str, FileInfo]:
    forget_handles()
    reading = selection.config.model_dump(include=_READING_KEYS)
    name = hashlib.sha256(json.dumps([_VERSION, patterns, reading, selection.targets]).encode()).hexdigest()[
        :24
    ]
    cache = cache_folder() / "index" / f"{name}.json"

    def survey() -> dict[str, list[Any]]:
        files, cached = list_files(patterns, key), read_json(cache) or {}
        if len(files) > MOST_FILES:
            raise InputError(
                f"{key}: {len(files):,} files, and the limit is {MOST_FILES:,}. Pack them into shards."
            )
        stamps = {path: _stamp(path) for path in files}
        return {
            path: cached[path] if cached.get(path, [None])[0] == stamp else [stamp]
            for path, stamp in stamps.items()
        }

    entries = ranks.from_chief(survey)  # Path -> [stamp, info], without the info where it is not known yet.
    if unknown := [path for path, entry in entries.items() if len(entry) == 1]:
        own = [unknown[index] for index in even_part(len(unknown), ranks.size, ranks.rank)]
        probed = ranks.from_all(lambda: _probe_all(own, selection, ranks))
        for path, info in zip(unknown, (info for infos in probed for info in infos), strict=True):
            entries[path].append(info)
        if ranks.rank == 0:
            with suppress(OSError):  # A read-only home costs time, nothing more.
                cache.parent.mkdir(parents=True, exist_ok=True)
                write_text(cache, json.dumps(entries))
    return {path: FileInfo(**info) for path, (_, info) in entries.items()}
