"""Where a script calls `fit`. A script that caches a stage no longer makes that call when it runs again."""

import ast
import inspect
import linecache
import sys
from pathlib import Path
from typing import NamedTuple

from hvdtrain.runs.folder import RunFolder
from hvdtrain.train.resuming.code.capture import is_library_module


class Call(NamedTuple):
    """Unlike a line number, it outlasts edits elsewhere."""

    module: str
    text: str
    number: int  # Among the module's calls with this text,
    twins: int  # of which there are so many.


Site = list[Call]  # Those of the user's code that lead to the fit.


def _calls_in(module: str, script: Path) -> dict[tuple[int | None, int | None], Call]:
    """By the line and column at which they end."""
    file = script if module == "__main__" else getattr(sys.modules.get(module), "__file__", None)
    try:
        tree = ast.parse("".join(linecache.getlines(str(file))))
    except SyntaxError:  # It is being edited.
        return {}
    ends: dict[str, list[tuple[int | None, int | None]]] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Call):
            ends.setdefault(ast.unparse(node), []).append((node.end_lineno, node.end_col_offset))
    return {
        end: Call(module, text, number, len(found))
        for text, found in ends.items()
        for number, end in enumerate(sorted(found))
    }


def current_site(script: Path) -> Site:
    site = []
    for found in inspect.stack(0):
        module, place = found.frame.f_globals.get("__name__") or "", found.positions
        is_our_entry = module == "__main__" and Path(found.filename).name != script.name
        if place and not is_our_entry and not is_library_module(module):
            site.append(_calls_in(module, script).get((place.end_lineno, place.end_col_offset)))
    return [call for call in site if call]


def is_of_another_call(fit: RunFolder, site: Site, script: Path) -> bool:
    """One that the script still has. A call that has been edited, or wrapped in more, counts as the same."""
    others = [call for call in map(Call._make, fit.saved_call_site()) if call not in site]
    return bool(site and others) and all(call in _calls_in(call.module, script).values() for call in others)
