"""Users' code, named as `FILE.py:callable` or `package.module:callable`."""

import importlib
import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hvdtrain.config.snapshot import is_source
from hvdtrain.config.user_modules import (
    importable_file,
    is_importable,
    is_library_file,
    load_file,
    module_file,
)
from hvdtrain.errors import InputError, RunError, did_you_mean, one_line

_CODE_KEYS = (
    "model",
    "data.transform",
    "data.inverse",
    "loss",
    "metrics",
    "optimizer",
    "optimizer.learning_rate",
    "schedule",
    "hooks",
    "callbacks",
    "reporters",
)


def split_file_reference(reference: str) -> tuple[Path, str] | None:
    file, _, name = reference.rpartition(":")
    return (Path(file), name) if file.endswith(".py") else None


def is_reference(value: Any) -> bool:
    return isinstance(value, str) and ":" in value


def is_code_key(key: str) -> bool:
    """Returns whether a dotted config key may name code.

    Under `loss` and `metrics`, any key may be the name of an output.
    """
    return key.removesuffix(".name") in _CODE_KEYS or key.startswith(("loss.", "metrics."))


def anchored(reference: str, folder: Path) -> str:
    """Returns the reference in a form that is found from anywhere. Any other text is returned as it is.

    A file is relative to `folder`. A package that is not installed is looked for here, and then in `folder`.
    """
    if named := split_file_reference(reference):
        return f"{os.path.normpath(folder / os.path.expanduser(named[0]))}:{named[1]}"  # noqa: PTH111
    module, _, name = reference.rpartition(":")
    if all(part.isidentifier() for part in module.split(".")) and not is_importable(module):
        for place in (Path.cwd(), folder.absolute()):
            if file := module_file(module, place):
                return f"{file}:{name}"
    return reference


def file_of(reference: str) -> Path | None:
    """Returns the file that a reference names, unless that is a library's."""
    if named := split_file_reference(anchored(reference, Path.cwd())):
        return named[0]
    module = reference.rpartition(":")[0]
    return importable_file(module) if module.replace(".", "_").isidentifier() else None


def _place(error: BaseException) -> str:
    """Returns the last line outside any library that the error passed through."""
    place, trace = "", error.__traceback__
    while trace is not None:
        file = trace.tb_frame.f_code.co_filename
        if not (is_library_file(file) or file.startswith("<")):
            place = f" ({file}, line {trace.tb_lineno})"
        trace = trace.tb_next
    return place


def user_fault(lead: str, error: Exception) -> RunError:
    """Turns an exception from users' code during set-up into one message that names their line."""
    return error if isinstance(error, RunError) else InputError(f"{lead}: {one_line(error)}{_place(error)}")


@contextmanager
def blamed_on(lead: str) -> Iterator[None]:
    """Turns any exception of the block into a `user_fault`. It is for users' code during set-up."""
    try:
        yield
    except Exception as error:
        raise user_fault(lead, error) from error


def resolve(reference: Any, key: str) -> Any:
    """Returns the object that the config key `key` names. An object from Python is returned as it is."""
    if not isinstance(reference, str):
        return reference
    where, _, name = anchored(reference, Path.cwd()).rpartition(":")
    if not where or not name:
        raise InputError(f'{key}: "{reference}" should be FILE.py:callable or package.module:callable.')
    if where.endswith(".py") and not is_source(Path(where)):
        raise InputError(f"{key}: there is no file {where}. Paths in a config are relative to the config.")
    try:
        module = load_file(Path(where)) if where.endswith(".py") else importlib.import_module(where)
    except Exception as error:
        raise user_fault(f"{key}: importing {where} failed", error) from error
    if not hasattr(module, name):
        own = [found for found, value in vars(module).items() if callable(value) and found[0] != "_"]
        hint = did_you_mean(name, own) or f" It has: {', '.join(own) or 'no functions'}."
        raise InputError(f'{key}: {where} has no "{name}".{hint}')
    return getattr(module, name)


def construct(maker: Callable[..., Any], arguments: Mapping[str, Any], key: str) -> Any:
    """Calls `maker` with the keyword arguments of the config key `key`."""
    try:
        return maker(**arguments)
    except Exception as error:
        known = inspect.signature(maker).parameters
        for name in arguments:
            if name not in known and f"'{name}'" in str(error):
                takes = ", ".join(parameter for parameter in known if parameter != "kwargs") or "none"
                hint = did_you_mean(name, known) or f" It takes: {takes}."
                raise InputError(f'{key}: {maker.__name__} has no argument "{name}".{hint}') from error
        raise user_fault(f"{key}: calling {getattr(maker, '__name__', maker)} failed", error) from error
