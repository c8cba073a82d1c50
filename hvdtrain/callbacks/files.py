"""The calls that write files, made once for all ranks."""

import builtins
import io
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from hvdtrain.cluster.once import Done, Once
from hvdtrain.system.patching import wrapped

_KERAS_WRITERS = [
    *((keras.Model, name) for name in ("save", "save_weights", "export")),
    *((module, "save_model") for module in (keras.saving, keras.models, tf.keras.models)),
    (keras.saving, "save_weights"),
    (keras.export.ExportArchive, "write_out"),
    (tf.saved_model, "save"),
]
_MAKERS = [(os, "mkdir"), (os, "rename"), (os, "replace"), (os, "symlink")]
_REMOVERS = [(os, "remove"), (os, "unlink"), (os, "rmdir"), (shutil, "rmtree")]


def _paths_among(*values: Any) -> list[str]:
    return [str(Path(value).absolute()) for value in values if isinstance(value, str | os.PathLike)]


def _change(once: Once, makes: bool, original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    work = partial(original, *arguments, **keywords)
    paths = _paths_among(*arguments, *keywords.values())
    if not paths or keywords.get("dir_fd") is not None:
        return work()

    def instead(done: Done) -> Any:
        # What rank 0 has made may be on a disk of its own.
        return work() if makes and not any(map(os.path.lexists, paths)) else None

    return once.do(f"{original.__name__} {paths}", work, instead)


def _download(once: Once, original: Callable[..., str], *arguments: Any, **keywords: Any) -> str:
    work = partial(original, *arguments, **keywords)

    def instead(done: Done) -> str:
        return done.result if done.result and Path(done.result).exists() else work()

    return once.do(f"get_file {arguments} {keywords}", work, instead)


def _open(
    once: Once, original: Callable[..., Any], file: Any, mode: str = "r", *more: Any, **keywords: Any
) -> Any:
    work = partial(original, file, mode, *more, **keywords)
    writes = bool(set(mode) & set("wax"))
    if not (writes or once.written) or keywords.get("opener") or not (paths := _paths_among(file)):
        return work()
    if not writes:
        # Once rank 0 reads what it wrote, the file is whole.
        return once.do(f"read {paths}", work, lambda done: work()) if paths[0] in once.written else work()

    def open_scratch(done: Done) -> Any:
        if not os.path.lexists(file) and done.phase == 0:  # Rank 0 ran first, and has deleted it by now.
            return work()
        # Not /dev/null, in which writers of archives cannot seek.
        descriptor, name = tempfile.mkstemp()
        Path(name).unlink()
        return original(descriptor, mode, *more, **keywords)

    once.written.add(paths[0])
    return once.do(f"open {paths}", work, open_scratch)


@contextmanager
def models_written_once(once: Once) -> Iterator[None]:
    """Keras's ways to save a model, and to download a file."""
    with ExitStack() as patches:
        for owner, name in _KERAS_WRITERS:
            patches.enter_context(wrapped(owner, name, partial(_change, once, True)))
        for module in (keras.utils, tf.keras.utils):
            patches.enter_context(wrapped(module, "get_file", partial(_download, once)))
        yield


@contextmanager
def files_written_once(once: Once) -> Iterator[None]:
    """Whatever Python itself writes, moves or deletes."""
    with ExitStack() as patches:
        for module in (builtins, io):
            patches.enter_context(wrapped(module, "open", partial(_open, once)))
        for owner, name in [*_MAKERS, *_REMOVERS]:
            patches.enter_context(wrapped(owner, name, partial(_change, once, (owner, name) in _MAKERS)))
        yield
