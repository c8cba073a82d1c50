"""Finding the files that hold the same samples, such as part0_x.npy and part0_y.npy."""

import re
from array import array
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from hvdtrain.data.selection import config_key
from hvdtrain.errors import InputError

if TYPE_CHECKING:
    from hvdtrain.data.index import Index

_SEPARATORS = r"[-_./ ]"


def split_name(path: str, words: Mapping[str, str]) -> tuple[list[str], str]:
    """The keys whose word is in a file's name or folder, and the rest of the path, which pairs it."""
    for depth in (1, 2):
        tail = "/".join(Path(path).parts[-depth:])
        for word in sorted(dict.fromkeys(words.values()), key=len, reverse=True):
            pattern = rf"(?:^|(?<={_SEPARATORS})){re.escape(word)}(?={_SEPARATORS}|\d|$)"
            rest, found = re.subn(pattern, "", tail, count=1, flags=re.IGNORECASE)
            if found:
                keys = [key for key in words if words[key] == word]
                return keys, path.removesuffix(tail) + re.sub(r"idx\d|\.gz$", "", rest)
    return [], path


class Groups:
    """The files of each part, by their numbers in the index. Most parts have one."""

    def __init__(self) -> None:
        self._files = array("i")
        self._edges = array("i", [0])

    def append(self, files: list[int]) -> None:
        self._files.extend(files)
        self._edges.append(len(self._files))

    def __len__(self) -> int:
        return len(self._edges) - 1

    def __getitem__(self, part: int) -> list[int]:
        return self._files[self._edges[part] : self._edges[part + 1]].tolist()

    def __iter__(self) -> Iterator[list[int]]:
        return map(self.__getitem__, range(len(self)))


def _require_complete(group: list[int], index: "Index", key: str) -> None:
    infos = [index.info(file) for file in group]
    held = [name for info in infos for name in info.fields]
    for name, word in infos[0].pairing_words.items():
        if name not in held:
            raise InputError(
                f'{config_key(name)}: {key} has no "{word}" file to go with {index.paths[group[0]]}. '
                "Name the files alike, such as part0_x.npy and part0_y.npy."
            )
    if len(held) > len(set(held)) or len({info.length for info in infos}) > 1:
        listing = ", ".join(f"{index.paths[file]} ({index.info(file).length})" for file in group)
        raise InputError(f"{key}: these files should hold one array each, of the same samples: {listing}.")


def pair_up(index: "Index", key: str, targets: bool) -> Groups:
    """In the order of each group's first file, and without those that hold no samples."""
    by_shared_name: dict[str, list[int]] = {}
    for file, path in enumerate(index.paths):
        info = index.info(file)
        if info.pairing_words and (info.fields or targets):
            by_shared_name.setdefault(split_name(path, info.pairing_words)[1], []).append(file)
    by_first_file = {group[0]: group for group in by_shared_name.values()}
    # Beside files that are used, one such as ids.npy is passed over. Alone, it is reported.
    is_any_used = any(info.fields for info in index.infos)

    groups = Groups()
    for file in range(len(index.paths)):
        info = index.info(file)
        if not info.pairing_words:
            group = [file]
        elif file not in by_first_file:
            continue
        else:
            group = by_first_file[file]
            if is_any_used and not any(index.info(member).fields for member in group):
                continue
            _require_complete(group, index, key)
        if info.length:
            groups.append(group)
    return groups
