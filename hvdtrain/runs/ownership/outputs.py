"""Where `predict`, `export` and `report` may write."""

import itertools
import os
import re
import shutil
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from hvdtrain.errors import InputError
from hvdtrain.files import draft_name, start_draft, sync
from hvdtrain.runs.folder import RunFolder, is_sweep
from hvdtrain.runs.ownership.named_files import data_files, data_patterns, file_id, named_files
from hvdtrain.runs.ownership.names import backup_name, holds_something, is_our_folder, keep_as_backup
from hvdtrain.runs.ownership.written import (
    FOLDER_DRAFT,
    has_receipt,
    is_ours,
    leave_receipt,
    note_content,
    without_drafts,
)

OutputKind = Literal["file", "report", "saved_model", "folder"]

# The records of a run or a sweep, which no output may take the place of.
_RECORDS = re.compile(
    r"(run|result|lock|supervisor|sweep|exit|inputs)(\.hvdtrain)?\.json|(config|trial)\.yaml|metrics\.jsonl|STOP"
    r"|\.hvdtrain(/.*)?"
    r"|(train|stdout|stderr|slurm-[\d_]+)(\.hvdtrain)?\.log|job(\.hvdtrain)?\.sh"
    r"|checkpoints(/checkpoint|/(step|damaged)-.*)?|tensorboard(/events\..*)?|source(\.hvdtrain)?(/.*)?"
    r"|tests/step-\d+(/scores\.json|/predictions\.h5)?"
)
_DEFAULT_OUTPUTS = ("predictions.h5", "export/model.keras", "export/saved_model")
_SAVED_MODEL_PARTS = ("saved_model.pb", "fingerprint.pb", "keras_metadata.pb", "variables", "assets")


def _cannot_write(path: Path, error: OSError) -> InputError:
    return InputError(f"Cannot write {path}: {error.strerror or error}. Choose another place with --output.")


@dataclass(frozen=True)
class Output:
    """A place that a command may write to."""

    path: Path
    kind: OutputKind

    def is_free(self) -> bool:
        if self.kind == "saved_model":
            return not any(os.path.lexists(self.path / part) for part in _SAVED_MODEL_PARTS)
        if self.kind == "folder":
            return not self.path.exists() or not without_drafts(self.path)
        return not holds_something(self.path)

    def holds_ours(self) -> bool:
        return is_ours(self.path) or has_receipt(self.path)

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Yields a path to write to. It takes the output's place once the block succeeds."""
        draft = draft_name(self.path)
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            if self.kind == "folder":
                # A folder that is there stays, since it may be a mount point or the working directory.
                draft = self.path / f"{FOLDER_DRAFT}{draft.name}" if self.path.exists() else draft
                draft.mkdir()
            elif self.kind != "saved_model":
                draft = start_draft(self.path)
            yield draft
            if self.kind == "saved_model":
                self._move_saved_model(draft)
            elif self.kind != "folder":
                self._move_file(draft)
            elif not self._move_folder(draft):
                return
            leave_receipt(self.path)
        except OSError as error:
            raise _cannot_write(self.path, error) from None
        finally:
            shutil.rmtree(draft, ignore_errors=True)
            with suppress(OSError):
                draft.unlink()

    def _move_file(self, draft: Path) -> None:
        sync(draft)
        if not self.is_free() and not self.holds_ours():
            keep_as_backup(self.path, warnings.warn)
        if self.kind == "report" and is_our_folder(self.path.parent):  # The folder may go to another host.
            note_content(self.path, draft.read_bytes())
        draft.replace(self.path)

    def _move_folder(self, draft: Path) -> bool:
        """Moves the draft's entries into place, and returns whether all that the folder now holds is ours."""
        if draft.parent != self.path:
            draft.rename(self.path)
            return True
        # Something may have been put there while we were predicting.
        is_all_ours, earlier = self.is_free() or self.holds_ours(), backup_name(self.path / "earlier")
        entries = without_drafts(self.path)
        earlier.mkdir()
        for entry in entries:
            entry.rename(earlier / entry.name)
        for entry in sorted(draft.iterdir()):
            entry.rename(self.path / entry.name)
        if is_all_ours:
            shutil.rmtree(earlier)
        else:
            warnings.warn(f"What was in {self.path} is kept in {earlier}.", stacklevel=1)
        return is_all_ours

    def _move_saved_model(self, draft: Path) -> None:
        """Moves a SavedModel into place part by part, since the user may keep other files beside it."""
        if not self.is_free() and not self.holds_ours():
            backup = backup_name(self.path)
            backup.mkdir()
            for part in _SAVED_MODEL_PARTS:
                with suppress(FileNotFoundError):
                    shutil.move(self.path / part, backup)
            warnings.warn(f"The SavedModel that was in {self.path} is kept in {backup}.", stacklevel=1)
        self.path.mkdir(exist_ok=True)
        for new in sorted(draft.rglob("*")):
            target = self.path / new.relative_to(draft)
            if new.is_dir():
                target.mkdir(exist_ok=True)
            else:
                shutil.move(new, target)


def _require_no_record(given: Path, path: Path, runs: list[RunFolder]) -> None:
    """Refuses an output among a run's or sweep's records. `path` has no links in it, and need not exist."""
    for folder in path.parents:
        name = path.relative_to(folder).as_posix()
        is_new_source = name.startswith("source") and "/" in name and not path.exists()
        is_record = _RECORDS.fullmatch(name) and not is_new_source and is_our_folder(folder)
        is_summary = name == "summary.csv" and is_sweep(folder)
        if is_record or is_summary:
            raise InputError(f"{given} is among the records of {folder}. Choose another output.")
    for run in runs:  # The records may be links to other places.
        records = [entry for entry in run.path.glob("*") if _RECORDS.fullmatch(entry.name)]
        is_linked = path.exists() and file_id(path) in map(file_id, records)
        saved = set(map(file_id, run.checkpoints.glob("step-*")))
        if is_linked or saved.intersection(map(file_id, (path, *path.parents))):
            raise InputError(f"{given} is among the records of {run.path}. Choose another output.")


def _is_older_than(path: Path, run: RunFolder, attempt: int) -> bool:
    history = run.history()
    return bool(history) and path.stat().st_mtime < history[attempt].time


def _require_no_input(
    given: Path, output: Output, runs: list[RunFolder], settings: list[dict[str, Any]], reads: Iterable[Any]
) -> None:
    inputs = [(("this command", file) for file in reads), *map(named_files, settings)]
    # An output of ours that came after the training was not its data, although a glob may match it.
    may_be_data = output.kind == "file" and any(_is_older_than(output.path, run, -1) for run in runs)
    if may_be_data or not output.holds_ours():
        inputs += map(data_files, settings)
    output_id = file_id(output.path)
    for reader, file in itertools.chain(*inputs):
        is_within = output.kind == "folder" and Path(os.path.realpath(file)).is_relative_to(output.path)
        if (is_within and file_id(file)) or file_id(file) == output_id:
            raise InputError(
                f"{given} is one of the input files: {reader} reads {file}. Choose another output."
            )


def _require_replaceable(given: Path, output: Output, runs: list[RunFolder]) -> None:
    path = output.path
    if output.kind == "saved_model":
        if not path.is_dir() or (any(path.iterdir()) and not (path / "saved_model.pb").exists()):
            raise InputError(f"{given} exists and is not a SavedModel. Choose another output.")
    elif output.kind == "folder":
        if not path.is_dir() or not (output.is_free() or output.holds_ours()):
            raise InputError(
                f"{given} exists, and is not known as an earlier prediction. Remove it, or choose another "
                "output."
            )
    elif not path.is_file():
        raise InputError(f"{given} is a folder or a device. Give the name of a file as the output.")
    if output.is_free() or output.holds_ours():
        return
    if output.kind == "report" and given.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{given} exists and is not a report. Choose another output.")
    for run in runs:
        is_default = file_id(path) in [file_id(run.path / name) for name in _DEFAULT_OUTPUTS]
        if is_default and _is_older_than(path, run, 0):
            raise InputError(f"{given} was there before the run. Choose another output, or move it away.")


def _require_apart_from_data(given: Path, path: Path, settings: list[dict[str, Any]]) -> None:
    """Refuses an output that a later search for data would find.

    A search for files passes over our own folders, so what lies in those is safe from it.
    """
    searched = itertools.takewhile(lambda folder: not is_our_folder(folder), path.parents)
    enclosing = set(map(file_id, searched)) - {None}
    for key, pattern in itertools.chain(*map(data_patterns, settings)):
        if file_id(pattern) in enclosing or (pattern.startswith("/") and path.match(pattern)):
            raise InputError(
                f"{given} falls under {key}, so later commands would take it for data. Choose another output."
            )


def _require_allowed(
    given: Path, output: Output, runs: list[RunFolder], settings: list[dict[str, Any]], reads: Iterable[Any]
) -> None:
    _require_no_record(given, output.path, runs)
    if output.path.exists():
        for run in runs:
            with suppress(InputError):
                settings.append(run.config())
        _require_no_input(given, output, runs, settings, reads)
        _require_replaceable(given, output, runs)
    if output.kind in ("file", "folder"):
        _require_apart_from_data(given, output.path, settings)


def claim_output(
    path: str | Path,
    runs: Iterable[RunFolder] = (),
    settings: Iterable[dict[str, Any]] = (),
    reads: Iterable[str | Path] = (),
    kind: OutputKind = "file",
) -> Output:
    """Refuses an output that is a record of any run, or an input of this command or of its runs.

    `settings` are plain configs whose files are inputs, besides the runs' own, and `reads` are further files.
    """
    given = Path(path)
    output = Output(Path(os.path.realpath(given)), kind)  # A link stays a link.
    try:
        _require_allowed(given, output, list(runs), list(settings), reads)
    except OSError as error:
        raise _cannot_write(given, error) from None
    return output
