"""Chooses the files that go into a job's snapshot, without running any of them."""

import itertools
import os
import re
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from hvdtrain.config.snapshot import Snapshot, is_source, source_of
from hvdtrain.config.user_modules import files_used_by, import_folders, is_library_file
from hvdtrain.runs.source_copies import named_code_files

# These limits hold only for files that no import statement names. A project may lie beside a large data set.
_MOST_NEARBY_BYTES = 4 << 20
_MOST_FOLDERS = 300
_MOST_ENTRIES_OF_A_FOLDER = 2000
_LEVELS_BELOW = 3
_MARKS_OF_OTHER_FOLDERS = ("run.json", "sweep.json", "pyvenv.cfg", "conda-meta")  # Runs and environments.
_QUOTED_PATH = re.compile(rb"""["']([\w./-]{1,200})["']""")


def named_code(settings: dict[str, Any]) -> set[Path]:
    """Returns those of the Python files that the settings name which exist."""
    return set(filter(is_source, named_code_files(settings)))


def _folders_put_on_path(file: Path) -> Iterator[Path]:
    """Yields the folders that a file seems to add to `sys.path`. Such code usually spells out their names."""
    with suppress(OSError):
        if b"sys.path" in (content := source_of(file)):
            for name, start in itertools.product(_QUOTED_PATH.findall(content), file.parents[:3]):
                if os.path.isdir(folder := os.path.normpath(start / name.decode())):  # noqa: PTH112
                    yield Path(folder)


def imported_code(named: Iterable[Path]) -> set[Path]:
    """Returns these files and all that they import, also through PYTHONPATH or an editable install."""
    roots = {spelling for file in named for spelling in (file.absolute(), file.resolve())}
    for file in list(roots):  # Importing a module runs the packages around it.
        roots.update(itertools.takewhile(is_source, (folder / "__init__.py" for folder in file.parents)))
    folders: dict[Path, None] = {}
    while True:
        files = {used for root in roots for used in files_used_by(root, list(folders))}
        found = [at for file in sorted(files) for at in (*import_folders(file), *_folders_put_on_path(file))]
        if folders.keys() >= set(found):
            return files
        folders |= dict.fromkeys(found)


def _may_be_a_package(entry: os.DirEntry[str]) -> bool:
    is_named_so = entry.name.isidentifier() and entry.name != "__pycache__"
    return is_named_so and entry.is_dir() and not is_library_file(f"{entry.path}/")


def _python_files_below(tops: list[Path]) -> Iterator[Path]:
    """Yields the Python files in and below these folders, the nearest first."""
    waiting, seen = deque((top, 0) for top in tops), set(tops)
    for _ in range(_MOST_FOLDERS):
        if not waiting:
            return
        folder, level = waiting.popleft()
        if level and any(os.path.lexists(folder / mark) for mark in _MARKS_OF_OTHER_FOLDERS):
            continue
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in sorted(itertools.islice(entries, _MOST_ENTRIES_OF_A_FOLDER), key=lambda at: at.name):
                path = Path(entry.path)
                if entry.name.endswith(".py") and entry.is_file():
                    yield path
                elif level < _LEVELS_BELOW and path not in seen and _may_be_a_package(entry):
                    seen.add(path)
                    waiting.append((path, level + 1))


def _nearby_code(files: set[Path]) -> Iterator[Path]:
    """Yields the Python files near `files`, up to a size limit. Code may import them by a computed name."""
    room = _MOST_NEARBY_BYTES
    for file in _python_files_below(sorted({file.parent for file in files})):
        with suppress(OSError):
            if file not in files and os.access(file, os.R_OK) and (size := file.stat().st_size) <= room:
                room -= size
                yield file


def take_snapshot(code: Iterable[Path], configs: Iterable[Path] = ()) -> Snapshot:
    files = imported_code(code)
    return Snapshot.of([*configs, *sorted(files), *_nearby_code(files)])
