"""Going through a tar file once, sample by sample, as WebDataset groups its members."""

import re
import tarfile
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from hvdtrain.errors import InputError
from hvdtrain.formats.storage.streams import Cursor, Deflated, Stream

_PIECE = 1 << 20
_MOST_HELD_BYTES = 256 << 20
_NAME = re.compile(r"((?:.*/)?[^./]+)\.([^/]+)")  # A sample's name, and all that follows its first dot.
_LITTER = re.compile(r"__\w+__(/|$)|(readme|licen[cs]e)\.(md|txt)$", re.IGNORECASE)


class Member(NamedTuple):
    offset: int
    content: bytes


Samples = Iterator[tuple[str, dict[str, Member]]]  # Each has a name, and members by their extensions.


class ApartError(Exception):
    """A sample's members are not neighbours."""


class _Forward:
    """Gives a stream as much of a file's interface as tarfile needs to go through it in order."""

    def __init__(self, stream: Stream) -> None:
        self._cursor = Cursor(stream)
        self.last_read = b""

    def tell(self) -> int:
        return self._cursor.position

    def seek(self, position: int) -> None:
        while self._cursor.read(min(position - self.tell(), _PIECE)):
            pass

    def read(self, size: int) -> bytes:
        self.last_read = self._cursor.read(size)
        return self.last_read

    def is_at_the_end_mark(self) -> bool:
        """Returns whether tarfile stopped at the end mark, and only zeros follow.

        tarfile also stops silently at a damaged header, at a cut, and where a second archive follows.
        """
        if self.last_read != bytes(tarfile.BLOCKSIZE):
            return False
        return not any(piece.strip(b"\0") for piece in iter(lambda: self.read(_PIECE), b""))


def _member(entry: tarfile.TarInfo, file: _Forward, path: str) -> Member | None:
    """Reads the member whose header has just been read, or returns None if it is no file."""
    if entry.issym() or entry.islnk() or entry.issparse():
        raise InputError(
            f'{path}: "{entry.name}" is a link or a sparse file. Pack plain copies: '
            "tar --dereference --hard-dereference."
        )
    if not entry.isfile():
        return None
    if len(content := file.read(entry.size)) < entry.size:
        raise tarfile.ReadError
    return Member(entry.offset_data, content)


def _members(stream: Stream) -> Iterator[tuple[str, Member]]:
    file: Any = _Forward(stream)
    last = "its start"
    try:
        with tarfile.open(fileobj=file, mode="r:") as archive:
            while (entry := archive.next()) is not None:
                if member := _member(entry, file, stream.path):
                    yield entry.name, member
                last = f'"{entry.name}"'
        is_whole = file.is_at_the_end_mark()
    except tarfile.TarError:
        is_whole = False
    if not is_whole:
        raise InputError(
            f"{stream.path} is cut short, damaged or joined to another archive after {last}. Copy or write "
            "it again."
        )


def neighbours(stream: Stream) -> Samples:
    """Yields each run of members that share a name. Extensions come in lower case."""
    name = ""
    members: dict[str, Member] = {}
    for path, member in _members(stream):
        parts = _NAME.fullmatch(path)
        if parts is None or _LITTER.match(path.removeprefix("./")):
            continue
        if parts[1] != name and members:
            yield name, members
            members = {}
        name, extension = parts[1], parts[2].lower()
        if extension in members:
            raise InputError(f'{stream.path} holds "{path}" twice. Give each sample a name of its own.')
        members[extension] = member
    if members:
        yield name, members


def whole_neighbours(stream: Stream) -> Samples:
    """Yields what `neighbours` does, but raises ApartError once a name comes back with other members.

    A name that comes back with the same members is a new sample.
    """
    seen: dict[str, frozenset[str]] = {}
    for name, members in neighbours(stream):
        if name in seen and seen[name].isdisjoint(members):
            raise ApartError
        seen[name] = frozenset(members)
        yield name, members


def _places_by_name(stream: Stream) -> dict[str, dict[str, tuple[int, int]]]:
    places: dict[str, dict[str, tuple[int, int]]] = {}
    for name, members in neighbours(stream):
        own = places.setdefault(name, {})
        if twice := own.keys() & members.keys():
            raise InputError(
                f'{stream.path} holds "{name}.{min(twice)}" twice, and its members are not sorted. Give each '
                "sample a name of its own."
            )
        own |= {extension: (offset, len(content)) for extension, (offset, content) in members.items()}
    return places


def gathered(stream: Stream) -> Samples:
    """Yields the samples in the order of their first members, wherever the others lie."""
    places = _places_by_name(stream)
    read: Callable[[int, int], bytes] = stream.read_between
    if isinstance(stream, Deflated):
        end = max(sum(place) for own in places.values() for place in own.values())
        if end > _MOST_HELD_BYTES:
            raise InputError(
                f"{stream.path} has the members of a sample apart, so it can only be inflated whole, and it "
                "holds over 256 MB. Unpack it with gunzip, or pack it with tar --sort=name."
            )
        whole = stream.read_between(0, end)
        read = lambda start, stop: whole[start:stop]  # noqa: E731
    for name, own in places.items():
        yield name, {extension: Member(at, read(at, at + size)) for extension, (at, size) in own.items()}
