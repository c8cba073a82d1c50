"""The list of what we wrote in a folder. We replace or delete only the files that are on it.

It is the hidden folder `.hvdtrain`, with an entry for each name, so that processes on several hosts never
change one file. An entry holds digests of the content, since a name alone would claim a user's later edit.
"""

import hashlib
import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from hvdtrain.files import cache_folder, first_bytes, read_json, sha256_of, to_json, write_text
from hvdtrain.retries import StorageError, retrying
from hvdtrain.runs.migrations.unlisted_files import files_of_earlier_releases, is_of_earlier_release

LIST = ".hvdtrain"
_ANY_CONTENT = "*"  # For a file that grows, or whose content is never the user's.
_MOST_BLANK_BYTES = 1 << 20
FOLDER_DRAFT = ".hvdtrain-draft"  # It starts the name of one that is written inside the output.


def _digest(path: Path) -> str | None:
    try:
        if retrying(path.is_file, f"looking for {path}"):
            return sha256_of(path)
    except StorageError:  # It says nothing of whose the file is.
        raise
    except OSError:
        pass
    return None


def _entry(path: Path) -> Path:
    return path.parent / LIST / path.name


def _has_list(folder: Path) -> bool:
    return retrying((folder / LIST).is_dir, f"looking in {folder}")


def _listed(path: Path) -> list[Any]:
    digests = read_json(_entry(path))
    return digests if isinstance(digests, list) else []


def is_blank(path: Path) -> bool:
    """Returns whether a file holds nothing to lose. A crash can leave one empty or filled with zeros."""
    content = first_bytes(path, _MOST_BLANK_BYTES + 1)
    return content is not None and len(content) <= _MOST_BLANK_BYTES and not content.strip(b"\0 \t\r\n")


def is_ours(path: Path) -> bool:
    if not _has_list(path.parent):
        return is_of_earlier_release(path)
    digests = _listed(path)
    return bool(digests) and (path.is_file() if _ANY_CONTENT in digests else _digest(path) in digests)


def _write_entry(path: Path, digests: list[str | None]) -> None:
    if not _has_list(path.parent):
        earlier = files_of_earlier_releases(path.parent)
        retrying(lambda: (path.parent / LIST).mkdir(exist_ok=True), f"writing in {path.parent}")
        for file in earlier:
            write_text(_entry(file), json.dumps([_ANY_CONTENT]))
    write_text(_entry(path), json.dumps(digests))


def claim_name(path: Path) -> None:
    """Lists the name, so that whatever is written under it from now on counts as ours."""
    if _listed(path) != [_ANY_CONTENT]:
        _write_entry(path, [_ANY_CONTENT])


def note_content(path: Path, content: bytes) -> None:
    """Lists content that is about to be written. The present content stays listed, in case that fails."""
    present = [_digest(path)] if is_ours(path) else []
    _write_entry(path, [*present, hashlib.sha256(content).hexdigest()])


def write_listed(path: Path, text: str) -> None:
    note_content(path, text.encode())
    write_text(path, text)


def write_listed_json(path: Path, value: Any) -> None:
    write_listed(path, to_json(value, indent=2) + "\n")


# An output may go into any folder, where a list would be litter. So the cache keeps a receipt for each.


def _content_digest(files: Iterable[Path], start: bytes = b"") -> str:
    digest = hashlib.sha256(start)
    for path in files:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def without_drafts(folder: Path) -> list[Path]:
    return [entry for entry in folder.iterdir() if not entry.name.startswith(FOLDER_DRAFT)]


def _is_plain_folder(output: Path) -> bool:
    return output.is_dir() and not (output / "saved_model.pb").exists()


def _receipts_for(folder: Path) -> Path:
    """Returns where a folder's receipts lie. That goes by its place, so a foreign folder need not be read."""
    return cache_folder() / "outputs" / _content_digest([], os.fsencode(folder.resolve()))


def _receipt(output: Path) -> Path:
    if _is_plain_folder(output):
        within = (path for entry in without_drafts(output) for path in [entry, *entry.rglob("*")])
        files = sorted(path for path in within if path.is_symlink() or not path.is_dir())
        names = "\0".join(str(path.relative_to(output)) for path in files)
        return _receipts_for(output) / _content_digest(files, os.fsencode(names))
    parts = [output / "saved_model.pb", output / "variables/variables.index"]
    return cache_folder() / "outputs" / _content_digest([output] if output.is_file() else parts)


def leave_receipt(output: Path) -> None:
    with suppress(OSError):  # Without one, a rerun keeps a backup.
        receipt = _receipt(output)
        receipt.parent.mkdir(parents=True, exist_ok=True)
        receipt.touch()


def has_receipt(output: Path) -> bool:
    try:
        return (not _is_plain_folder(output) or _receipts_for(output).exists()) and _receipt(output).exists()
    except OSError:
        return False
