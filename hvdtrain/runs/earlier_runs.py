"""Makes room in a folder for a new run. What was there is kept in `earlier-N`, and can come back."""

import itertools
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

from hvdtrain.runs.folder import RunFolder
from hvdtrain.runs.lock import FolderLock
from hvdtrain.runs.ownership.folders import writing_in
from hvdtrain.runs.ownership.written import LIST, has_receipt, is_ours

_OUR_FOLDERS = (
    "checkpoints/step-*",
    "checkpoints/checkpoint",
    "tests/step-*",
    "tensorboard/events.*",
    "profile",
)
_OUTPUTS = ("report.html", "predictions.h5", "export/*")


def earlier_runs(run: RunFolder) -> list[RunFolder]:
    """Returns the folder's earlier runs, the newest first."""
    names = (path.name for path in run.path.glob("earlier-*"))
    numbers = [int(name.partition("-")[2]) for name in names if re.fullmatch(r"earlier-\d+", name)]
    return [RunFolder(run.path / f"earlier-{number}") for number in sorted(numbers, reverse=True)]


def _records(fit: RunFolder) -> list[Path]:
    """Returns what is ours of one fit. The result is first, so a move that is cut off leaves none."""
    paths = [fit.result_file, *(path for pattern in _OUR_FOLDERS for path in sorted(fit.path.glob(pattern)))]
    paths += filter(has_receipt, (path for pattern in _OUTPUTS for path in fit.path.glob(pattern)))
    paths += filter(
        is_ours, (fit.path / name for name in ("rollbacks.json", "incidents.json", "config.yaml"))
    )
    paths += [fit.metrics_file, fit.log_file, fit.source, fit.private, fit.record_file]
    return [path for path in paths if os.path.lexists(path)]


def _link_or_copy(source: str, target: str) -> None:
    """Links a file, or copies it if that fails. A checkpoint's files never change, so runs can share them."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def _transfer(fit: RunFolder, target: RunFolder, keeps_original: bool) -> None:
    (target.path / LIST).mkdir(parents=True, exist_ok=True)
    for entry in filter(Path.is_file, (fit.path / LIST).glob("*")):
        if (fit.path / entry.name) in _records(fit):
            shutil.copy2(entry, target.path / LIST)
    for path in _records(fit):
        place = target.path / path.relative_to(fit.path)
        place.parent.mkdir(exist_ok=True)
        if not keeps_original:
            shutil.move(path, place)
        elif path.is_dir():
            copy = _link_or_copy if path.parent == fit.checkpoints else shutil.copy2
            shutil.copytree(path, place, symlinks=True, copy_function=copy, dirs_exist_ok=True)
        else:
            shutil.copy2(path, place)


def _require_unused(run: RunFolder) -> None:
    for fit in run.fits():
        if holder := FolderLock(fit.path).holder():
            raise holder.refusal(fit.path)


def set_aside(run: RunFolder, first: int) -> RunFolder:
    """Moves the fits from number `first` on into a new `earlier-N`, and returns that folder.

    It also gets copies of the fits before `first`, so that it is whole.
    """
    _require_unused(run)
    names = (run.path / f"earlier-{number}" for number in itertools.count(len(earlier_runs(run)) + 1))
    earlier = RunFolder(next(path for path in names if not os.path.lexists(path)))
    with writing_in(run.path):
        earlier.path.mkdir()
        for number, fit in reversed(list(enumerate(run.fits(), 1))):
            if number > 1 and number >= first:
                fit.path.rename(earlier.fit(number).path)
            else:
                _transfer(fit, earlier.fit(number), keeps_original=number < first)
    return earlier


def bring_back(fit: RunFolder, target: RunFolder) -> None:
    """Copies an earlier fit's records into `target`, which must hold no checkpoint."""
    with writing_in(target.path):
        for path in _records(target) if target.is_run() else ():
            with suppress(IsADirectoryError, PermissionError):
                path.unlink()
        _transfer(fit, target, keeps_original=True)
