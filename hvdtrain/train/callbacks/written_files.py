"""Copies of the files that callbacks write, for a script that clears its output folder each time it starts.

A resume does not call the callbacks for the epochs that are done, so it puts back what they wrote then.
"""

import builtins
import hashlib
import io
import os
import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from hvdtrain.errors import RunError
from hvdtrain.files import make_private_folder, replacing
from hvdtrain.runs.folder import RunFolder
from hvdtrain.train.callbacks.writing_once import KERAS_WRITERS
from hvdtrain.upstream.patching import wrapped

_PIECE_BYTES = 4 << 20
_MOST_WATCHED = 16  # Of the files that were opened last, for growth at every step.
_NOT_OUTPUT = ("/dev/", "/proc/", "/sys/")


def _pieces(path: Path, start: int, size: int) -> Iterator[bytes]:
    with path.open("rb") as file:
        file.seek(start)
        while size > 0 and (piece := file.read(min(size, _PIECE_BYTES))):
            size -= len(piece)
            yield piece


def _holds(path: Path, start: int, copy: Path, size: int) -> bool:
    if not path.is_file() or path.stat().st_size < start + size:
        return False
    return all(map(bytes.__eq__, _pieces(path, start, size), _pieces(copy, 0, size)))


class WrittenFiles:
    """`state` is saved with the run. It has where in each file the callbacks' bytes start, and how many."""

    def __init__(self, run: RunFolder, state: dict[str, Any]) -> None:
        self._folder = run.private / "written"
        self._run = run
        self._state = state
        self._written: dict[str, None] = {}  # Since the last copy, from their start.
        self._growing: dict[str, None] = {}  # They may be open still, or be opened to append.
        self._thread: int | None = None  # The one on which a callback is running.
        self._stamps: dict[str, tuple[int, int]] = {}

    def _copy_of(self, path: str) -> Path:
        return self._folder / hashlib.sha256(os.fsencode(path)).hexdigest()[:20]

    @staticmethod
    def _name_of(file: Any) -> str | None:
        """A path within the working folder is kept relative, since the project may move."""
        if not isinstance(file, str | os.PathLike) or "://" in str(file):
            return None
        path = Path(os.fsdecode(file)).absolute()
        if str(path).startswith(_NOT_OUTPUT):
            return None
        return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)

    def note_growing(self, file: Any) -> None:
        """Call it before anything is appended."""
        if name := self._name_of(file):
            self._growing[name] = None
            self._state.setdefault(
                name, [Path(name).stat().st_size if Path(name).is_file() else 0, 0, "appended"]
            )

    def note_event_files(self, folder: str) -> None:
        """TensorFlow writes them, and has this process's id in their names."""
        for name in filter(None, map(self._name_of, Path(folder).glob(f"*/events.*.{os.getpid()}.*"))):
            self._state.setdefault(name, [0, 0, "written"])

    def _open(
        self, original: Callable[..., Any], file: Any, mode: str = "r", *more: Any, **named: Any
    ) -> Any:
        if threading.get_ident() != self._thread:  # Such as the one that is writing a checkpoint meanwhile.
            return original(file, mode, *more, **named)
        if "a" in mode:
            self.note_growing(file)
        elif mode.strip("rbt") and (name := self._name_of(file)):
            self._written[name] = self._growing[name] = None
        return original(file, mode, *more, **named)

    def _save(self, original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        result = original(*arguments, **named)
        for name in filter(None, map(self._name_of, (*arguments, *named.values()))):
            files = map(str, Path(name).rglob("*")) if Path(name).is_dir() else [name]
            self._written |= dict.fromkeys(files)
        return result

    def _move(self, original: Callable[..., Any], source: Any, target: Any, **named: Any) -> Any:
        if self._name_of(source) in self._written and (name := self._name_of(target)):
            self._written[name] = None
        return original(source, target, **named)

    @contextmanager
    def watched(self) -> Iterator[None]:
        self._thread = threading.get_ident()
        with ExitStack() as patches:
            for module in (builtins, io):
                patches.enter_context(wrapped(module, "open", self._open))
            for name in ("rename", "replace"):
                patches.enter_context(wrapped(os, name, self._move))
            for owner, name in KERAS_WRITERS:
                patches.enter_context(wrapped(owner, name, self._save))
            yield

    def _keep(self, name: str) -> None:
        path, copy = Path(name), self._copy_of(name)
        if not path.is_file():  # A callback has removed it, as one does that keeps only the best.
            self._growing.pop(name, None)
            self._state.pop(name, None)
            copy.unlink(missing_ok=True)
            return
        status = path.stat()
        if self._stamps.get(name) == (status.st_size, status.st_mtime_ns) and name not in self._written:
            return
        self._stamps[name] = (status.st_size, status.st_mtime_ns)
        make_private_folder(self._run.private)
        make_private_folder(self._folder)
        start, size, how = self._state.get(name, (0, 0, "written"))
        if name in self._written or status.st_size < start + size:
            with replacing(copy, private=True) as draft:
                shutil.copyfile(path, draft)
            self._state[name] = [0, copy.stat().st_size, "written"]
            return
        copy.touch(0o600)
        with copy.open("ab") as file:
            file.truncate(size)
            file.writelines(_pieces(path, start + size, status.st_size - start - size))
        self._state[name] = [start, copy.stat().st_size, how]

    def keep(self, looks_at_all: bool) -> None:
        """Brings the copies up to date. Between the ends of epochs it looks only at what was just written."""
        try:
            for name in {**self._written, **(self._growing | self._state if looks_at_all else self._growing)}:
                self._keep(name)
        except OSError as error:
            raise RunError(f"Keeping a copy of what a callback wrote failed: {error}.") from error
        self._written.clear()
        if looks_at_all:
            self._growing = dict.fromkeys(list(self._growing)[-_MOST_WATCHED:])

    def put_back(self) -> None:
        """A file that still has those bytes is left alone."""
        for name, (start, size, how) in self._state.items():
            path, copy = Path(name), self._copy_of(name)
            if not copy.is_file():
                continue
            size = min(size, copy.stat().st_size) if how == "appended" else copy.stat().st_size
            if _holds(path, start, copy, size):
                continue
            with suppress(OSError):  # It then counts as lost.
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("ab" if how == "appended" else "wb") as file:
                    self._state[name] = [file.tell(), size, how]
                    file.writelines(_pieces(copy, 0, size))
