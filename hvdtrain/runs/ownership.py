"""The one place that decides what we may write or delete: we change only what we wrote.

A run takes its folder with `FolderOwner`, and a sweep with `take_sweep_folder`. A side file such as `job.sh`
gets its name from `free_name`. The output of a command goes through `claim_output`.
"""

import itertools
import os
import re
import shutil
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from hvdtrain.config.yaml_file import to_yaml
from hvdtrain.errors import InputError
from hvdtrain.runs import authorship
from hvdtrain.runs.attempt import new_entry
from hvdtrain.runs.folder import RunFolder, name_in_use, second_name
from hvdtrain.runs.inputs import data_files, data_patterns, file_id, named_files
from hvdtrain.runs.lock import FolderLock
from hvdtrain.runs.sources import keep_sources
from hvdtrain.system.files import draft_name, sync, unshare, write_text

Warn = Callable[[str], None]
IsOurs = Callable[[Path], bool]
OutputKind = Literal["file", "report", "saved_model"]


def _never(path: Path) -> bool:
    return False


# What a run replaces or deletes in its folder, and how ours is told from the user's of the same name.
_RUN_FILES: dict[str, IsOurs] = {
    "config.yaml": authorship.is_resolved_config,
    "metrics.jsonl": authorship.is_metrics,
    "result.json": authorship.is_result,
    "checkpoints/checkpoint": authorship.is_checkpoint_pointer,
}
# In a folder where no run has started, none of these is ours.
_LATER_RUN_FILES = (
    "run.json",
    "STOP",
    "checkpoints/step-????????",
    "checkpoints/.draft-*",
    "tests/step-????????",
    "profile/horovod-timeline.json",
    "tensorboard/events.out.tfevents.*.hvdtrain",
)
# The records of a run or a sweep, which no output may take the place of.
_RECORDS = re.compile(
    r"(run|result|lock|supervisor|sweep|exit)(\.hvdtrain)?\.json|(config|trial)\.yaml|metrics\.jsonl|STOP"
    r"|(train|stdout|stderr|slurm-[\d_]+)(\.hvdtrain)?\.log|job(\.hvdtrain)?\.sh"
    r"|checkpoints(/checkpoint|/(step|damaged)-.*)?|tensorboard(/events\..*)?|source(\.hvdtrain)?(/.*)?"
    r"|tests/step-\d+(/scores\.json|/predictions\.h5)?"
)
_DEFAULT_OUTPUTS = ("predictions.h5", "export/model.keras", "export/saved_model")
_SAVED_MODEL_PARTS = ("saved_model.pb", "fingerprint.pb", "keras_metadata.pb", "variables", "assets")


def is_foreign(path: Path, is_ours: IsOurs = _never) -> bool:
    return os.path.lexists(path) and not authorship.is_blank(path) and not is_ours(path)


def free_name(path: Path, is_ours: IsOurs) -> Path:
    """Where to write a side file: at `path`, unless the user has a file of that name."""
    for candidate in (path, second_name(path)):
        if not is_foreign(candidate, is_ours):
            return candidate
    raise InputError(f"{path} and {second_name(path).name} are not hvdtrain's files. Move one of them away.")


def holds_only(folder: Path, names: Iterable[str]) -> bool:
    """Whether a folder of ours may be deleted: it is no link, and the user has put nothing into it."""
    return not folder.is_symlink() and {entry.name for entry in folder.iterdir()} <= set(names)


def _backup_name(path: Path) -> Path:
    names = (path.with_name(f"{path.stem}.backup-{number}{path.suffix}") for number in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))


def _keep_as_backup(path: Path, warn: Warn) -> None:
    backup = path.rename(_backup_name(path))
    warn(f"{path} was not known as hvdtrain's own, so it is kept as {backup.name}.")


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


def _is_ours(folder: Path) -> bool:
    return authorship.is_sweep_plan(folder / "sweep.json") or RunFolder(folder).is_run()


def _leave_the_users_source(folder: Path) -> None:
    source = folder / "source"
    if os.path.lexists(source) and (source.is_symlink() or not source.is_dir() or any(source.iterdir())):
        second_name(source).mkdir(exist_ok=True)


def require_free_run_folder(folder: RunFolder) -> None:
    """Refuse a folder in which a run would overwrite or delete a file of the user's. Writes nothing."""
    foreign = []
    if not folder.has_record():
        is_run = folder.is_run()
        for name, is_ours in _RUN_FILES.items():
            if is_foreign(folder.path / name, is_ours if is_run else _never):
                foreign.append(folder.path / name)
        if not is_run:
            later = (path for pattern in _LATER_RUN_FILES for path in folder.path.glob(pattern))
            foreign += filter(is_foreign, later)
    if is_foreign(folder.checkpoints, Path.is_dir):
        foreign.append(folder.checkpoints)
    if is_foreign(lock_file := FolderLock(folder.path).path, authorship.is_lock):
        foreign.append(lock_file)
    _refuse_foreign(folder.path, foreign)


def _check_places(folder: RunFolder, settings: dict[str, Any], warn: Warn) -> None:
    enclosing = {file_id(path) for path in (folder.path, *folder.path.resolve().parents)} - {None}
    for key, pattern in data_patterns(settings):
        if file_id(pattern) in enclosing:
            warn(
                f"run_dir lies in the folder of {key}, so a resume will take the run's own files for data. "
                f"Give {key} as a glob, or choose a run_dir outside it."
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
        """Lock the folder. Nothing else is written before `record_attempt`."""
        self._warn = warn
        require_free_run_folder(self.folder)
        _check_places(self.folder, settings or {}, warn)
        self._made_folder = not self.folder.path.exists()
        with writing_in(self.folder.path):
            self.lock.acquire()
        if self.folder.is_run() and not self.folder.has_record():
            warn(self.folder.damage_warning())

    def record_attempt(self, settings: dict[str, Any], facts: dict[str, Any]) -> None:
        folder = self.folder
        if not folder.is_run():
            self._leave_the_users_names()
        if not folder.has_record() and is_foreign(folder.record_file):
            folder.record_file.rename(_backup_name(folder.record_file))
        if is_foreign(folder.config_file, authorship.is_resolved_config):
            _keep_as_backup(folder.config_file, self._warn)
        unshare(folder.log_file)
        folder.add_attempt(new_entry(facts))
        folder.result_file.unlink(missing_ok=True)
        write_text(folder.config_file, to_yaml(settings))
        keep_sources(settings, folder.source)

    def _leave_the_users_names(self) -> None:
        """From now on, RunFolder gives the second names that are made here."""
        log_file = self.folder.path / "train.log"
        if log_file.is_symlink() or is_foreign(log_file):
            second_name(log_file).touch()
        if not _is_ours(self.folder.path):
            _leave_the_users_source(self.folder.path)

    def clear_stop_file(self) -> None:
        """The request is met. Words in it, such as a reason for colleagues, are the user's."""
        stop_file = self.folder.stop_file
        if is_foreign(stop_file):
            stop_file.rename(_backup_name(stop_file))
        stop_file.unlink(missing_ok=True)

    def release(self) -> None:
        with suppress(OSError):
            self.lock.release()
            if self._made_folder:
                self.folder.path.rmdir()  # Succeeds only if the run was refused before it wrote anything.


def take_sweep_folder(folder: Path) -> Path:
    """Refuse a folder with the user's own `sweep.json` or `lock.json`. Returns the place for the sources."""
    plan_file = folder / "sweep.json"
    records = {plan_file: authorship.is_sweep_plan, FolderLock(folder).path: authorship.is_lock}
    _refuse_foreign(folder, [path for path, is_ours in records.items() if is_foreign(path, is_ours)])
    with writing_in(folder):
        if not _is_ours(folder):
            _leave_the_users_source(folder)
    return name_in_use(folder / "source")


@dataclass(frozen=True)
class Output:
    """A place that a command may write to."""

    path: Path
    kind: OutputKind

    def is_free(self) -> bool:
        if self.kind == "saved_model":
            return not any(os.path.lexists(self.path / part) for part in _SAVED_MODEL_PARTS)
        return not is_foreign(self.path)

    def holds_ours(self) -> bool:
        return authorship.is_report(self.path) if self.kind == "report" else authorship.has_receipt(self.path)

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Yield a path to write to. It takes the output's place once the block succeeds."""
        draft = draft_name(self.path)
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            yield draft
            if self.kind == "saved_model":
                self._move_saved_model(draft)
            else:
                self._move_file(draft)
            if self.kind != "report":
                authorship.leave_receipt(self.path)
        except OSError as error:
            raise InputError(
                f"Cannot write {self.path}: {error.strerror or error}. Choose another place with --output."
            ) from None
        finally:
            shutil.rmtree(draft, ignore_errors=True)
            with suppress(OSError):
                draft.unlink()

    def _move_file(self, draft: Path) -> None:
        sync(draft)
        if not self.is_free() and not self.holds_ours():
            _keep_as_backup(self.path, warnings.warn)
        draft.replace(self.path)

    def _move_saved_model(self, draft: Path) -> None:
        """Part by part, since the user may keep other files beside them."""
        if not self.is_free() and not self.holds_ours():
            backup = _backup_name(self.path)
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
    """`path` has no links in it, and need not exist."""
    for folder in path.parents:
        name = path.relative_to(folder).as_posix()
        is_new_source = name.startswith("source") and "/" in name and not path.exists()
        is_record = _RECORDS.fullmatch(name) and not is_new_source and _is_ours(folder)
        is_summary = name == "summary.csv" and authorship.is_sweep_plan(folder / "sweep.json")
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
    if not output.holds_ours() or any(_is_older_than(output.path, run, -1) for run in runs):
        inputs += map(data_files, settings)
    output_id = file_id(output.path)
    for reader, file in itertools.chain(*inputs):
        if file_id(file) == output_id:
            raise InputError(
                f"{given} is one of the input files: {reader} reads {file}. Choose another output."
            )


def _require_replaceable(given: Path, output: Output, runs: list[RunFolder]) -> None:
    path = output.path
    if output.kind == "saved_model":
        if not path.is_dir() or (any(path.iterdir()) and not (path / "saved_model.pb").exists()):
            raise InputError(f"{given} exists and is not a SavedModel. Choose another output.")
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


def claim_output(
    path: str | Path,
    runs: Iterable[RunFolder] = (),
    settings: Iterable[dict[str, Any]] = (),
    reads: Iterable[str | Path] = (),
    kind: OutputKind = "file",
) -> Output:
    """Refuse an output that is a record of any run, or an input of this command or of its runs.

    `settings` are plain configs whose files are inputs, besides the runs' own, and `reads` are further files.
    """
    given, runs = Path(path), list(runs)
    output = Output(Path(os.path.realpath(given)), kind)  # A link stays a link.
    _require_no_record(given, output.path, runs)
    if output.path.exists():
        all_settings = list(settings)
        for run in runs:
            with suppress(InputError):
                all_settings.append(run.config())
        _require_no_input(given, output, runs, all_settings, reads)
        _require_replaceable(given, output, runs)
    return output
