"""Tells a library's code from the user's own."""

import functools
import sys
from pathlib import Path

from hvdtrain.config.user_modules import MODULE_PREFIX, is_library_file


@functools.cache
def _is_installed(package: str) -> bool:
    """Finds one that `pip install --target` has put into a folder of any name."""
    folders = getattr(sys.modules.get(package), "__path__", ())
    return any(any(Path(folder).parent.glob(f"{package}-*.dist-info")) for folder in folders)


def is_library_module(name: str | None) -> bool:
    module = sys.modules.get(name or "")
    if module is None or module.__name__.startswith(("__main__", MODULE_PREFIX)):
        return False
    if _is_installed(module.__name__.partition(".")[0]):
        return True
    places = [vars(module).get("__file__"), *vars(module).get("__path__", ())]
    if not any(places):
        return module.__spec__ is not None or "." in module.__name__
    return any(place and (is_library_file(place) or place.endswith(".so")) for place in places)


def is_library_class(kind: type) -> bool:
    return is_library_module(kind.__module__)
