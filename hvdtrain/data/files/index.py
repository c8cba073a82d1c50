"""The index of a set of files: built once by all ranks together, shared among them, and cached."""

import hashlib
import json
from array import array
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from hvdtrain.cluster.ranks import Ranks, even_part
from hvdtrain.data.files.listing import common_folder
from hvdtrain.data.files.membership import data_files, require_no_image_table
from hvdtrain.files import cache_folder, make_private_folder, replacing
from hvdtrain.formats.detect import info_from_json, probe
from hvdtrain.formats.info import FileInfo
from hvdtrain.formats.selection import Selection, leaves
from hvdtrain.formats.storage.handles import forget_handles
from hvdtrain.formats.storage.side_files import SideFiles, side_path, stamp_if_there
from hvdtrain.formats.storage.stamps import Stamp, stamps_of

_VERSION = 12  # Raise it when a probe's result changes.
_PROBED_SETTINGS = {"x", "y", "weight", "classes", "csv", "image", "features", "missing"} | {
    *("categorical", "text", "split_by", "per_file", "paths", "pad", "patch", "id", "may_differ")
}
_PAGE_FILES = 20_000  # The index travels and is cached in pages, so it is never held twice.
_LookAt = Callable[[str, FileInfo[Any] | None], FileInfo[Any]]  # It gets the previous file's info too.


class _Entry(NamedTuple):
    path: str
    stamp: Stamp
    info: str | None  # This is JSON, or None until the file has been probed.


class Index:
    """A numbered list of files. Files that are alike, as most images of a class are, share one FileInfo."""

    def __init__(self, cache: Path, root: str) -> None:
        self.cache = cache
        self.root = root  # The folder that holds all the files, with a slash at its end.
        self.paths: list[str] = []
        self.infos: list[FileInfo[Any]] = []  # Each distinct info is here once.
        self.first_paths: list[str] = []  # For each of `infos`, the first file that has it.
        self.info_numbers = array("i")  # For each file, its place in `infos`.
        self._stamps = array("q")

    def info(self, file: int) -> FileInfo[Any]:
        return self.infos[self.info_numbers[file]]

    def stamp(self, file: int) -> Stamp:
        return Stamp(*self._stamps[3 * file : 3 * file + 3])

    def add(self, entry: _Entry, known: dict[str, int]) -> None:
        """Appends a file. `known` maps the JSON of each info to its place in `infos`."""
        assert entry.info is not None
        if entry.info not in known:
            known[entry.info] = len(self.infos)
            self.infos.append(info_from_json(entry.info))
            self.first_paths.append(entry.path)
        self.paths.append(entry.path)
        self.info_numbers.append(known[entry.info])
        self._stamps.extend(entry.stamp)


def _cache_path(files: Any, selection: Selection) -> Path:
    """Returns the cache's path, named for all that a probe's result depends on besides the files' bytes."""
    config = selection.config
    settings = [
        _VERSION,
        files,
        config.model_dump(include=_PROBED_SETTINGS),
        config.transform is not None,
        selection.targets,
        selection.text_targets,
        selection.schema.rules.number,
    ]
    name = hashlib.sha256(json.dumps(settings).encode()).hexdigest()[:24]
    return cache_folder() / "index" / f"{name}.jsonl"


def _pack(entries: list[_Entry]) -> list[Any]:
    """Returns a page of entries as JSON values, with each distinct info once."""
    numbers: dict[str | None, int] = {}
    rows = [[path, *stamp, numbers.setdefault(info, len(numbers))] for path, stamp, info in entries]
    return [list(numbers), rows]


def _unpack(page: list[Any]) -> list[_Entry]:
    infos, rows = page
    return [_Entry(path, Stamp(*stamp), infos[number]) for path, *stamp, number in rows]


def _read_cache(cache: Path) -> dict[str, str | None]:
    """Returns the cached infos by `_cache_key`. A missing or damaged cache only gives fewer of them."""
    known = {}
    with suppress(OSError, ValueError, TypeError, LookupError), cache.open("rb") as lines:
        for line in lines:
            infos, rows = json.loads(line)
            for key, number in rows:
                known[key] = infos[number]
    return known


def _cache_key(path: str, stamp: Stamp) -> str:
    """Returns a digest that the cache holds in place of the path, which may be a URL with a password."""
    return hashlib.blake2b(ascii((path, *stamp)).encode(), digest_size=15).hexdigest()


def _write_cache(index: Index, texts: list[str], unsettled: set[str]) -> None:
    """Writes the cache so that only its owner can read it, since the infos tell about the data."""

    def is_vouched_for(file: int) -> bool:
        # A stamp says nothing of the files that a file links to or a folder holds: look at those each time.
        info = index.info(file)
        if info.linked_files or info.members is not None or index.paths[file] in unsettled:
            return False
        return all(stamp.is_settled for stamp in info.side_files.values() if stamp)

    def page(files: range) -> list[Any]:
        numbers: dict[str, int] = {}
        rows = []
        for file in filter(is_vouched_for, files):
            number = numbers.setdefault(texts[index.info_numbers[file]], len(numbers))
            rows.append([_cache_key(index.paths[file], index.stamp(file)), number])
        return [list(numbers), rows]

    files = range(len(index.paths))
    with suppress(OSError):  # A read-only home costs time, nothing more.
        make_private_folder(index.cache.parent)
        with replacing(index.cache, private=True) as draft, draft.open("w", encoding="ascii") as lines:
            for start in files[::_PAGE_FILES]:
                print(json.dumps(page(files[start : start + _PAGE_FILES])), file=lines)


@lru_cache(1024)
def _side_files_in(info: str) -> SideFiles:
    return {name: stamp and Stamp(*stamp) for name, stamp in json.loads(info)["side_files"].items()}


def _survey(paths: list[str], cache: Path) -> Iterator[list[Any]]:
    """Yields pages of the files, with the infos that the cache has for them as they are now."""
    cached = _read_cache(cache)
    stamp_now = lru_cache(1024)(stamp_if_there)  # The shards of a folder have the same side files.

    def entry(path: str, stamp: Stamp) -> _Entry:
        info = cached.get(_cache_key(path, stamp))
        side_files = _side_files_in(info) if info else {}
        is_current = all(stamp_now(side_path(path, name)) == then for name, then in side_files.items())
        return _Entry(path, stamp, info if is_current else None)

    for start in range(0, len(paths), _PAGE_FILES):
        page = paths[start : start + _PAGE_FILES]
        yield _pack(list(map(entry, page, stamps_of(page))))


def _probe_share(entries: list[_Entry], look_at: _LookAt, ranks: Ranks) -> list[Any]:
    probed = []
    info = None
    for number in even_part(len(entries), ranks.size, ranks.rank):
        info = look_at(entries[number].path, info)
        probed.append(entries[number]._replace(info=info.to_json()))
        ranks.tick()
    return _pack(probed)


def build_index(patterns: str | list[str], key: str, selection: Selection, ranks: Ranks) -> Index:
    paths: list[str] = []  # Only the chief has them at first.

    def find_files() -> str:
        paths.extend(
            selection.schema.rules.kept_files(data_files(patterns, key, selection), leaves(patterns))
        )
        require_no_image_table(paths, key, selection.schema.rules)
        return common_folder(paths)

    root = ranks.from_chief(find_files)
    index = Index(_cache_path([patterns, root], selection), root)
    return _filled(index, paths, lambda path, previous: probe(path, selection, previous, root), ranks)


def index_listed_files(
    paths: list[str], tables: Any, keys: dict[str, str], selection: Selection, ranks: Ranks
) -> Index:
    """Indexes distinct files that give `keys`, whatever the files are called. `tables` names the cache."""
    index = Index(_cache_path([tables, keys], selection), root="")
    return _filled(index, paths, lambda path, previous: probe(path, selection, previous, keys=keys), ranks)


def _filled(index: Index, paths: list[str], look_at: _LookAt, ranks: Ranks) -> Index:
    forget_handles()
    pages = _survey(paths, index.cache)
    known: dict[str, int] = {}
    unsettled: set[str] = set()
    has_news = False
    while page := ranks.from_chief(lambda: next(pages, None)):
        entries = {entry.path: entry for entry in _unpack(page)}
        if unknown := [entry for entry in entries.values() if entry.info is None]:
            has_news = True
            unsettled.update(entry.path for entry in unknown if not entry.stamp.is_settled)
            for share in ranks.from_all(partial(_probe_share, unknown, look_at, ranks)):
                entries.update((entry.path, entry) for entry in _unpack(share))
        for entry in entries.values():
            index.add(entry, known)
        ranks.tick()
    if has_news and ranks.rank == 0:
        _write_cache(index, list(known), unsettled)
    return index
