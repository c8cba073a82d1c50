"""A recent step, in a host's memory but outside any process, where no death of a rank can reach it.

A slot is a file with the variables, and a record that exists only while that is whole. Arrays that never
change, such as a vocabulary or a callback's best weights, have a file each, to which records refer.
"""

import errno
import hashlib
import json
import mmap
import os
import shutil
import socket
import stat
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hvdtrain.runs.checkpoints.packing import Packing, Place, bytes_of
from hvdtrain.runs.folder import RunFolder, shared_memory_folder

MIRROR_KEY = "mirror"  # In an attempt's entry in run.json: the random name of its mirror.
_DEFINITION, _CODE, _PLACES = "definition", "code", "places"
_STALE_SECONDS = 24 * 3600
_ANY_LAUNCH = "[0-9a-f]" * 16


def last_mirror_name(folder: RunFolder) -> str:
    """Returns the name of the last attempt's mirror. An earlier one was saved when the next attempt began."""
    return next((attempt.get(MIRROR_KEY, "") for attempt in folder.attempts()[-1:]), "")


def home_of(folder: RunFolder) -> str:
    """Returns the path under which all fits of a script keep their steps, however it was spelled."""
    return str(folder.first_fit.path.resolve())


def _name_for(home: str) -> str:
    return hashlib.sha256(os.fsencode(f"{socket.gethostname()} {home}")).hexdigest()[:16]


def mirror_folder(launch: str, home: str, name: str) -> Path:
    """Returns an attempt's mirror folder.

    Each attempt has its own, so that a rank that was frozen cannot write into a later attempt's.
    """
    return shared_memory_folder(launch) / _name_for(home) / name


def _is_private(folder: Path) -> bool:
    """Returns whether the folder is this user's alone.

    Anyone may make a folder in /dev/shm, so no other can be trusted.
    """
    try:
        found = folder.lstat()
    except OSError:
        return False
    return stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o077


def _own_launches() -> list[Path]:
    pattern = shared_memory_folder(_ANY_LAUNCH)
    return list(filter(_is_private, pattern.parent.glob(pattern.name)))


def mirrors_of(home: str) -> dict[str, Path]:
    """Returns by their names the mirrors that any launch of this user has left on this host."""
    found: dict[str, Path] = {}
    for launch in _own_launches():
        with suppress(OSError):
            found |= {mirror.name: mirror for mirror in (launch / _name_for(home)).iterdir()}
    return found


def clear_mirror(mirror: Path) -> None:
    shutil.rmtree(mirror, ignore_errors=True)
    with suppress(OSError):
        mirror.parent.rmdir()
        mirror.parents[1].rmdir()


def clear_stale_mirrors() -> None:
    """Clears what this user's killed launches have left, if their runs have not come back in a day."""
    pattern = shared_memory_folder(_ANY_LAUNCH)
    for folder in pattern.parent.glob(pattern.name):
        with suppress(OSError):
            changed = max(path.lstat().st_mtime for path in (folder, *folder.glob("*/*")))
            if folder.lstat().st_uid == os.getuid() and time.time() - changed > _STALE_SECONDS:
                shutil.rmtree(folder)


def _array_file(folder: Path, name: str) -> Path:
    return folder / f"{hashlib.sha256(name.encode()).hexdigest()[:32]}.array"


class _Held(NamedTuple):
    step: int
    arrays: set[str]


class MirrorWriter:
    """Writes steps into a mirror. Each rank of a host has one; all copy their share, and then all commit."""

    def __init__(self, folder: Path, packing: Packing, is_first_on_host: bool) -> None:
        self._folder = folder
        self._packing = packing
        self._writes_records = is_first_on_host
        self._slot = 0  # For the next step. It has no record.
        self._held: dict[int, _Held] = {}
        self._memory: dict[int, np.ndarray] = {}

    def open(self, definition: str, code: bytes) -> None:
        self._folder.parents[1].mkdir(0o700, exist_ok=True)
        if not _is_private(self._folder.parents[1]):
            raise PermissionError(errno.EACCES, "others can read it")
        self._folder.mkdir(parents=True, exist_ok=True)
        if self._writes_records:
            (self._folder / _DEFINITION).write_text(definition)
            (self._folder / _CODE).write_bytes(code)
            (self._folder / _PLACES).write_text(json.dumps(self._packing.places))

    def copy_share(self, frozen: Collection[str] = ()) -> None:
        """Copies this rank's share of the variables into the next slot.

        The `frozen` variables have not changed since the first call, so each slot needs them only once.
        """
        is_fresh = self._slot not in self._memory
        if is_fresh:
            size = self._packing.size
            with (self._folder / f"{self._slot}.values").open("a+b") as file:
                os.posix_fallocate(file.fileno(), 0, size)  # A full folder is then an error, and no SIGBUS.
                self._memory[self._slot] = np.frombuffer(mmap.mmap(file.fileno(), size), np.uint8)
        self._packing.copy_share(self._memory[self._slot], () if is_fresh else frozen)

    def _held_arrays(self) -> set[str]:
        return {name for held in self._held.values() for name in held.arrays}

    def commit(self, record: dict[str, Any], new_arrays: Mapping[str, np.ndarray]) -> None:
        """Makes the filled slot count by writing its record, and frees the slots that are outdated.

        The record has the manifest without its definition, the arrays' kinds, and the steps to stay.
        """
        stored = self._held_arrays()
        if self._writes_records:
            for name in new_arrays.keys() - stored:
                _array_file(self._folder, name).write_bytes(bytes_of(new_arrays[name]).data)
            draft = self._folder / "draft"
            draft.write_text(json.dumps(record))
            draft.rename(self._folder / f"{self._slot}.json")

        outdated = [slot for slot, held in self._held.items() if held.step not in record["pinned"]]
        self._held[self._slot] = _Held(record["manifest"]["step"], set(record["arrays"]))
        for slot in outdated:
            del self._held[slot]
        self._slot = min(set(range(len(self._held) + 1)) - self._held.keys())
        # No rank can fill a slot before the next step's sum, which waits for this one.
        if self._writes_records:
            for slot in outdated:
                (self._folder / f"{slot}.json").unlink()
            for name in stored - self._held_arrays():
                _array_file(self._folder, name).unlink()


class MirrorReader:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._slots = {
            json.loads(path.read_bytes())["manifest"]["step"]: path for path in folder.glob("*.json")
        }

    def _record(self, step: int) -> dict[str, Any]:
        return json.loads(self._slots[step].read_bytes())

    def needed_steps(self) -> list[int]:
        """Returns the newest step and the steps that it has pinned, in rising order."""
        if not self._slots:
            return []
        newest = max(self._slots)
        return sorted({newest, *self._record(newest)["pinned"]} & self._slots.keys())

    def _files(self, step: int) -> list[Path]:
        arrays = [_array_file(self._folder, name) for name in self._record(step)["arrays"]]
        return [self._slots[step].with_suffix(".values"), *arrays]

    def description(self, step: int) -> dict[str, Any]:
        """Returns the whole manifest, and the places of the values in `content`."""
        record = self._record(step)
        definition = json.loads((self._folder / _DEFINITION).read_bytes())
        places = json.loads((self._folder / _PLACES).read_bytes())
        ends = np.cumsum([path.stat().st_size for path in self._files(step)]).tolist()
        for (name, (dtype, shape)), start in zip(record["arrays"].items(), ends, strict=False):
            places.append(Place(name, dtype, shape, start))
        return {"manifest": record["manifest"] | {"definition": definition}, "places": places}

    def code(self) -> np.ndarray:
        return np.fromfile(self._folder / _CODE, np.uint8)

    def content(self, step: int) -> np.ndarray:
        return np.concatenate([np.memmap(path, np.uint8, "r") for path in self._files(step)])
