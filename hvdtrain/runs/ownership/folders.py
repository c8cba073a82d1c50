"""Takes a folder for a run or a sweep."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from hvdtrain.config.yaml_file import to_yaml
from hvdtrain.errors import InputError
from hvdtrain.files import unshare
from hvdtrain.redaction import HIDDEN, redacted
from hvdtrain.runs.folder import RunFolder, is_sweep, name_in_use, second_name
from hvdtrain.runs.lock import FolderLock
from hvdtrain.runs.ownership.named_files import data_patterns, file_id, named_files
from hvdtrain.runs.ownership.names import (
    Warn,
    backup_name,
    holds_something,
    is_foreign,
    is_our_folder,
    keep_as_backup,
)
from hvdtrain.runs.ownership.written import claim_name, write_listed
from hvdtrain.runs.source_copies import keep_sources
from hvdtrain.runs.starts import new_entry

# What a run replaces or deletes in its folder.
_RUN_FILES = ("config.yaml", "metrics.jsonl", "result.json")
# In a folder where no run has started, none of these is ours.
_LATER_RUN_FILES = (
    "run.json",
    "STOP",
    "checkpoints/checkpoint",
    "checkpoints/step-????????",
    "checkpoints/.draft-*",
    "tests/step-????????",
    "profile/horovod-timeline.json",
)


def _refuse_foreign(folder: Path, foreign: list[Path]) -> None:
    if foreign:
        raise InputError(
            f"run_dir: {folder} holds a {foreign[0].relative_to(folder)} that is not hvdtrain's, and that "
            "would be overwritten. Choose a new folder, or move that away."
        )


@contextmanager
def writing_in(folder: Path) -> Iterator[None]:
    """Makes the folder, and explains a failure to write there."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise InputError(f"run_dir: cannot write to {folder}: {error.strerror}.") from None


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Makes the folder, and holds its lock for the duration of the block."""
    lock = FolderLock(folder)
    with writing_in(folder):
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _leave_the_users_source(folder: Path) -> None:
    source = folder / "source"
    if os.path.lexists(source) and (source.is_symlink() or not source.is_dir() or any(source.iterdir())):
        second_name(source).mkdir(exist_ok=True)


def require_free_run_folder(folder: RunFolder) -> None:
    """Refuses a folder in which a run would overwrite or delete a file of the user's. Writes nothing."""
    foreign: list[Path] = []
    if not folder.is_run():
        paths = (path for pattern in (*_RUN_FILES, *_LATER_RUN_FILES) for path in folder.path.glob(pattern))
        foreign += filter(holds_something, paths)
    elif not folder.has_record():
        foreign += filter(is_foreign, (folder.path / name for name in _RUN_FILES))
    if holds_something(folder.checkpoints) and not folder.checkpoints.is_dir():
        foreign.append(folder.checkpoints)
    if (lock := FolderLock(folder.path)).is_foreign():
        foreign.append(lock.path)
    _refuse_foreign(folder.path, foreign)


def _require_nothing_hidden(settings: dict[str, Any]) -> None:
    """Refuses settings with a hidden secret, since someone may train from a run's copy of its config."""
    for key, text in named_files(settings):
        if HIDDEN in text:
            raise InputError(
                f"{key}: it holds {HIDDEN}, which stands for a secret in a run's copy of its config. Give "
                "this key again, or use the original config."
            )


def _check_places(folder: RunFolder, settings: dict[str, Any]) -> None:
    """Refuses a run folder that is a data folder, and an archive that holds another run's checkpoints.

    A run folder may lie inside a folder of data, since a search for files passes over it.
    """
    for key, pattern in data_patterns(settings):
        if file_id(pattern) == file_id(folder.path):
            raise InputError(
                f"run_dir: {folder.path} is the folder of {key}, so the run's files would mix with the data. "
                "Choose another run_dir."
            )
    permanent = settings.get("checkpoint", {}).get("permanent") or {}
    if archive := permanent.get("archive"):
        other = RunFolder(Path(archive).resolve().parent)
        is_its_checkpoints = other.checkpoints == Path(archive).resolve() and other.has_record()
        if is_its_checkpoints and file_id(other.path) != file_id(folder.path):
            raise InputError(
                f"checkpoint.permanent.archive: {archive} holds the checkpoints of another run, which would "
                "resume from ours. Give each run its own archive."
            )


class FolderOwner:
    """One job's hold on a run folder."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.lock = FolderLock(folder.path)
        self._made_folder = False
        self._warn: Warn = warnings.warn

    def take(self, settings: dict[str, Any] | None = None, warn: Warn = warnings.warn) -> None:
        """Locks the folder. Nothing else is written before `record_attempt`."""
        _require_nothing_hidden(settings or {})
        self._warn = warn
        self._made_folder = not os.path.lexists(self.folder.path)
        with writing_in(self.folder.path):
            require_free_run_folder(self.folder)
            _check_places(self.folder, settings or {})
            self.lock.acquire()
        if self.folder.is_run() and not self.folder.has_record():
            warn(self.folder.damage_warning())

    def record_attempt(self, settings: dict[str, Any], facts: dict[str, Any]) -> None:
        folder = self.folder
        if not folder.is_run():
            self._leave_the_users_names()
        if not folder.has_record() and holds_something(folder.record_file):
            folder.record_file.rename(backup_name(folder.record_file))
        if is_foreign(folder.config_file):
            keep_as_backup(folder.config_file, self._warn)
        unshare(folder.log_file)
        folder.add_attempt(new_entry(facts))
        folder.result_file.unlink(missing_ok=True)
        write_listed(folder.config_file, to_yaml(redacted(settings)))
        claim_name(folder.metrics_file)
        keep_sources(settings, folder.source)

    def _leave_the_users_names(self) -> None:
        """Makes second names where the user has a `train.log` or `source`. RunFolder then gives those."""
        log_file = self.folder.path / "train.log"
        if log_file.is_symlink() or holds_something(log_file):
            second_name(log_file).touch()
        if not is_our_folder(self.folder.path):
            _leave_the_users_source(self.folder.path)

    def clear_stop_file(self) -> None:
        """Removes the stop file once its request is met.

        A file with words in it, such as a reason for colleagues, is the user's and is kept as a backup.
        """
        stop_file = self.folder.stop_file
        if holds_something(stop_file):
            stop_file.rename(backup_name(stop_file))
        stop_file.unlink(missing_ok=True)

    def release(self) -> None:
        with suppress(OSError):
            self.lock.release()
            if self._made_folder:
                self.folder.path.rmdir()  # Succeeds only if the run was refused before it wrote anything.


def take_sweep_folder(folder: Path) -> Path:
    """Refuses a folder with the user's own `sweep.json` or `lock.json`. Returns the place for the sources."""
    plan_file = folder / "sweep.json"
    lock = FolderLock(folder)
    _refuse_foreign(folder, [plan_file] if holds_something(plan_file) and not is_sweep(folder) else [])
    _refuse_foreign(folder, [lock.path] if lock.is_foreign() else [])
    with writing_in(folder):
        if not is_our_folder(folder):
            _leave_the_users_source(folder)
    return name_in_use(folder / "source")
