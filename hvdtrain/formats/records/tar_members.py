"""Going through a tar file once, sample by sample, as WebDataset groups its members."""

import re
import tarfile
from collections.abc import Iterator
from typing import Any, NamedTuple

from hvdtrain.errors import InputError
from hvdtrain.formats.storage.streams import Cursor, Stream

_PIECE = 1 << 20
_NAME = re.compile(r"((?:.*/)?[^./]+)\.([^/]+)")  # A sample's name, and all that follows its first dot.
_LITTER = re.compile(r"__\w+__(/|$)|(readme|licen[cs]e)\.(md|txt)$", re.IGNORECASE)


class Member(NamedTuple):
    offset: int
    content: bytes


class _Forward:
    """As much of a file as tarfile needs to go through it in order."""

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
        """tarfile ends in silence at a damaged header, at a cut, and where a second archive follows."""
        if self.last_read != bytes(tarfile.BLOCKSIZE):
            return False
        return not any(piece.strip(b"\0") for piece in iter(lambda: self.read(_PIECE), b""))


def _members(stream: Stream) -> Iterator[tuple[str, Member]]:
    file: Any = _Forward(stream)
    last = "its start"
    try:
        with tarfile.open(fileobj=file, mode="r:") as archive:
            while (entry := archive.next()) is not None:
                if entry.issym() or entry.islnk() or entry.issparse():
                    raise InputError(
                        f'{stream.path}: "{entry.name}" is a link or a sparse file. Pack plain copies: '
                        "tar --dereference --hard-dereference."
                    )
                if entry.isfile():
                    if len(content := file.read(entry.size)) < entry.size:
                        raise tarfile.ReadError
                    yield entry.name, Member(entry.offset_data, content)
                last = f'"{entry.name}"'
        is_whole = file.is_at_the_end_mark()
    except tarfile.TarError:
        is_whole = False
    if not is_whole:
        raise InputError(
            f"{stream.path} is cut short, damaged or joined to another archive after {last}. Copy or write "
            "it again."
        )


def tar_samples(stream: Stream) -> Iterator[tuple[str, dict[str, Member]]]:
    """Each sample's name, and its members by their extensions in lower case."""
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
