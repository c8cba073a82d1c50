"""Where a script calls `fit`. A script that caches a stage no longer makes that call when it runs again."""

import inspect
import linecache
import sys
from pathlib import Path

from hvdtrain.checkpoint.code.capture import is_library_module
from hvdtrain.runs.folder import RunFolder

# For each of the user's frames: its module, the lines of its call, and how often those stand before it.
# Unlike line numbers, that outlasts edits elsewhere.
Site = list[tuple[str, str, int]]


def _lines_of(module: str, script: Path) -> list[str]:
    file = script if module == "__main__" else getattr(sys.modules.get(module), "__file__", None)
    return linecache.getlines(str(file)) if file else []


def current_site(script: Path) -> Site:
    site = []
    for found in inspect.stack(0):
        module, place = found.frame.f_globals.get("__name__") or "", found.positions
        if module == "__main__" and Path(found.filename).name != script.name:  # Our own entry point.
            continue
        if place and place.lineno and not is_library_module(module):
            lines = _lines_of(module, script)
            if text := "".join(lines[place.lineno - 1 : place.end_lineno]):
                site.append((module, text, "".join(lines[: place.lineno - 1]).count(text)))
    return site


def is_passed_over(fit: RunFolder, site: Site, script: Path) -> bool:
    """Whether `fit` was made by another call than this one. An edited call counts as the same."""
    recorded = [tuple(frame) for frame in fit.saved_call_site()]
    if not recorded or recorded == site:
        return False
    return all("".join(_lines_of(module, script)).count(text) > earlier for module, text, earlier in recorded)
