"""Tells whether a trial's code and data are as they were, without TensorFlow and without reading data."""

import hashlib
import os
import uuid
from collections.abc import Iterator
from functools import cache, cached_property
from pathlib import Path

from hvdtrain.config.settings import plain
from hvdtrain.config.snapshot import Snapshot
from hvdtrain.data.files.membership import written_files
from hvdtrain.errors import InputError
from hvdtrain.formats.storage.stamps import stamps_of
from hvdtrain.launch.project_files import imported_code, named_code, take_snapshot
from hvdtrain.launch.script_settings_files import settings_files_of
from hvdtrain.launch.sweeps.trial import Trial
from hvdtrain.runs.folder import RunFolder
from hvdtrain.runs.ownership.named_files import data_patterns, named_files


def _files_in(place: str) -> list[str]:
    """Returns the files inside a folder, or else the place itself.

    A Zarr store is listed as one file, but its date does not change when a chunk is written.
    """
    inside = [f"{folder}/{name}" for folder, _, names in os.walk(place) for name in names]
    return sorted(inside) or [place]


def _data_digest(pattern: str) -> str:
    try:
        files = [file for place in written_files(pattern, "data") for file in _files_in(place)]
        # The files' names are left out, since a URL may hold a password.
        return hashlib.sha256(repr(stamps_of(files)).encode()).hexdigest()
    except InputError:
        return uuid.uuid4().hex  # The trial will be started, and will say what is wrong.


def _data_of(trial: Trial) -> Iterator[str]:
    settings = plain(trial.settings)
    yield from (pattern for _, pattern in data_patterns(settings))
    for key, text in named_files(settings):
        is_argument = key.startswith("model_args.") and os.path.isfile(text)  # noqa: PTH113
        if is_argument or key == "data.time.static_file":
            yield text
        elif key in ("init_from", "init_from.path"):
            checkpoints = RunFolder(Path(text)).checkpoints
            yield str(checkpoints) if checkpoints.is_dir() else text


class TrialInputs:
    """Takes one snapshot for all trials, and looks at each data file once."""

    def __init__(self, trials: list[Trial]) -> None:
        firsts = [trial for trial in trials if trial.repeat == 0]
        named = {
            own.task: frozenset([*named_code(own.settings), *map(Path, own.script[:1])]) for own in firsts
        }
        imported = {files: imported_code(files) for files in set(named.values())}
        self._code = {task: imported[files] for task, files in named.items()}
        self._data_digest = cache(_data_digest)
        self._scripts = [trial.script for trial in firsts if trial.script]

    @cached_property
    def snapshot(self) -> Snapshot:
        settings_files = {file for own in self._scripts for file in settings_files_of(Path(own[0]), own[1:])}
        return take_snapshot(set().union(*self._code.values()), sorted(settings_files))

    def _code_of(self, trial: Trial) -> set[Path]:
        """Returns the Python files that the trial uses.

        Only the copies that a run has kept show what it imported by a computed name.
        """
        files, kept = set(self._code[trial.task]), RunFolder(trial.path).source
        for ending in (f"/{copy.relative_to(kept)}" for copy in kept.rglob("*.py")):
            if not any(str(file).endswith(ending) for file in self._code[trial.task]):
                files.update(Path(name) for name in self.snapshot.files if name.endswith(ending))
        return files

    def digest(self, trial: Trial) -> str:
        if trial.script or (trial.settings.get("data") or {}).get("paths"):
            # A script or a table chooses the files, so only the trial can tell whether they changed.
            return uuid.uuid4().hex
        contents = {str(file): self.snapshot.find(file) for file in self._code_of(trial)}
        code = [(name, content) for name, content in contents.items() if content is not None]
        data = [self._data_digest(pattern) for pattern in _data_of(trial)]
        return hashlib.sha256(repr((sorted(code), data)).encode()).hexdigest()
