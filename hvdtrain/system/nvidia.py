"""Where pip has put NVIDIA's libraries."""

import sys
from pathlib import Path


def pip_libraries() -> dict[str, Path]:
    """By file name. Of two copies, the one that Python would import."""
    folders = [Path(entry, "nvidia") for entry in reversed(sys.path)]
    return {path.name: path for folder in folders for path in folder.glob("*/lib/lib*.so*")}
