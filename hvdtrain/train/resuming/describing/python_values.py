"""Describes Python's objects: the user's code that may run, and the values that this code can reach.

What it cannot see into, it names as unknown. Texts enter as digests alone, and secrets not at all.
"""

import argparse
import dataclasses
import datetime
import enum
import functools
import importlib
import inspect
import io
import logging
import os
import random
import re
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from types import CellType, FunctionType, GeneratorType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from hvdtrain.config.libraries import is_library_class, is_library_module
from hvdtrain.formats.storage.contents import Contents, names_a_file
from hvdtrain.redaction import HIDDEN, is_secret_name, known_secrets, redacted, without_secrets
from hvdtrain.runs.checkpoints.manifest import Facts
from hvdtrain.train.resuming.describing.digests import (
    array_text,
    digest_of,
    is_clock_reading,
    number_text,
    without_passing_parts,
)
from hvdtrain.train.resuming.describing.instructions import Reading, Step, reading_of

CODE = "code "  # Then a digest, which depends on the version of Python.

_MOST_ITEMS_APART = 40
_ABSENT = object()
_NUMBERS = (bool, int, float, type(None))
# Calls of any other library may keep or fetch something where we cannot see it, as a tracking server does.
_ONLY_COMPUTE = {
    *("numpy", "tensorflow", "keras", "keras_hub", "hvdtrain", "scipy", "pandas", "sklearn", "skimage"),
    *("matplotlib", "PIL", "cv2", "h5py", "ml_dtypes", "tqdm"),
    *sys.stdlib_module_names - {"sqlite3", "subprocess", "socket", "urllib", "http", "smtplib", "shelve"},
}
_READS_FILES = re.compile(r"open|load|load_img|loadtxt|loadmat|fromfile|imread|read_\w+|File|memmap")
_WITHOUT_CONTENT = (logging.Logger, logging.LoggerAdapter, type(threading.Lock()), type(threading.RLock()))
_KNOWN_BY_THEIR_TEXT = (np.dtype, slice, range, re.Pattern, complex, bytes, datetime.timedelta, type(...))
# What these do shows in the attributes that they set, or is no part of training.
_NEVER_CALLED = {
    *("__init__", "__post_init__", "__new__", "__repr__", "__str__", "__hash__", "__eq__", "__del__"),
    *("build", "get_config", "from_config", "get_build_config", "build_from_config", "summary", "compile"),
    *("fit", "compute_output_shape", "compute_output_spec", "open", "emit", "conclusion", "first_bad_sample"),
}


class Variable(NamedTuple):
    """A global, or a variable of an enclosing function."""

    holder: dict[str, Any] | CellType
    name: str

    def get(self) -> Any:
        if isinstance(self.holder, CellType):
            with suppress(ValueError):  # It has no value yet.
                return self.holder.cell_contents
            return _ABSENT
        return self.holder.get(self.name, _ABSENT)

    def set(self, value: Any) -> None:
        if isinstance(self.holder, CellType):
            self.holder.cell_contents = value
        else:
            self.holder[self.name] = value


def _variable_of(function: FunctionType, name: str) -> Variable:
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    return Variable(cells.get(name, function.__globals__), name)


def _functions_in(member: Any) -> list[FunctionType]:
    inner = [
        member,
        *(getattr(member, name, None) for name in ("__func__", "fget", "func", "python_function")),
    ]
    return [function for function in inner if isinstance(function, FunctionType)]


def _last_name(key: str) -> str:
    return key.rpartition(".")[2]


def _inside(value: Any, step: Step) -> Any:
    """Returns what the step leads to, where finding that out runs none of the user's code."""
    kind, name = step
    if isinstance(value, Mapping) and value is not os.environ and (kind == "[" or name in value):
        return value.get(name) if name in value or kind == "[" else _ABSENT
    if kind == "[":
        return _ABSENT
    if name in getattr(value, "__dict__", ()) and not isinstance(value, type):
        return vars(value)[name]
    if is_library_class(type(value)) and hasattr(type(value), "__getattr__"):  # Such as absl's FLAGS.
        with suppress(Exception):
            if isinstance(found := getattr(value, name), (*_NUMBERS, str)):
                return found
    return _ABSENT


class Describer:
    """With `contents` it describes data, in which a text that names a file stands for the file's bytes."""

    def __init__(self, contents: Contents | None = None) -> None:
        self.facts = Facts()
        self.users_code: list[Any] = []  # The classes and functions that it has met.
        self.changeable: dict[str, Variable] = {}  # Those that the code may assign to, or change in place.
        self._contents = contents
        self._secrets = known_secrets()
        self._seen: dict[int, tuple[str, Any]] = {}  # It holds each object, so that no other gets its id.
        self._has_found_files = False
        self._readers: list[str] = []

    def add(self, key: str, value: Any) -> None:
        try:
            self.visit(key, value)
        except RecursionError:
            self.note_unknown(key, "nested too deeply")
        if self._readers and not self._has_found_files:
            self.note_unknown(self._readers.pop(), "code that reads files")

    def note_unknown(self, key: str, what: str) -> None:
        self.facts.unknown.append(f"{key} ({what})")

    def visit(self, key: str, value: Any) -> None:
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, enum.Enum):
            self.visit(key, value.value)
        elif isinstance(value, _NUMBERS):
            self._number(key, value)
        elif isinstance(value, str | os.PathLike):
            self.text(key, os.fsdecode(value))
        elif isinstance(value, tuple | frozenset):  # Python may or may not share equal ones.
            self.visit_object(key, value)
        elif id(value) in self._seen:
            self.facts.firm[key] = self._seen[id(value)][0]
        else:
            self._seen[id(value)] = (f"as {key}", value)
            self.visit_object(key, value)

    def label(self, value: Any, text: str) -> None:
        """From now on this text stands for the object."""
        self._seen[id(value)] = (text, value)

    def _number(self, key: str, number: Any) -> None:
        if is_clock_reading(number) or (is_secret_name(_last_name(key)) and abs(number or 0) > 999):
            self.facts.firm[key] = "a number"
        else:
            self.facts.firm[key] = str(number) if number is None else number_text(number)

    def text(self, key: str, text: str) -> None:
        text = redacted(text, _last_name(key), self._secrets)
        if self._contents and names_a_file(text):
            self.files(key, [text])
        elif text == HIDDEN:
            self.facts.firm[key] = HIDDEN
        elif self._contents or not re.search(r"[\d/]", text):
            self.facts.firm[key] = f"a text ({digest_of(text)})"
        else:  # It may name a file to write, which many a script numbers anew each time it starts.
            self.facts.loose[key] = f"a text ({digest_of(without_passing_parts(text))})"

    def files(self, key: str, paths: Sequence[str]) -> None:
        assert self._contents is not None
        self._has_found_files = True
        self.facts.firm[key] = self._contents.of(paths, counts_names=True)

    def visit_object(self, key: str, value: Any) -> None:
        firm = self.facts.firm
        if isinstance(value, np.ndarray):
            self.array(key, value)
        elif isinstance(value, list | tuple | deque | set | frozenset):
            self.items(key, sorted(value, key=repr) if isinstance(value, set | frozenset) else list(value))
        elif value is os.environ or value is sys.stdout or value is sys.stderr:
            firm[key] = "of the process"
        elif isinstance(value, Mapping):
            self._mapping(key, value)
        elif isinstance(value, ModuleType):
            self._module(key, value)
        elif isinstance(value, MethodType | functools.partial):
            parts = (
                ("__func__", "__self__") if isinstance(value, MethodType) else ("func", "args", "keywords")
            )
            self.members(key, {name.strip("_"): getattr(value, name) for name in parts})
        elif isinstance(value, FunctionType) and not is_library_module(value.__globals__.get("__name__")):
            self.function(key, value)
        elif isinstance(value, type) and not is_library_class(value):
            self.methods(key, value, also={"__init__", "__post_init__", "build"})
        elif not is_library_class(type(value)):
            self.instance(key, value)
        else:
            self.library_object(key, value)

    def library_object(self, key: str, value: Any) -> None:
        firm, kind = self.facts.firm, type(value).__name__
        inner = (
            next(
                filter(None, (getattr(value, name, None) for name in ("python_function", "__wrapped__"))),
                None,
            )
            if callable(value)
            else None
        )
        if isinstance(inner, FunctionType | MethodType) and not is_library_module(inner.__module__):
            self.visit(key, inner)
        elif callable(value) and isinstance(getattr(value, "__name__", None), str):
            firm[key] = value.__name__
            self._use_of(key, getattr(value, "__module__", None) or "builtins")
            if isinstance(getattr(value, "__self__", None), list | dict | deque):
                self.visit(f"{key}.self", value.__self__)
        elif isinstance(value, _KNOWN_BY_THEIR_TEXT):
            firm[key] = f"a {kind} ({digest_of(without_secrets(repr(value), self._secrets))})"
        elif isinstance(value, (*_WITHOUT_CONTENT, datetime.date)):
            firm[key] = f"a {kind}"
        elif isinstance(value, np.random.Generator | np.random.RandomState | random.Random):
            self.facts.loose[key] = f"a generator's state ({digest_of(_state_of(value))})"
        elif isinstance(value, argparse.Namespace | SimpleNamespace) or dataclasses.is_dataclass(value):
            self.members(key, getattr(value, "__dict__", {}))
        elif type(value).__module__.startswith("pandas") and hasattr(value, "to_numpy"):
            columns = value.items() if hasattr(value, "columns") else [("values", value)]
            self.members(key, {str(name): np.asarray(column) for name, column in columns})
        elif type(value).__module__.startswith("h5py") and value:
            self.members(key, {"file": value.file.filename, "name": value.name})
        elif isinstance(value, GeneratorType):
            self._generator(key, value)
        elif hasattr(value, "tocoo"):
            self.members(key, {name: getattr(value.tocoo(), name) for name in ("row", "col", "data")})
        elif isinstance(value, Sequence):
            self.items(key, list(value))
        else:
            firm[key] = f"a {kind}"
            self.note_unknown(key, "an open file" if isinstance(value, io.IOBase) else f"a {kind}")

    def _generator(self, key: str, generator: Any) -> None:
        """What it will give cannot be known. Before its first item, its code and its arguments can."""
        self.note_unknown(key, "a generator")
        frame, code = generator.gi_frame, generator.gi_code
        if inspect.getgeneratorstate(generator) == inspect.GEN_CREATED and not is_library_module(
            frame.f_globals.get("__name__")
        ):
            cells = tuple(CellType() for _ in code.co_freevars)
            self.function(key, FunctionType(code, frame.f_globals, closure=cells), is_method=True)
            self.members(key, {name: own for name, own in frame.f_locals.items() if name.isidentifier()})

    def _use_of(self, key: str, module: str) -> None:
        if (package := module.partition(".")[0].lstrip("_")) not in _ONLY_COMPUTE:
            self.note_unknown(key, f"a call of {package}")

    def array(self, key: str, array: np.ndarray) -> None:
        if self._contents and array.dtype.kind in "OSU" and self._name_files(key, array.ravel()):
            return
        whole = array
        while isinstance(whole.base, np.ndarray):
            whole = whole.base
        if self._contents and isinstance(whole, np.memmap) and whole.mode == "r" and whole.filename:
            start = whole.offset + array.ctypes.data - whole.ctypes.data
            self.files(key, [os.fspath(whole.filename)])  # So it is not read at each start.
            self.facts.firm[key] += f", {array.shape} {array.dtype} {array.strides} from {start}"
        else:
            self.facts.firm[key] = array_text(array)

    def _name_files(self, key: str, items: Any) -> bool:
        first = items[0] if len(items) else None
        if not (isinstance(first, str | bytes | os.PathLike) and names_a_file(os.fsdecode(first))):
            return False
        paths = [os.fsdecode(item) for item in items if isinstance(item, str | bytes | os.PathLike)]
        if len(paths) < len(items) or not all(map(os.path.exists, paths)):
            return False
        self.files(key, paths)
        return True

    def items(self, key: str, items: list[Any]) -> None:
        if self._contents and self._name_files(key, items):
            return
        if len(items) <= 8 and all(isinstance(item, _NUMBERS) and abs(item or 0) < 1e5 for item in items):
            self.facts.firm[key] = str(items)
        elif len(items) > _MOST_ITEMS_APART and all(isinstance(item, (*_NUMBERS, str)) for item in items):
            self.facts.firm[key] = f"{len(items):,} values ({digest_of(items)})"
        else:
            self.facts.firm[key] = f"{len(items):,} items"
            self.members(key, {str(place): item for place, item in enumerate(items)})

    def _mapping(self, key: str, mapping: Mapping[Any, Any]) -> None:
        if len(mapping) > _MOST_ITEMS_APART:
            self.items(f"{key}.keys", list(mapping))
            self.items(key, list(redacted(dict(mapping), "", self._secrets).values()))
            return
        named = {}
        for name, item in mapping.items():
            is_plain = re.fullmatch(r"[\w-]{1,24}", str(name)) and without_secrets(str(name)) == str(name)
            named[str(name) if is_plain else f"({digest_of(redacted(str(name)))})"] = item
        self.facts.firm[key] = f"{len(named)} entries"
        self.members(key, named)

    def members(self, key: str, members: Mapping[str, Any]) -> None:
        """Many are folded into one line."""
        if len(members) <= _MOST_ITEMS_APART:
            for name, member in members.items():
                self.visit(f"{key}.{name}", member)
            return
        outer, self.facts = self.facts, Facts(sketches=self.facts.sketches)
        for name, member in members.items():
            self.visit(f"{key}.{name}", member)
        inner, self.facts = self.facts, outer
        outer.firm[f"{key}.all"], outer.loose[f"{key}.all"] = digest_of(inner.firm), digest_of(inner.loose)
        outer.sketches |= inner.sketches
        outer.unknown += inner.unknown[:1]

    def _module(self, key: str, module: ModuleType) -> None:
        if is_library_module(module.__name__):
            self._use_of(key, module.__name__)
        else:
            self.members(key, {name: item for name, item in vars(module).items() if name[:2] != "__"})

    def _follow(self, key: str, value: Any, way: Iterable[Step]) -> None:
        """Describes only what the code takes from a value, so `args.rate` does not count `args.epochs`."""
        library = None
        for step in way:
            if isinstance(value, ModuleType) and is_library_module(value.__name__):
                library = library or value.__name__
            if self.is_labelled(value) or (inner := _inside(value, step)) is _ABSENT:
                break
            key, value = f"{key}.{step[1] if str(step[1]).isidentifier() else digest_of(step[1])}", inner
        if library:
            self._use_of(key, library)
        if value is sys.argv:
            self.facts.loose[key] = f"arguments ({digest_of(redacted(sys.argv[1:]))})"
        elif not library or isinstance(value, (*_NUMBERS, str)):
            self.visit(key, value)

    def is_labelled(self, value: Any) -> bool:
        return id(value) in self._seen and not self._seen[id(value)][0].startswith("as ")

    def function(self, key: str, function: FunctionType, is_method: bool = False) -> None:
        code = function.__code__
        reading = reading_of(code)
        self.facts.firm[key] = CODE + reading.digest
        if not is_method:
            self.users_code.append(function)
        defaults = zip(
            code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1], strict=False
        )
        self.members(key, dict(defaults) | (function.__kwdefaults__ or {}))
        for name, way in reading.chains:
            variable = _variable_of(function, name)
            value = variable.get()
            is_own = name in code.co_varnames or name in ("__class__", "__file__", "__name__")
            if not is_own and value is not _ABSENT:
                self._follow(f"{key}.{name}", value, way)
                if name in reading.assigned or reading.changes_values:
                    self.changeable.setdefault(name, variable)
        self.changeable |= {name: _variable_of(function, name) for name in reading.assigned}
        self._surroundings(key, function, reading)

    def _surroundings(self, key: str, function: FunctionType, reading: Reading) -> None:
        """Describes the modules, files and environment variables that the code itself names."""
        for name, dots in reading.imports:
            with suppress(ImportError, TypeError):
                module = importlib.import_module("." * dots + name, function.__globals__.get("__package__"))
                for attribute in sorted(reading.attributes & vars(module).keys()):
                    self._follow(f"{key}.{name}", module, [(".", attribute)])
        names = reading.attributes | {name for name, _ in reading.chains}
        if names & {"environ", "getenv"}:
            for name in filter(os.environ.__contains__, filter(str.isidentifier, reading.texts)):
                self.facts.loose[f"{key}.${name}"] = f"a text ({digest_of(redacted(os.environ[name], name))})"
        if self._contents and any(map(_READS_FILES.fullmatch, names)):
            self._readers.append(key)
            folders = [text.rpartition("/")[0] for text in reading.texts]
            for place, path in enumerate(filter(names_a_file, dict.fromkeys(reading.texts + folders))):
                self.files(f"{key}.files.{place}", [path])

    def methods(self, key: str, kind: type, also: Iterable[str] = ()) -> list[FunctionType]:
        """Describes the members of the user's classes that a library, or one of those members, may call."""
        own = [base for base in kind.__mro__ if not is_library_class(base)]
        self.users_code += own
        theirs = {name for base in kind.__mro__ if base not in own for name in vars(base)}
        members = {name for base in own for name in vars(base)}
        is_plain = theirs == vars(object).keys()
        wanted = {name for name in members if is_plain or name in theirs or name[:2] == "__"}
        waiting, functions = sorted(wanted - _NEVER_CALLED | members & set(also)), []
        done = {*waiting, "__init__"}
        while waiting:
            name = waiting.pop(0)
            for depth, member in enumerate(vars(base)[name] for base in own if name in vars(base)):
                inner = f"{key}.{'super.' * depth}{name}"
                for function in (written := _functions_in(member))[:1]:
                    self._method(inner, function)
                    functions += [own for own in _unwrapped(function) if own not in functions]
                    called = set().union(
                        *(reading_of(own.__code__).attributes for own in _unwrapped(function))
                    )
                    waiting += sorted(called & members - done)
                    done |= called
                if not written and not name.startswith("_") and not hasattr(type(member), "__get__"):
                    self.visit(inner, member)
        return functions

    def _method(self, key: str, function: FunctionType) -> None:
        for depth, own in enumerate(_unwrapped(function)):
            if own.__code__.co_filename != "<string>" or own.__name__[:2] != "__":  # Not a dataclass's.
                self.function(key + ".wrapped" * depth, own, is_method=True)

    def instance(
        self, key: str, value: Any, settings: Callable[[str], bool] | None = None
    ) -> list[FunctionType]:
        """Returns its methods. The attributes count that these read, and the `settings` (by default all)."""
        functions = self.methods(key, type(value))
        attributes = dict(getattr(value, "__dict__", {}))
        for base in type(value).__mro__:
            slots = vars(base).get("__slots__", ()) if not is_library_class(base) else ()
            attributes |= {
                name: getattr(value, name) for name in slots if name[:2] != "__" and hasattr(value, name)
            }
        ways: dict[str, list[tuple[Step, ...]]] = {}
        sees_all = False
        for function in functions:
            reading, first = reading_of(function.__code__), function.__code__.co_varnames[:1]
            sees_all |= "__dict__" in reading.attributes or ("vars", ()) in reading.chains
            for name, way in reading.chains:
                if (name,) == first and way:
                    ways.setdefault(way[0][1], []).append(way[1:])
            for name in reading.texts if ("getattr", ()) in reading.chains else ():
                ways.setdefault(name, []).append(())
        for name, member in attributes.items():
            is_setting = settings is None or settings(name) or (sees_all and not name.startswith("_"))
            for way in ways.get(name, [()] if is_setting else []):
                self._follow(f"{key}.{name}", member, way)
        return functions


def _unwrapped(function: Any) -> list[FunctionType]:
    """Returns the user's functions among it and those that it wraps."""
    found = []
    while isinstance(function, FunctionType):
        if not is_library_module(function.__globals__.get("__name__")):
            found.append(function)
        function = getattr(function, "__wrapped__", None)
    return found


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return [np.asarray(part).tolist() for part in generator.get_state()]
    return None if isinstance(generator, random.SystemRandom) else generator.getstate()
