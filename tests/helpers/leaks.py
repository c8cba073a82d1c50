"""Searching all that we wrote for a secret, in whatever wrapping."""

import base64
import binascii
import email
import gzip
import html
import io
import json
import re
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

_BASE64 = re.compile(rb"[A-Za-z0-9+/]{16,}")


def _spellings(secret):
    texts = {secret, quote(secret, safe=""), html.escape(secret), json.dumps(secret)[1:-1]}
    return [text.encode() for text in texts] + [secret.encode("utf-32-le")]  # NumPy stores text so.


def _unwrapped(content):
    if zipfile.is_zipfile(io.BytesIO(content)):
        with suppress(zipfile.BadZipFile, ValueError), zipfile.ZipFile(io.BytesIO(content)) as archive:
            yield from map(archive.read, archive.namelist())
    for inflate in (gzip.decompress, zlib.decompress):
        with suppress(OSError, EOFError, zlib.error):
            yield inflate(content)
    if b"MIME-Version:" in content[:2000]:
        parts = email.message_from_bytes(content).walk()
        yield from filter(None, (part.get_payload(decode=True) for part in parts))
    for word in _BASE64.findall(content):
        for start in range(4):  # Other letters may stand right before it.
            with suppress(binascii.Error):
                yield base64.b64decode(word[start:] + b"==")


def holds(secret, content, depth=3):
    """Looks in the bytes, and in the zip, gzip, mail and base64 that they hold."""
    if any(spelling in content for spelling in _spellings(secret)):
        return True
    return depth > 0 and any(holds(secret, inner, depth - 1) for inner in _unwrapped(content))


def files_holding(secret, folder):
    """Returns the files below `folder` that have the secret in their content or name, as relative names."""
    names = {path.relative_to(folder).as_posix(): path for path in Path(folder).rglob("*") if path.is_file()}
    return sorted(name for name, path in names.items() if secret in name or holds(secret, path.read_bytes()))


def open_to_others(folder):
    """Returns `folder` and what is below it, where their modes give others any right."""
    return sorted(path for path in (Path(folder), *Path(folder).rglob("*")) if path.stat().st_mode & 0o077)
