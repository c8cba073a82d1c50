"""From live Python objects to the graph. What cannot be captured becomes a `missing` node, never an error."""

import collections
import dataclasses
import enum
import functools
import hashlib
import math
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from hvdtrain.config.user_modules import MODULE_PREFIX, is_library_file
from hvdtrain.train.resuming.code.function_source import bytecode_digest, names_in, source_of, used_values
from hvdtrain.train.resuming.code.object_graph import Kind, ObjectGraph, ObjectNode
from hvdtrain.train.resuming.code.values import attributes_of, recipe_of

# Every checkpoint holds the graph, so it takes in constants but not data sets.
MOST_BYTES = 32 << 20
_MOST_NODES = 300_000
_MOST_ITEMS_APART = 200
_LITERALS = (type(None), bool, int, str, bytes, complex, type(...))
_MADE_BY_PYTHON = (
    *("__dict__", "__weakref__", "__slots__", "__slotnames__", "__doc__", "__annotations__"),
    *("__firstlineno__", "__static_attributes__", "__orig_bases__", "__parameters__", "__match_args__"),
    *("__abstractmethods__", "_abc_impl", "__dataclass_fields__", "__dataclass_params__"),
)


class Reference(NamedTuple):
    """What a FILE.py:callable stands for, with the name after its colon."""

    name: str
    value: Any


@functools.cache
def _is_installed(package: str) -> bool:
    """As by `pip install --target`, into a folder of any name."""
    folders = getattr(sys.modules.get(package), "__path__", ())
    return any(any(Path(folder).parent.glob(f"{package}-*.dist-info")) for folder in folders)


def is_library_module(name: str | None) -> bool:
    module = sys.modules.get(name or "")
    if module is None or module.__name__.startswith(("__main__", MODULE_PREFIX)):
        return False
    if _is_installed(module.__name__.partition(".")[0]):
        return True
    places = [vars(module).get("__file__"), *vars(module).get("__path__", ())]
    if not any(places):
        return module.__spec__ is not None or "." in module.__name__
    return any(place and (is_library_file(place) or place.endswith(".so")) for place in places)


def is_library_class(kind: type) -> bool:
    return is_library_module(kind.__module__)


def _import_name(value: Any) -> str | None:
    """MODULE:NAME, if a library offers it under its own name."""
    module = getattr(value, "__module__", None)
    name = getattr(value, "__qualname__", None) or getattr(value, "__name__", None)
    if not (isinstance(module, str) and isinstance(name, str) and is_library_module(module)):
        return None
    found: Any = sys.modules[module]
    for part in name.split("."):
        found = getattr(found, part, None)
    return f"{module}:{name}" if found is value else None


def _is_literal(value: Any) -> bool:
    if type(value) is dict:
        return all(map(_is_literal, value)) and all(map(_is_literal, value.values()))
    if type(value) in (list, tuple):
        return all(map(_is_literal, value))
    return type(value) in _LITERALS or (type(value) is float and math.isfinite(value))


def array_name(array: np.ndarray) -> str:
    if array.size <= 8:
        return f"{array.tolist()} {array.dtype}"
    sample = array.flat[:: math.ceil(array.nbytes / MOST_BYTES) * 8] if array.nbytes > MOST_BYTES else array
    return f"{array.shape} {array.dtype} {hashlib.sha256(sample.tobytes()).hexdigest()[:12]}"


def _is_generated(member: Any) -> bool:
    """By `dataclass` or `namedtuple`, which will make it again."""
    function = getattr(member, "__wrapped__", member)
    return not isinstance(function, FunctionType) or source_of(function) is None


def _is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and "_fields" in vars(kind)


def _written_members(kind: type) -> dict[str, Any]:
    """Those that stand in the class's own text."""
    members = {}
    for name, member in vars(kind).items():
        if _is_named_tuple(kind):
            is_made = name.startswith("_") or _is_generated(member)
        else:
            is_made = "__dataclass_fields__" in vars(kind) and name.startswith("__") and _is_generated(member)
        if not (is_made or name in _MADE_BY_PYTHON or isinstance(member, MemberDescriptorType)):
            members[name] = member
    return members


def _dataclass_settings(kind: Any) -> dict[str, Any]:
    if "__dataclass_fields__" not in vars(kind):
        return {}
    fields = {}
    for field in dataclasses.fields(kind):
        options = {name: getattr(field, name) for name in ("default", "default_factory", "init", "kw_only")}
        fields[field.name] = {
            name: value for name, value in options.items() if value is not dataclasses.MISSING
        }
    return {"(frozen)": kind.__dataclass_params__.frozen, "(fields)": fields}


class Capture:
    """Call it with an object, for the number of its node. An object that is met again has the same node."""

    def __init__(self) -> None:
        self.graph = ObjectGraph()
        self._seen: dict[int, tuple[int, Any]] = {}  # It holds each object, so that no other gets its id.
        self._room = MOST_BYTES

    def __call__(self, value: Any) -> int:
        if id(value) in self._seen:
            return self._seen[id(value)][0]
        number = self.add(ObjectNode("missing", f"a {type(value).__name__}"))
        self._seen[id(value)] = (number, value)
        if number < _MOST_NODES:
            try:
                self.graph.nodes[number] = self.node_of(value)
            except Exception:  # Such as an open file or a lock. The code may never need it.
                return number
        return number

    def has_seen(self, value: Any) -> bool:
        return id(value) in self._seen

    def add(self, node: ObjectNode) -> int:
        number = len(self.graph.nodes)
        self.graph.nodes[number] = node
        return number

    def parts(self, values: Mapping[str, Any]) -> dict[str, int]:
        return {name: self(value) for name, value in values.items()}

    def call(self, maker: Callable[..., Any], *arguments: Any, **keywords: Any) -> ObjectNode:
        return ObjectNode("call", parts=self.parts({"(maker)": maker, "(arguments)": arguments, **keywords}))

    def node_of(self, value: Any) -> ObjectNode:
        kind = type(value)
        if kind is float:
            return ObjectNode("float", repr(value))
        is_long = kind in (list, tuple, dict) and len(value) > _MOST_ITEMS_APART
        if kind in _LITERALS or (is_long and _is_literal(value)):
            return self._literal(value)
        if kind in (list, tuple, set, frozenset, dict):
            return self.container(value)
        if isinstance(value, np.ndarray | np.generic) and not np.ma.isMaskedArray(value):
            return self._array(value)
        if kind is Reference:
            return ObjectNode("reference", value.name, self.parts({"(value)": value.value}))
        if isinstance(value, ModuleType):
            return self._module(value, vars(value), ())
        if callable(value) and (name := _import_name(value)):
            return ObjectNode("import", name)
        if isinstance(value, type):
            return self.class_node(value)
        if kind is FunctionType:
            return self.function_node(value)
        return self.object_node(value)

    def _literal(self, value: Any) -> ObjectNode:
        text = "..." if value is ... else repr(value)
        if len(text) > 1000 and not self._take_room(len(text)):
            return ObjectNode(
                "missing",
                f"a large {type(value).__name__} ({hashlib.sha256(text.encode()).hexdigest()[:12]})",
            )
        return ObjectNode("literal", text)

    def _take_room(self, size: int) -> bool:
        fits = size <= self._room
        if fits:
            self._room -= size
        return fits

    def container(self, value: Any) -> ObjectNode:
        if isinstance(value, dict):
            if all(isinstance(key, str) for key in value):
                return ObjectNode("dict", parts=self.parts(value))
            return self.call(dict, list(value.items()))
        kind: Kind = "list" if isinstance(value, list) else "tuple"
        if isinstance(value, set | frozenset):
            kind = "set"
            value = sorted(value, key=repr)
        return ObjectNode(kind, parts=self.parts({str(place): item for place, item in enumerate(value)}))

    def _array(self, value: np.ndarray | np.generic) -> ObjectNode:
        if isinstance(value, np.generic):
            return self.call(type(value), value.item())
        if value.dtype.hasobject:
            return self.call(np.array, value.tolist(), object)
        name = array_name(value)
        if name not in self.graph.arrays and self._take_room(value.nbytes):
            self.graph.arrays[name] = np.array(value)
        return ObjectNode("array", name)

    def _module(
        self, module: ModuleType, wanted: Iterable[str], inside: tuple[ModuleType, ...]
    ) -> ObjectNode:
        if is_library_module(module.__name__):
            # `scipy.ndimage` is there only once it has been imported.
            used = [name for name in sorted(wanted) if f"{module.__name__}.{name}" in sys.modules]
            inner = [] if wanted is vars(module) else used
            return ObjectNode("import", f"{module.__name__}:", self.parts({"(submodules)": inner}))
        members = {name: value for name, value in vars(module).items() if name in wanted and name[:2] != "__"}
        return ObjectNode("module", module.__name__, self._used(members, wanted, (*inside, module)))

    def _used(
        self, values: dict[str, Any], names: Iterable[str], inside: tuple[ModuleType, ...]
    ) -> dict[str, int]:
        """Of a module, only the members that have one of the `names`."""
        parts = {}
        for name, value in values.items():
            if not isinstance(value, ModuleType):
                parts[name] = self(value)
            elif value not in inside:
                parts[name] = self.add(self._module(value, names, inside))
        return parts

    def function_node(self, function: FunctionType) -> ObjectNode:
        code = function.__code__
        source = source_of(function)
        values = used_values(function) | (source.imported if source else {})
        names = names_in(code)
        if "getattr" in names:
            modules = [value for value in values.values() if isinstance(value, ModuleType)]
            names = names.union(
                *(vars(module) for module in modules if not is_library_module(module.__name__))
            )
        defaults = dict(
            zip(
                reversed(code.co_varnames[: code.co_argcount]),
                reversed(function.__defaults__ or ()),
                strict=False,
            )
        )
        about = {
            "(name)": function.__name__,
            "(module)": function.__globals__.get("__name__"),
            "(free)": code.co_freevars,
            "(defaults)": defaults | (function.__kwdefaults__ or {}),
            "(attributes)": vars(function),
        }
        parts = self.parts(about) | self._used(values, names, ())
        if source is None:
            return ObjectNode(
                "bytecode", " ".join([bytecode_digest(code), *sorted(names | set(values))]), parts
            )
        return ObjectNode("function", source.text, parts)

    def class_node(self, kind: type) -> ObjectNode:
        if issubclass(kind, enum.Enum):
            return self._enum(kind)
        members = _written_members(kind)
        library_bases = [base for base in kind.__mro__ if is_library_class(base)]
        about = {
            "(overrides)": [name for name in members if any(name in vars(base) for base in library_bases)],
            "(module)": kind.__module__,
        }
        parts = {"(bases)": self._bases(kind)} | self.parts(about | _dataclass_settings(kind) | members)
        return ObjectNode("class", kind.__name__, parts)

    def _enum(self, kind: type[enum.Enum]) -> ObjectNode:
        base = next(base for base in kind.__mro__ if issubclass(base, enum.Enum) and is_library_class(base))
        values = {name: member.value for name, member in kind.__members__.items()}
        return self.call(base, kind.__name__, values, type=str if issubclass(kind, str) else None)

    def _bases(self, kind: Any) -> int:
        if not _is_named_tuple(kind):
            return self(kind.__bases__)
        defaults = list(kind._field_defaults.values())
        base = self.call(collections.namedtuple, kind.__name__, kind._fields, defaults=defaults)
        return self.add(ObjectNode("tuple", parts={"0": self.add(base)}))

    def object_node(self, value: Any) -> ObjectNode:
        if value is os.environ:  # It may hold secrets.
            return ObjectNode("import", "os:environ")
        if isinstance(value, MethodType):
            return self.call(MethodType, value.__func__, value.__self__)
        if isinstance(value, staticmethod | classmethod):
            return self.call(type(value), value.__func__)
        if isinstance(value, property):
            return self.call(property, value.fget, value.fset, value.fdel)
        if isinstance(value, functools.cached_property):
            return self.call(functools.cached_property, value.func)
        if isinstance(value, functools.partial):
            return self.call(functools.partial, value.func, *value.args, **value.keywords)
        if callable(value) and is_library_class(type(value)):
            # A cache or a compiler around a function, which gives the same results without it.
            for name in ("python_function", "py_func", "__wrapped__"):
                if isinstance(getattr(value, name, None), FunctionType | MethodType):
                    return self.node_of(getattr(value, name))
        if recipe := recipe_of(value):
            node = self.call(*recipe)
            node.text = type(value).__name__
            return node
        return self.instance(value, attributes_of(value))

    def instance(self, value: Any, attributes: Mapping[str, Any]) -> ObjectNode:
        return ObjectNode("instance", parts=self.parts({"(class)": type(value), **attributes}))
