"""Turning bytes into text."""

import chardet

# Given every code page to choose from, a detector misreads a short text with one accented letter.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_DOS_END_MARK = "\x1a"


def encoding_of(content: bytes) -> str | None:
    """The name of the text's codec, or None if the bytes are not text."""
    content = content.rstrip(_DOS_END_MARK.encode())
    found = chardet.detect(
        content, include_encodings=_ENCODINGS, max_bytes=len(content) + 1, compat_names=False
    )
    return found["encoding"]


def decode_text(content: bytes) -> str:
    """Text in UTF-8, UTF-16, UTF-32 or Windows-1252. Raises a ValueError for bytes that are not text."""
    encoding = encoding_of(content)
    if encoding is None:
        raise ValueError("it holds binary data")
    return content.decode(encoding, errors="replace").rstrip(_DOS_END_MARK)
