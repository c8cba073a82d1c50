"""Copies of the files that callbacks write, for a script that clears its output folder each time it starts.

A resume does not call the callbacks for the epochs that are done, so it puts back what they wrote then.
"""

import builtins
import hashlib
import io
import json
import os
import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any
from weakref import WeakValueDictionary

from hvdtrain.errors import InputError, RunError
from hvdtrain.files import make_private_folder, replacing, write_private
from hvdtrain.runs.folder import RunFolder
from hvdtrain.train.callbacks.repeated_lines import LogAhead
from hvdtrain.train.callbacks.writing_once import KERAS_WRITERS
from hvdtrain.upstream.patching import wrapped

_PIECE_BYTES = 4 << 20
_MOST_WATCHED = 16  # So many of the files that were opened last are checked for growth at every step.
_NOT_OUTPUT = ("/dev/", "/proc/", "/sys/")
_START = ".start"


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
    """Watches which files callbacks write, keeps copies of them, and puts them back on a resume.

    `state` is saved with the run. It has where in each file the callbacks' bytes start, and their number.
    """

    def __init__(self, run: RunFolder, state: dict[str, Any]) -> None:
        self._folder = run.private / "written"
        self._run = run
        self._state = state
        self._written: dict[str, None] = {}  # These were written from their start since the last copy.
        self._growing: dict[str, None] = {}  # They may be open still, or be opened to append.
        self._thread: int | None = None  # A callback is running on this thread.
        self._stamps: dict[str, tuple[int, int]] = {}
        self._handles: WeakValueDictionary[str, IO[Any]] = WeakValueDictionary()
        self._ahead: dict[str, LogAhead] = {}
        self._is_beginning_again = False

    def _copy_of(self, path: str) -> Path:
        return self._folder / hashlib.sha256(os.fsencode(path)).hexdigest()[:20]

    @staticmethod
    def _name_of(file: Any) -> str | None:
        """Returns the name under which a file is tracked, or None if it is no local output file.

        A path within the working folder is kept relative, since the project may move.
        """
        if not isinstance(file, str | os.PathLike) or "://" in str(file):
            return None
        path = Path(os.fsdecode(file)).absolute()
        if str(path).startswith(_NOT_OUTPUT):
            return None
        return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)

    def _note_growing(self, file: Any) -> None:
        """Notes that a callback appends to the file. Call it before anything is appended."""
        if name := self._name_of(file):
            self._growing[name] = None
            if name not in self._state:
                self._state[name] = [Path(name).stat().st_size if Path(name).is_file() else 0, 0, "appended"]
                self._note_start(name)

    def _note_start(self, name: str) -> None:
        """Writes down, beside the copies, where in the file the callbacks' bytes start.

        The run may resume from an earlier step, whose state does not know of the file.
        """
        with suppress(OSError, InputError):  # Lines may then be repeated, and the next copy tells the fault.
            make_private_folder(self._run.private)
            make_private_folder(self._folder)
            note = json.dumps([name, self._state[name][0]]).encode()
            write_private(self._copy_of(name).with_suffix(_START), note)

    def _note_written(self, name: str) -> None:
        self._written[name] = None
        if not self._is_beginning_again:  # There a log that is started again gets its lines back.
            self._ahead.pop(name, None)

    def note_event_files(self, folder: str) -> None:
        """Tracks this process's TensorBoard event files in the folder.

        TensorFlow writes them itself, and puts the process's id in their names.
        """
        for name in filter(None, map(self._name_of, Path(folder).glob(f"*/events.*.{os.getpid()}.*"))):
            self._state.setdefault(name, [0, 0, "written"])

    def _open(
        self, original: Callable[..., Any], file: Any, mode: str = "r", *more: Any, **named: Any
    ) -> Any:
        if threading.get_ident() != self._thread:  # Another thread may be writing a checkpoint meanwhile.
            return original(file, mode, *more, **named)
        if not (mode.strip("rbt") and (name := self._name_of(file))):
            return original(file, mode, *more, **named)
        if "a" in mode:
            self._note_growing(name)
        else:
            self._note_written(name)
            self._growing[name] = None
        handle = original(file, mode, *more, **named)
        if "+" in mode:  # It may be changed anywhere, so it is no log.
            self._ahead.pop(name, None)
        else:
            # The script may have replaced `open`, and its files may be of any type.
            with suppress(TypeError):
                self._handles[name] = handle
        return handle

    def _save(self, original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        result = original(*arguments, **named)
        for name in filter(None, map(self._name_of, (*arguments, *named.values()))):
            for file in map(str, Path(name).rglob("*")) if Path(name).is_dir() else [name]:
                self._note_written(file)
        return result

    def _move(self, original: Callable[..., Any], source: Any, target: Any, **named: Any) -> Any:
        if self._name_of(source) in self._written and (name := self._name_of(target)):
            self._note_written(name)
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
        if self._ahead and not self._is_beginning_again:
            for name in self._ahead.keys() & {*self._growing, *self._handles}:
                with self._editing(name) as log:
                    if log.drop_repeat():
                        self._ahead[name] = log

    def _flush(self, name: str) -> IO[Any] | None:
        """Flushes and returns the callback's handle, if the callback has the file open."""
        handle = self._handles.get(name)
        if handle is not None:
            with suppress(ValueError, OSError):
                handle.flush()
                return handle
        return None

    @contextmanager
    def _editing(self, name: str) -> Iterator[LogAhead]:
        """Yields the file's `LogAhead` for an edit, and then moves the callback's handle to the file's end.

        The log is no longer followed, unless the code inside puts it back into `_ahead`.
        """
        handle = self._flush(name)
        with suppress(OSError):  # A callback may have removed it.
            yield self._ahead.pop(name)
            if handle is not None:
                handle.seek(0, os.SEEK_END)

    @contextmanager
    def beginning_again(self) -> Iterator[None]:
        """Wraps the events that a resume repeats and all that mends their files; drops repeated lines."""
        self._is_beginning_again = True
        yield
        self._is_beginning_again = False
        for name in self._ahead.keys() & self._growing.keys():
            with self._editing(name) as log:
                if name not in self._written:
                    log.drop_second_beginning()
                log.end = log.path.stat().st_size
                if log.position < log.stop <= log.end:
                    self._ahead[name] = log

    def _keep(self, name: str) -> None:
        path, copy = Path(name), self._copy_of(name)
        if not path.is_file():  # A callback has removed it, as one does that keeps only the best.
            self._growing.pop(name, None)
            self._state.pop(name, None)
            copy.unlink(missing_ok=True)
            copy.with_suffix(_START).unlink(missing_ok=True)
            return
        status = path.stat()
        log = self._ahead.get(name)
        end = log.position if log and log.position < log.stop else status.st_size
        if self._stamps.get(name) == (end, status.st_mtime_ns) and name not in self._written:
            return
        self._stamps[name] = (end, status.st_mtime_ns)
        make_private_folder(self._run.private)
        make_private_folder(self._folder)
        start, size, how = self._state.get(name, (0, 0, "written"))
        if name in self._written or status.st_size < start + size:
            with replacing(copy, private=True) as draft:
                shutil.copyfile(path, draft)
            self._state[name] = [0, min(copy.stat().st_size, end) if log else copy.stat().st_size, "written"]
            return
        copy.touch(0o600)
        with copy.open("ab") as file:
            file.truncate(size)
            file.writelines(_pieces(path, start + size, end - start - size))
        self._state[name] = [start, copy.stat().st_size, how]

    def keep(self, looks_at_all: bool) -> None:
        """Brings the copies up to date. Between the ends of epochs it looks only at what was just written."""
        still_open = dict.fromkeys(filter(self._flush, list(self._handles)))
        try:
            for name in self._written | self._growing | still_open | (self._state if looks_at_all else {}):
                self._keep(name)
        except OSError as error:
            raise RunError(f"Keeping a copy of what a callback wrote failed: {error}.") from error
        self._written.clear()
        if looks_at_all:
            self._growing = dict.fromkeys(list(self._growing)[-_MOST_WATCHED:])

    def _put_back(self, name: str) -> None:
        """Restores the callbacks' bytes of a file from the copy, unless the file still has those bytes."""
        path, copy = Path(name), self._copy_of(name)
        start, size, how = self._state[name]
        if not copy.is_file():
            return
        copied = min(size, copy.stat().st_size) if how == "appended" else copy.stat().st_size
        if not _holds(path, start, copy, copied):
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("ab" if how == "appended" else "wb") as file:
                self._state[name] = [file.tell(), min(size, copied), how]
                file.writelines(_pieces(copy, 0, copied))

    def put_back(self) -> None:
        for note in self._folder.glob(f"*{_START}"):
            with suppress(OSError, ValueError):
                name, start = json.loads(note.read_bytes())
                self._state.setdefault(name, [start, 0, "appended"])
        for name in list(self._state):
            with suppress(OSError):  # It then counts as lost.
                self._put_back(name)
                start, size, _ = self._state[name]
                self._ahead[name] = LogAhead.of(Path(name), start + size)
