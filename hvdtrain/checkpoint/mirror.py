"""The last complete step, in a host's memory but outside any process, where no death of a rank can reach it.

A slot is a file of values, and a record that exists only while those are whole.
"""

import hashlib
import json
import math
import mmap
import os
import shutil
import socket
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from hvdtrain.internals.tensorflow_internals import on_host
from hvdtrain.system.memory import shared_memory_folder

_DEFINITION, _CODE = "definition", "code"


def mirrors_of(token: str, run_dir: Path) -> Path:
    """It holds a folder for each attempt, so that a rank that was frozen cannot write into a later one's."""
    name = hashlib.sha256(os.fsencode(f"{socket.gethostname()} {run_dir}")).hexdigest()[:16]
    return shared_memory_folder(token) / name


def clear_mirrors(mirrors: Path) -> None:
    shutil.rmtree(mirrors, ignore_errors=True)
    with suppress(OSError):
        mirrors.parent.rmdir()


class MirrorWriter:
    def __init__(self, folder: Path, definition: str, code: bytes) -> None:
        self._folder = folder
        folder.parents[1].mkdir(0o700, exist_ok=True)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _DEFINITION).write_text(definition)
        (folder / _CODE).write_bytes(code)
        self._steps: list[int] = []  # By slot.
        self._memory: dict[int, np.ndarray] = {}

    def _free_slot(self, pinned: Collection[int]) -> int:
        kept = {*pinned, max(self._steps, default=0)}
        for slot, step in enumerate(self._steps):
            if step not in kept:
                return slot
        self._steps.append(0)
        return len(self._steps) - 1

    def _room(self, slot: int, size: int) -> np.ndarray:
        if len(self._memory.get(slot, ())) < size:
            with (self._folder / f"{slot}.values").open("w+b") as file:
                os.posix_fallocate(file.fileno(), 0, size)  # A full folder is then an error, and no SIGBUS.
                self._memory[slot] = np.frombuffer(mmap.mmap(file.fileno(), size), np.uint8)
        return self._memory[slot]

    def write(
        self, values: Mapping[str, tf.Tensor], manifest: dict[str, Any], pinned: Collection[int]
    ) -> None:
        """`manifest` lacks the definition. The step before stays, and so do the `pinned` ones."""
        slot = self._free_slot(pinned)
        record = self._folder / f"{slot}.json"
        record.unlink(missing_ok=True)
        arrays = {name: on_host(value) for name, value in values.items()}
        pieces = [array.ravel().view(np.uint8) for array in arrays.values()]
        size = sum(map(len, pieces))
        np.concatenate(pieces, out=self._room(slot, size)[:size])
        layout = [[name, values[name].dtype.name, array.shape] for name, array in arrays.items()]
        draft = record.with_suffix(".draft")
        draft.write_text(json.dumps({"manifest": manifest, "layout": layout, "pinned": list(pinned)}))
        draft.rename(record)
        self._steps[slot] = manifest["step"]


class MirrorReader:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._slots = {
            json.loads(path.read_bytes())["manifest"]["step"]: path for path in folder.glob("*.json")
        }

    def needed_steps(self) -> list[int]:
        """The newest, after those that it has pinned."""
        if not self._slots:
            return []
        newest = max(self._slots)
        pinned = json.loads(self._slots[newest].read_bytes())["pinned"]
        return sorted({newest, *pinned} & self._slots.keys())

    def record(self, step: int) -> dict[str, Any]:
        """The whole manifest, and the layout of the values."""
        record = json.loads(self._slots[step].read_bytes())
        record["manifest"]["definition"] = json.loads((self._folder / _DEFINITION).read_bytes())
        return record

    def code(self) -> np.ndarray:
        return np.fromfile(self._folder / _CODE, np.uint8)

    def content(self, step: int) -> np.ndarray:
        return np.fromfile(self._slots[step].with_suffix(".values"), np.uint8)


def values_in(content: np.ndarray, layout: list[Any]) -> dict[str, tf.Tensor]:
    values = {}
    start = 0
    with tf.device("CPU"):
        for name, dtype_name, shape in layout:
            dtype = tf.as_dtype(dtype_name)
            stop = start + math.prod(shape) * dtype.size
            values[name] = tf.constant(content[start:stop].view(dtype.as_numpy_dtype).reshape(shape))
            start = stop
    return values
