"""Copying data files to a host's own disk."""

import hashlib
import os
import shutil
from pathlib import Path

from hvdtrain.errors import InputError
from hvdtrain.system.files import replacing
from hvdtrain.system.ranks import Ranks


def stage(paths: list[str], folder: str, ranks: Ranks) -> dict[str, str]:
    """Each file's local copy. The ranks of a host share the copying, and reuse copies that are current."""
    root = Path(os.path.expandvars(folder)).expanduser() / "hvdtrain-stage"
    copies = {path: root / hashlib.sha256(path.encode()).hexdigest()[:24] for path in paths}

    def copy_share() -> None:
        for path in paths[ranks.local_rank :: ranks.local_size]:
            try:
                original, copy = Path(path).stat(), copies[path]
                kept = copy.stat() if copy.exists() else None
                if not kept or (kept.st_size, kept.st_mtime_ns) != (original.st_size, original.st_mtime_ns):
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
    return {path: str(copy) for path, copy in copies.items()}
