"""Describes the user's code that may run, and the values that this code can reach."""

import enum
import functools
import importlib
import inspect
import itertools
import os
import re
import sys
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from types import CellType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from hvdtrain.config.libraries import is_library_class, is_library_module
from hvdtrain.formats.storage.contents import FileContents, names_a_file
from hvdtrain.redaction import redacted
from hvdtrain.train.resuming.describing.digests import digest_of
from hvdtrain.train.resuming.describing.instructions import CodeReading, Step, reading_of
from hvdtrain.train.resuming.describing.python_values import GLOBAL_DRAWS, NUMBERS, ValueDescriber

CODE = "code "  # A digest follows it, which depends on the version of Python.

_ABSENT = object()
CONTAINERS = (np.ndarray, list, tuple, deque, set, frozenset, Mapping)
# Calls of any other library may keep or fetch something where we cannot see it, as a tracking server does.
_ONLY_COMPUTE = {
    *("numpy", "tensorflow", "keras", "keras_hub", "hvdtrain", "scipy", "pandas", "sklearn", "skimage"),
    *("matplotlib", "PIL", "cv2", "h5py", "ml_dtypes", "tqdm"),
    *sys.stdlib_module_names - {"sqlite3", "subprocess", "socket", "urllib", "http", "smtplib", "shelve"},
}
_STEERS = re.compile(
    r"assign\w*|scatter\w*|set_\w+|load_\w+|apply\w*|finish|setattr|fit|train\w+|compile|seed"
)
_READS_FILES = re.compile(r"open|load|load_img|loadtxt|loadmat|fromfile|imread|read_\w+|File|memmap")
_LEAVES_FOLDER = {"replace", "sub", "parent", "parents", "dirname"}
_RENAMES = {"with_suffix", "with_name", "with_stem", "splitext", "stem", "basename"}
_FILE_ENDING = re.compile(r"\.[A-Za-z]\w{0,4}$")
# What these methods do shows in the attributes that they set, or is no part of training.
_NEVER_CALLED = {
    *("__init__", "__post_init__", "__new__", "__repr__", "__str__", "__hash__", "__eq__", "__del__"),
    *("build", "get_config", "from_config", "get_build_config", "build_from_config", "summary", "compile"),
    *("fit", "compute_output_shape", "compute_output_spec", "open", "emit", "conclusion", "first_bad_sample"),
}


class SharedVariable(NamedTuple):
    """A global, a variable of an enclosing function, or an attribute of a class or an object."""

    holder: Any
    name: str

    def get(self) -> Any:
        if isinstance(self.holder, CellType):
            with suppress(ValueError):  # It has no value yet.
                return self.holder.cell_contents
            return _ABSENT
        if type(self.holder) is dict:
            return self.holder.get(self.name, _ABSENT)
        return getattr(self.holder, self.name, _ABSENT)

    def set(self, value: Any) -> None:
        if isinstance(self.holder, CellType):
            self.holder.cell_contents = value
        elif type(self.holder) is dict:
            self.holder[self.name] = value
        elif value is not self.get():
            setattr(self.holder, self.name, value)


def _variable_of(function: FunctionType, name: str) -> SharedVariable:
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    return SharedVariable(cells.get(name, function.__globals__), name)


def _function_in(member: Any) -> FunctionType | None:
    """Returns the function that a class's member is, or that it wraps, as a property does."""
    wrapped = [getattr(member, name, None) for name in ("__func__", "fget", "func", "python_function")]
    return next((own for own in (member, *wrapped) if isinstance(own, FunctionType)), None)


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
            if isinstance(found := getattr(value, name), (*NUMBERS, str)):
                return found
    return _ABSENT


class CodeDescriber(ValueDescriber):
    def __init__(self, contents: FileContents | None = None) -> None:
        super().__init__(contents)
        self.users_code: list[Any] = []  # The classes and functions that it has met.
        # The variables that the code may assign to, or change in place.
        self.changeable: dict[str, SharedVariable] = {}
        self.never_called = set(_NEVER_CALLED)  # The names of methods.
        self.skips_logs = False  # Whether a list counts for nothing where the code only appends to it.
        self.may_steer = False  # Whether the code may change anything but its own object.
        self.met: dict[str, Any] = {}  # The values that the code names.
        self.variables_read: set[str] = set()
        self.attributes_read: set[str] = set()  # Of any object.
        self.attributes_set: set[str] = set()  # They are set on objects other than a method's `self`.
        self.changes_values = False  # Whether it may change a container in place.
        self._texts: set[str] = set()
        self._readers: list[str] = []

    def add(self, key: str, value: Any) -> None:
        self.visit(key, value)
        if self._readers and not self._has_found_files:
            self.note_unknown(self._readers.pop(), "code that reads files")
        elif self._readers and self._works_out_names():
            self.note_unknown(self._readers.pop(), "files whose names it works out")

    def _works_out_names(self) -> bool:
        """Returns whether the code may read more than the files found, such as a mask beside each image."""
        if self.attributes_read & _LEAVES_FOLDER:
            return True
        endings = [text for text in self._texts if _FILE_ENDING.search(text) and not names_a_file(text)]
        return not self._has_found_folder and bool(endings or self.attributes_read & _RENAMES)

    def visit_object(self, key: str, value: Any) -> None:
        if isinstance(value, ModuleType):
            self._module(key, value)
        elif isinstance(value, MethodType):
            self.members(key, {"func": value.__func__, "self": value.__self__})
        elif isinstance(value, functools.partial):
            self.members(key, {"func": value.func, "args": value.args, "keywords": value.keywords})
        elif isinstance(value, GeneratorType):
            self._generator(key, value)
        elif isinstance(value, FunctionType) and not is_library_module(value.__globals__.get("__name__")):
            self.function(key, value)
        elif isinstance(value, type) and not is_library_class(value):
            self.methods(key, value, also={"__init__", "__post_init__", "build"})
            if issubclass(value, enum.Enum):
                self.members(key, value.__members__)
        elif not (is_library_class(type(value)) or isinstance(value, CONTAINERS)):
            self.instance(key, value)
        elif callable(value) and isinstance(getattr(value, "__name__", None), str):
            self._library_function(key, value)
        else:
            super().visit_object(key, value)

    def _library_function(self, key: str, function: Any) -> None:
        """Describes a library's function by its name, or the user's function that it caches or compiles."""
        for inner in (getattr(function, name, None) for name in ("python_function", "__wrapped__")):
            if isinstance(inner, FunctionType | MethodType) and not is_library_module(inner.__module__):
                self.visit(key, inner)
                return
        self.facts.firm[key] = function.__name__
        self._use_of(key, getattr(function, "__module__", None) or "builtins")
        self._note_global_draws(function)
        if isinstance(getattr(function, "__self__", None), list | dict | deque):
            self.visit(f"{key}.self", function.__self__)

    def _note_global_draws(self, function: Any) -> None:
        for key, generator in GLOBAL_DRAWS.items():
            if inspect.isroutine(function) and getattr(function, "__self__", None) is generator:
                self.facts.loose[key] = "drawn from"

    def _generator(self, key: str, generator: Any) -> None:
        """Notes a generator as unknown, since what it will give cannot be known.

        Before its first item, its code and its arguments are described too.
        """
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

    def _module(self, key: str, module: ModuleType) -> None:
        if is_library_module(module.__name__):
            self._use_of(key, module.__name__)
        else:
            self.members(key, {name: item for name, item in vars(module).items() if name[:2] != "__"})

    def _follow(self, key: str, value: Any, way: Iterable[Step]) -> None:
        """Describes only what the code takes from a value, so `args.rate` does not count `args.epochs`."""
        library = None
        for step in way:
            self.met.setdefault(key, value)
            if self.skips_logs and isinstance(value, list) and step == (".", "append"):
                return
            if isinstance(value, ModuleType) and is_library_module(value.__name__):
                library = library or value.__name__
            if self._is_labelled(value) or (inner := _inside(value, step)) is _ABSENT:
                break
            key, value = f"{key}.{step[1] if str(step[1]).isidentifier() else digest_of(step[1])}", inner
        self.met.setdefault(key, value)
        if library:
            self._use_of(key, library)
            self._note_global_draws(value)
        if value is sys.argv:
            self.facts.loose[key] = f"arguments ({digest_of(redacted(sys.argv[1:]))})"
        elif not library or isinstance(value, (*NUMBERS, str)):
            self.visit(key, value)

    def _is_labelled(self, value: Any) -> bool:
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
        self.attributes_read |= reading.attributes
        self.attributes_set |= reading.sets_attributes
        self.changes_values |= reading.changes_values
        self._texts |= set(reading.texts)
        names, chains = {name for name, _ in reading.chains}, list(reading.chains)
        self.variables_read |= names
        if names & {"getattr", "hasattr", "setattr"}:
            self.attributes_read |= set(reading.texts)
        if "setattr" in names:
            self.attributes_set |= set(filter(str.isidentifier, reading.texts))
        if names & {"globals", "eval"}:
            chains += [(word, ()) for text in reading.texts for word in re.findall(r"\w+", text)]
        for name, way in chains:
            variable = _variable_of(function, name)
            value = variable.get()
            is_own = name in code.co_varnames or name in ("__class__", "__file__", "__name__")
            if not is_own and value is not _ABSENT:
                self._follow(f"{key}.{name}", value, way)
                if name in reading.assigned or reading.changes_values:
                    self.changeable.setdefault(name, variable)
                self._note_changeable_members(value, reading)
        self.changeable |= {name: _variable_of(function, name) for name in reading.assigned}
        self.may_steer |= bool(
            self.changeable
            or reading.sets_attributes - {"must_save"}
            or any(map(_STEERS.fullmatch, [*reading.attributes, *(name for name, _ in reading.chains)]))
        )
        self._surroundings(key, function, reading)

    def _note_changeable_members(self, owner: Any, reading: CodeReading) -> None:
        """Notes the members that the code may change in a user's class or module.

        A script may keep its tallies there.
        """
        holder: type | dict[str, Any]
        if isinstance(owner, type) and not is_library_class(owner):
            holder = owner
        elif isinstance(owner, ModuleType) and not is_library_module(owner.__name__):
            holder = vars(owner)
        else:
            return
        containers = {name for name, own in vars(owner).items() if isinstance(own, CONTAINERS)}
        in_place = reading.attributes & containers if reading.changes_values else set()
        for name in sorted(reading.sets_attributes | in_place):
            self.changeable.setdefault(f"{owner.__name__}.{name}", SharedVariable(holder, name))

    def _surroundings(self, key: str, function: FunctionType, reading: CodeReading) -> None:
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
        waiting, functions = sorted(wanted - self.never_called | members & set(also)), []
        done = {*waiting, "__init__"}
        while waiting:
            name = waiting.pop(0)
            for depth, member in enumerate(vars(base)[name] for base in own if name in vars(base)):
                inner = f"{key}.{'super.' * depth}{name}"
                if function := _function_in(member):
                    written = self._method(inner, function)
                    functions += [one for one in written if one not in functions]
                    called = set().union(*(reading_of(one.__code__).attributes for one in written))
                    waiting += sorted(called & members - done)
                    done |= called
                elif not name.startswith("_") and not hasattr(type(member), "__get__"):
                    self.visit(inner, member)
        for base, function in itertools.product(own, functions):
            self._note_changeable_members(base, reading_of(function.__code__))
        return functions

    def _method(self, key: str, function: FunctionType) -> list[FunctionType]:
        """Describes the user's functions among a method and those that it wraps, and returns them."""
        written = _unwrapped(function)
        for depth, own in enumerate(written):
            if own.__code__.co_filename != "<string>" or own.__name__[:2] != "__":  # Not a dataclass's.
                self.function(key + ".wrapped" * depth, own, is_method=True)
        return written

    def instance(
        self, key: str, value: Any, settings: Callable[[str], bool] | None = None
    ) -> list[FunctionType]:
        """Describes an object of a user's class, and returns its methods.

        The attributes that the methods read count, and so do those that `settings` picks (by default all).
        """
        functions = self.methods(key, type(value))
        readings = [reading_of(function.__code__) for function in functions]
        sees_all = any("__dict__" in own.attributes or ("vars", ()) in own.chains for own in readings)
        ways = _ways_into_attributes(functions)
        for name, member in _attributes_of(value).items():
            is_setting = settings is None or settings(name) or (sees_all and not name.startswith("_"))
            for way in ways.get(name, [()] if is_setting else []):
                self._follow(f"{key}.{name}", member, way)
        return functions


def _attributes_of(value: Any) -> dict[str, Any]:
    """Returns an object's attributes, including those in the slots of the user's classes."""
    attributes = dict(getattr(value, "__dict__", {}))
    for base in type(value).__mro__:
        slots = () if is_library_class(base) else vars(base).get("__slots__", ())
        names = [name for name in slots if name[:2] != "__" and hasattr(value, name)]
        attributes |= {name: getattr(value, name) for name in names}
    return attributes


def _ways_into_attributes(methods: Iterable[FunctionType]) -> dict[str, list[tuple[Step, ...]]]:
    """Returns, for each attribute of `self` that the methods read, the ways that they take into it."""
    ways: dict[str, list[tuple[Step, ...]]] = {}
    for method in methods:
        reading, first = reading_of(method.__code__), method.__code__.co_varnames[:1]
        for name, way in reading.chains:
            if (name,) == first and way:
                ways.setdefault(way[0][1], []).append(way[1:])
        for name in reading.texts if ("getattr", ()) in reading.chains else ():
            ways.setdefault(name, []).append(())
    return ways


def _unwrapped(function: Any) -> list[FunctionType]:
    """Returns the user's functions among this function and those that it wraps."""
    found = []
    while isinstance(function, FunctionType):
        if not is_library_module(function.__globals__.get("__name__")):
            found.append(function)
        function = getattr(function, "__wrapped__", None)
    return found
