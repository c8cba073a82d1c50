"""The number of today's format, which run folders, sweeps and checkpoints record."""

from pathlib import Path
from typing import Any

from hvdtrain.errors import InputError

FORMAT = 3


def require_known_format(found: Any, what: Path) -> None:
    if not isinstance(found, int) or found > FORMAT:
        raise InputError(
            f"{what} has format {found}, and this hvdtrain reads up to {FORMAT}. Upgrade hvdtrain."
        )
