"""A file's bytes by position, whether it is stored as it is or deflated."""

import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from hvdtrain.data.formats.handles import cut_short, read_at, read_exactly_into
from hvdtrain.errors import InputError

_WINDOW_BITS = {"gzip": 31, "zlib": 15, "deflate": -15}
_PIECE = 1 << 20
_COMPRESSED_PIECE = 1 << 16
_FED_PIECE = 1 << 13  # A kept inflater also holds what it had not used of its last input.


def compression_of(head: bytes) -> str | None:
    if head[:3] == b"\x1f\x8b\x08":
        return "gzip"
    if len(head) > 2 and head[0] & 0x8F == 8 and int.from_bytes(head[:2], "big") % 31 == 0:
        try:
            return "zlib" if zlib.decompressobj().decompress(head, 64) else None
        except zlib.error:
            return None
    return None


class Stored:
    def __init__(self, path: str, origin: int = 0) -> None:
        self.path, self.origin = path, origin

    def pieces(self, offset: int = 0) -> Iterator[bytes]:
        """Everything from `offset` to the end."""
        while piece := read_at(self.path, self.origin + offset, _PIECE):
            offset += len(piece)
            yield piece

    def read_into(self, offset: int, out: np.ndarray) -> None:
        read_exactly_into(self.path, self.origin + offset, out)

    def read(self, offset: int, size: int) -> np.ndarray:
        out = np.empty(size, np.uint8)
        self.read_into(offset, out)
        return out


class Deflated(Stored):
    """Keeps the inflater's state (40 KB) at each mark that it passes, so a later read starts nearby."""

    def __init__(self, path: str, kind: str, origin: int = 0, marks: Sequence[int] = ()) -> None:
        super().__init__(path, origin)
        self._bits = _WINDOW_BITS[kind]
        self._marks = np.asarray(marks, np.int64)
        self._points: dict[int, tuple[int, Any]] = {}

    def _resume(self, offset: int) -> tuple[int, int, Any]:
        for mark in self._marks[: np.searchsorted(self._marks, offset, side="right")][::-1]:
            if point := self._points.get(int(mark)):
                return int(mark), point[0], point[1].copy()
        return 0, self.origin, zlib.decompressobj(self._bits)

    def pieces(self, offset: int = 0, stop: int | None = None) -> Iterator[bytes]:
        position, consumed, inflater = self._resume(offset)
        pending = memoryview(b"")
        while stop is None or position < stop:
            pending = pending or memoryview(read_at(self.path, consumed, _COMPRESSED_PIECE))
            if inflater.eof:
                if self._bits != _WINDOW_BITS["gzip"] or pending[:1] != b"\x1f":
                    return
                inflater = zlib.decompressobj(self._bits)  # Gzip files may be concatenated.
            ahead = self._marks[np.searchsorted(self._marks, position, side="right") :]
            limit = min(_PIECE, int(ahead[0]) - position) if len(ahead) else _PIECE
            try:
                piece = inflater.decompress(fed := pending[:_FED_PIECE], limit)
            except zlib.error as error:
                raise InputError(
                    f"{self.path} is damaged near byte {consumed:,} ({error}). Copy it again."
                ) from None
            if not (piece or pending or inflater.eof):
                raise cut_short(self.path, consumed)
            used = len(fed) - len(inflater.unused_data if inflater.eof else inflater.unconsumed_tail)
            consumed, pending = consumed + used, pending[used:]
            start, position = position, position + len(piece)
            if len(ahead) and position == ahead[0] and position not in self._points and not inflater.eof:
                self._points[position] = (consumed, inflater.copy())
            if position > offset:
                yield piece[max(offset - start, 0) : None if stop is None else stop - start]

    def read_into(self, offset: int, out: np.ndarray) -> None:
        rest = out.reshape(-1).view(np.uint8).data
        for piece in self.pieces(offset, offset + len(rest)):
            rest[: len(piece)] = piece
            rest = rest[len(piece) :]
        if rest:
            raise cut_short(self.path, offset + out.nbytes - len(rest))


def open_stream(path: str, compression: str | None, origin: int = 0, marks: Sequence[int] = ()) -> Stored:
    return Deflated(path, compression, origin, marks) if compression else Stored(path, origin)


class Cursor:
    """Reads a stream from its start, keeping count."""

    def __init__(self, stream: Stored) -> None:
        self._pieces = stream.pieces()
        self._buffer = memoryview(b"")
        self.position = 0

    def read(self, size: int) -> bytes:
        found = []
        while size > 0:
            self._buffer = self._buffer or memoryview(next(self._pieces, b""))
            if not self._buffer:
                break
            found.append(self._buffer[:size])
            self._buffer, size = self._buffer[size:], size - len(found[-1])
        self.position += sum(map(len, found))
        return b"".join(found)
