"""Copying data files to a host's own disk."""

import hashlib
import os
import shutil
from pathlib import Path

from hvdtrain.errors import InputError
from hvdtrain.system.files import replacing
from hvdtrain.system.ranks import Ranks


def staged_path(path: str, root: Path) -> str:
    return f"{root}/{hashlib.sha256(os.fsencode(path)).hexdigest()[:24]}"


def _is_current(copy: Path, original: Path) -> bool:
    if not copy.exists():
        return False
    copied, now = copy.stat(), original.stat()
    is_alike = (copied.st_size, copied.st_mtime_ns) == (now.st_size, now.st_mtime_ns)
    # A writer can set a file's modification time back, but not its change time.
    return is_alike and copied.st_ctime_ns >= now.st_ctime_ns


def stage(paths: list[str], folder: str, ranks: Ranks) -> Path:
    """Returns the copies' folder. The ranks of a host share the copying, and reuse current copies."""
    root = Path(os.path.expandvars(folder)).expanduser() / "hvdtrain-stage"

    def copy_share() -> None:
        for path in paths[ranks.local_rank :: ranks.local_size]:
            try:
                copy = Path(staged_path(path, root))
                if not _is_current(copy, Path(path)):
                    root.mkdir(parents=True, exist_ok=True)
                    with replacing(copy) as draft:
                        shutil.copy2(path, draft)
            except OSError as error:
                raise InputError(
                    f"data.stage: copying {path} to {root} failed: {error.strerror}. Every host needs room "
                    "for all the data; choose another folder, or remove data.stage."
                ) from None
            ranks.tick()

    ranks.from_all(copy_share)
    return root
