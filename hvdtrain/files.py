"""Paths, and writing files so that a crash leaves either the old content or the new."""

import errno
import hashlib
import json
import math
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from hvdtrain.retries import StorageError, may_pass, open_retrying, read_retrying, retrying

_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+-]+(://|::)")
_OWNER_ONLY, _OWNER_ONLY_FOLDER = 0o600, 0o700


def is_url(place: object) -> bool:
    """Tells a URL, such as s3://bucket/data, from a path."""
    return isinstance(place, str) and _SCHEME.match(place) is not None


def cache_folder() -> Path:
    """Returns the folder where Horovod wheels and data indexes are kept."""
    if chosen := os.environ.get("HVDTRAIN_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hvdtrain"


def sync(path: Path) -> None:
    """Flushes a file, or a folder's entries, to the storage."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network file systems cannot sync a folder.
        if may_pass(error) or error.errno in (errno.ENOSPC, errno.EDQUOT) or not path.is_dir():
            raise
    finally:
        os.close(descriptor)


def draft_name(path: Path) -> Path:
    """Returns an unused hidden name beside `path`. It keeps the suffix, which may choose a file format."""
    return path.with_name(f".{path.stem[:40]}.{uuid.uuid4().hex[:8]}{path.suffix}")


def start_draft(path: Path, private: bool = False) -> Path:
    """Returns a name to write to. What is written there is never more readable than `path` is now.

    A `private` draft is readable by its owner alone.
    """
    draft = draft_name(path)
    original = None
    with suppress(FileNotFoundError):
        original = None if private else path.stat()
    if private or original:
        draft.touch(_OWNER_ONLY, exist_ok=False)
    if original:
        mode = original.st_mode & 0o777 | _OWNER_ONLY
        try:
            if draft.stat().st_gid != original.st_gid:
                os.chown(draft, -1, original.st_gid)
        except OSError:  # Its members must get no more than others do.
            mode &= 0o707 | (mode & 0o007) << 3
        with suppress(OSError):  # Some file systems have no modes.
            draft.chmod(mode)
    return draft


@contextmanager
def replacing(path: Path, private: bool = False) -> Iterator[Path]:
    """Yields a path to write to; it takes the place of `path` once the block succeeds.

    The new file has the permissions of the old one. A `private` one is readable by its owner alone.
    """
    draft = start_draft(path, private)
    try:
        yield draft
        sync(draft)
        draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()


def make_private_folder(path: Path) -> None:
    """Makes a folder that only its owner may enter. That also shields files from an earlier release."""
    path.mkdir(_OWNER_ONLY_FOLDER, parents=True, exist_ok=True)
    if path.stat().st_mode & 0o077:
        with suppress(OSError):  # It may be a colleague's, or on a file system without modes.
            path.chmod(_OWNER_ONLY_FOLDER)


def write_private(path: Path, content: str | bytes) -> None:
    """Writes a file that its owner alone can read, from its first byte on, and atomically."""

    def write() -> None:
        with replacing(path, private=True) as draft:
            draft.write_bytes(content.encode() if isinstance(content, str) else content)

    retrying(write, f"writing {path}")


def unshare(path: Path) -> None:
    """Gives this name its own copy if it is a link or has links. Call it before changing a file in place."""
    if path.is_symlink() and not path.exists():
        path.unlink()
    elif path.is_file() and (path.is_symlink() or path.stat().st_nlink > 1):
        with replacing(path) as draft:
            shutil.copyfile(path, draft)


def write_text(path: Path, text: str) -> None:
    def write() -> None:
        with replacing(path) as draft:
            draft.write_text(text, encoding="utf-8")

    retrying(write, f"writing {path}")


def _finite(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return value


def to_json(value: Any, indent: int | None = None) -> str:
    """Returns strict JSON, which has no NaN or infinity: those become null."""
    return json.dumps(_finite(value), indent=indent)


def write_json(path: Path, value: Any) -> None:
    write_text(path, to_json(value, indent=2) + "\n")


def first_bytes(path: Path, count: int) -> bytes | None:
    """Returns up to `count` bytes from the start of a file, or None if there is no file that can be read."""
    try:
        if not retrying(path.is_file, f"looking for {path}"):
            return None
        with open_retrying(path) as file:
            return file.read(count)
    except StorageError:  # It says nothing about the file.
        raise
    except OSError:
        return None


def sha256_of(path: Path) -> str:
    with open_retrying(path) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_json(path: Path) -> Any:
    """Returns the file's value, or None if it is missing or is not JSON."""
    try:
        return json.loads(read_retrying(path))
    except StorageError:
        raise
    except (OSError, ValueError, RecursionError):
        return None


def inert_cell(text: str) -> str:
    """Returns the text in a form that a spreadsheet will not run as a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
