"""Writes files that may hold secrets, so that others cannot read them at any moment."""

import os
from pathlib import Path

from hvdtrain.files import replacing
from hvdtrain.retries import retrying

OWNER_ONLY = 0o600


def write_private(path: Path, content: bytes, mode: int = OWNER_ONLY) -> None:
    def write() -> None:
        with (
            replacing(path) as draft,
            open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file,
        ):
            file.write(content)

    retrying(write, f"writing {path}")
