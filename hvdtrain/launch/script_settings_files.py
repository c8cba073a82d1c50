"""Looks after the settings files that a script opens itself, which a snapshot cannot serve to it."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from hvdtrain.config.limits import MOST_FILE_BYTES
from hvdtrain.config.snapshot import Snapshot
from hvdtrain.errors import InputError
from hvdtrain.runs.ownership.folders import writing_in

_ENDINGS = (".yaml", ".yml", ".toml", ".ini", ".cfg", ".gin", ".json")
_QUOTED_NAME = re.compile(r"""["']([\w./-]{1,200})["']""")
_HYDRA_FOLDER = re.compile(r"""config_path\s*=\s*["']([\w./-]*)["']""")


def _candidates(script: Path, arguments: list[str]) -> Iterator[Path]:
    yield from (Path(word.rpartition("=")[2]) for word in arguments)
    text = script.read_text(errors="replace")
    for name in _QUOTED_NAME.findall(text):
        if not name.endswith(".json"):  # A JSON file that a script names is more often one that it writes.
            yield from (Path(name), script.parent / name)
    for name in _HYDRA_FOLDER.findall(text) if "hydra" in text else ():
        yield from (*(script.parent / name).glob("*.yaml"), *(script.parent / name).glob("*/*.yaml"))


def settings_files_of(script: Path, arguments: list[str]) -> list[Path]:
    """Returns the settings files that the script's arguments or its text name."""
    files = set()
    for file in _candidates(script, arguments):
        with suppress(OSError):
            if file.name.endswith(_ENDINGS) and file.is_file() and file.stat().st_size <= MOST_FILE_BYTES:
                files.add(file.absolute())
    return sorted(files)


def require_settings_as_submitted(snapshot: Snapshot, snapshot_file: Path) -> None:
    """Refuses to start if a settings file has changed since the job was submitted.

    Only the job's first start checks this, since later the script may have written such a file itself.
    """
    mark = snapshot_file.with_suffix(".started")
    if mark.exists():
        return
    for name, saved in snapshot.files.items():
        file = Path(name)
        if name.endswith(_ENDINGS) and not (file.is_file() and file.read_bytes() == saved):
            raise InputError(
                f"{file} has changed since this job was submitted, and the script would read it as it is "
                "now. Give each job its own copy of that file, and submit again."
            )
    with writing_in(mark.parent):
        mark.touch()
