"""Users' files as they were when a job was launched or submitted, which they may edit while it runs.

While a snapshot is active, configs and Python files are read from it, under their original paths.
"""

import json
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Self

from hvdtrain.config.snapshot_imports import serve_to_python
from hvdtrain.errors import InputError

VARIABLE = "HVDTRAIN_SNAPSHOT"  # Names the file of the snapshot that a sweep's trial runs.


def _spellings(path: str | Path) -> tuple[str, str]:
    """Returns the absolute path and the real path.

    A file may be reached through a link, which may later be removed or turned elsewhere.
    """
    return os.path.abspath(path), os.path.realpath(path)  # noqa: PTH100


@dataclass(frozen=True)
class Snapshot:
    files: dict[str, bytes]  # Each file's content, by its absolute path.

    @classmethod
    def of(cls, paths: Iterable[Path]) -> Self:
        files: dict[str, bytes] = {}
        for path in paths:
            try:
                files |= dict.fromkeys(_spellings(path), source_of(path))
            except OSError as error:
                raise InputError(f"Cannot read {path}: {error.strerror}.") from None
        return cls(files)

    def find(self, path: str | Path) -> bytes | None:
        return next((self.files[name] for name in _spellings(path) if name in self.files), None)

    def to_bytes(self) -> bytes:
        files = {
            name: {"text": content.decode(errors="surrogateescape")} for name, content in self.files.items()
        }
        return json.dumps(files, indent=1).encode()

    @classmethod
    def from_bytes(cls, stored: bytes) -> Self:
        files = json.loads(stored)
        return cls({name: file["text"].encode(errors="surrogateescape") for name, file in files.items()})

    @classmethod
    def read(cls, file: Path) -> Self:
        try:
            return cls.from_bytes(file.read_bytes())
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            cause = error.strerror if isinstance(error, OSError) else "it is damaged"
            raise InputError(
                f"Cannot read {file}, the snapshot of this job's config and code: {cause}. Submit or start "
                "the job again."
            ) from None


_active: Snapshot | None = None


def activate(snapshot: Snapshot) -> None:
    """Makes this process read from the snapshot for the rest of its life."""
    global _active
    _active = snapshot
    serve_to_python(snapshot.files, saved_content)


@contextmanager
def reading_from(snapshot: Snapshot) -> Iterator[None]:
    """Makes `source_of` answer from the snapshot for a while. Python's imports are left alone."""
    global _active
    before, _active = _active, snapshot
    try:
        yield
    finally:
        _active = before


def active() -> Snapshot | None:
    """Returns the snapshot that a new process must activate to import the same code as this one."""
    return _active


def saved_content(path: str | Path) -> bytes | None:
    return _active.find(path) if _active else None


def source_of(path: Path) -> bytes:
    """Returns the snapshot's content if one is active and has the path, and otherwise the file's."""
    saved = saved_content(path)
    return path.read_bytes() if saved is None else saved


def is_source(path: Path) -> bool:
    """Returns whether `source_of` has content for the path. The file itself may be gone."""
    return saved_content(path) is not None or path.is_file()


def run_as_main(path: Path) -> None:
    """Does what `runpy.run_path(path, run_name="__main__")` does, with the text of `source_of`."""
    code = compile(source_of(path), str(path), "exec", dont_inherit=True)
    module = ModuleType("__main__")
    vars(module).update(__file__=str(path), __cached__=None, __package__="")
    main, program = sys.modules["__main__"], sys.argv[0]
    sys.modules["__main__"], sys.argv[0] = module, str(path)
    try:
        exec(code, vars(module))
    finally:
        sys.modules["__main__"], sys.argv[:1] = main, [program]
