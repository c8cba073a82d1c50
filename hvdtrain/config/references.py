"""Users' code, named as `FILE.py:callable` or `package.module:callable`."""

import hashlib
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from hvdtrain.errors import InputError, RunError, did_you_mean, one_line


def split_file_reference(reference: str) -> tuple[Path, str] | None:
    file, _, name = reference.rpartition(":")
    return (Path(file), name) if file.endswith(".py") else None


def is_reference(value: Any) -> bool:
    return isinstance(value, str) and ":" in value


def _load_file(path: Path) -> ModuleType:
    # Two runs may each bring a model.py into one process.
    name = f"hvdtrain_user_{hashlib.sha256(bytes(path) + path.read_bytes()).hexdigest()[:12]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        if str(path.parent) not in sys.path:
            sys.path.insert(0, str(path.parent))
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _place(error: BaseException) -> str:
    """The last line outside any library that the error passed through."""
    place, trace = "", error.__traceback__
    while trace is not None:
        file = trace.tb_frame.f_code.co_filename
        if not ("site-packages" in file or file.startswith(("<", str(Path(__file__).parents[1])))):
            place = f" ({file}, line {trace.tb_lineno})"
        trace = trace.tb_next
    return place


def user_fault(lead: str, error: Exception) -> RunError:
    """An exception from users' code during set-up, as one message that names their line."""
    return error if isinstance(error, RunError) else InputError(f"{lead}: {one_line(error)}{_place(error)}")


@contextmanager
def blamed_on(lead: str) -> Iterator[None]:
    """For users' code that runs during set-up."""
    try:
        yield
    except Exception as error:
        raise user_fault(lead, error) from error


def resolve(reference: Any, key: str) -> Any:
    """The object that the config key `key` names. An object from Python is returned as it is."""
    if not isinstance(reference, str):
        return reference
    where, _, name = reference.rpartition(":")
    if not where or not name:
        raise InputError(f'{key}: "{reference}" should be FILE.py:callable or package.module:callable.')
    if where.endswith(".py") and not Path(where).is_file():
        raise InputError(f"{key}: there is no file {where}. Paths in a config are relative to the config.")
    try:
        module = (
            _load_file(Path(where).absolute()) if where.endswith(".py") else importlib.import_module(where)
        )
    except Exception as error:
        raise user_fault(f"{key}: importing {where} failed", error) from error
    if not hasattr(module, name):
        own = [found for found, value in vars(module).items() if callable(value) and found[0] != "_"]
        hint = did_you_mean(name, own) or f" It has: {', '.join(own) or 'no functions'}."
        raise InputError(f'{key}: {where} has no "{name}".{hint}')
    return getattr(module, name)


def construct(maker: Callable[..., Any], arguments: Mapping[str, Any], key: str) -> Any:
    """Call `maker` with the keyword arguments of the config key `key`."""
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
