"""Turns the graph into live objects. Only definitions are run, never the script that they stood in."""

import ast
import builtins
import dataclasses
import functools
import hashlib
import importlib
import linecache
import sys
import tempfile
import types
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NoReturn

import keras

from hvdtrain.errors import InputError
from hvdtrain.runs.checkpoints.derived_state import refresh_from_weights
from hvdtrain.runs.migrations.format_2_code.object_graph import ObjectGraph, ObjectNode
from hvdtrain.runs.migrations.moved_classes import present_module
from hvdtrain.upstream import keras_attributes, keras_objects
from hvdtrain.upstream.keras_internals import all_layers, own_weights


class NotKeptError(InputError, AttributeError):
    pass


class _CycleError(Exception):
    """Raised when an object is needed to make itself."""


class _Missing:
    """A stand-in for what could not be kept, so that only code that uses it fails."""

    def __init__(self, message: str) -> None:
        self._message = message

    def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise NotKeptError(vars(self).get("_message", ""))

    __getattr__ = __call__ = __getitem__ = __iter__ = __len__ = __bool__ = __array__ = __float__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _refuse
    __matmul__ = __rmatmul__ = __contains__ = __fspath__ = __tf_tensor__ = _refuse


def _first_inside(code: types.CodeType) -> types.CodeType:
    return next(constant for constant in code.co_consts if isinstance(constant, types.CodeType))


def _compiled(source: str, free: list[str]) -> types.CodeType:
    """Compiles a definition inside another function, whose arguments become its free variables."""
    outer = ast.parse(f"def outer({', '.join(free)}): pass")
    assert isinstance(outer.body[0], ast.FunctionDef)
    outer.body[0].body = ast.parse(source).body
    text = ast.unparse(outer) + "\n"
    file = f"<kept code {hashlib.sha256(text.encode()).hexdigest()[:8]}>"
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)  # For tracebacks.
    return _first_inside(_first_inside(compile(text, file, "exec", dont_inherit=True)))


def _imported(name: str) -> Any:
    module, _, inside = name.partition(":")
    return functools.reduce(
        getattr, filter(None, inside.split(".")), importlib.import_module(present_module(module))
    )


class Rebuilder:
    """Makes the objects of a graph again.

    `remedy` says what to pass in place of what was not kept. `replacements` are users' own, by name.
    """

    def __init__(self, graph: ObjectGraph, replacements: Mapping[str, Any], remedy: str) -> None:
        self._graph = graph
        self._replacements = replacements
        self._remedy = remedy
        self._made: dict[int, Any] = {}
        self._under_way: set[int] = set()
        self._unbound: list[tuple[int, Callable[[Any], None]]] = []  # A node, and where its object belongs.
        self._tensors: list[keras.KerasTensor] = []  # Of the wiring under way.
        self._classes_under_way = 0

    def rebuild(self, root: int) -> Any:
        made = self._get(root)
        self._bind()
        return made

    def _bind(self) -> None:
        """Gives functions the values that they use. That comes late, since those may use the functions."""
        later = []
        while self._unbound and not self._classes_under_way:
            number, assign = self._unbound.pop()
            try:
                assign(self._get(number))
            except _CycleError:
                later.append((number, assign))
        self._unbound += later

    def _get(self, number: int) -> Any:
        if number not in self._made:
            if number in self._under_way:
                raise _CycleError("an object is needed to make itself")
            self._under_way.add(number)
            try:
                self._made[number] = self._make(number, self._graph.nodes[number])
            except _CycleError:
                self._made.pop(number, None)
                raise
            finally:
                self._under_way.remove(number)
        return self._made[number]

    def _part(self, node: ObjectNode, name: str, default: Any = None) -> Any:
        return self._get(node.parts[name]) if name in node.parts else default

    def _own(self, node: ObjectNode) -> dict[str, Any]:
        return {name: self._get(part) for name, part in node.own_parts().items()}

    def _make(self, number: int, node: ObjectNode) -> Any:
        if "(made by)" in node.parts:
            return keras_attributes.members(self._part(node, "(made by)"))[self._part(node, "(place)")]
        match node.kind:
            case "literal":
                return ast.literal_eval(node.text)
            case "float":
                return float(node.text)
            case "list" | "tuple" | "set":
                return getattr(builtins, node.kind)(self._own(node).values())
            case "dict":
                return {key: self._get(part) for key, part in node.parts.items()}
            case "array" if node.text in self._graph.arrays:
                return self._graph.arrays[node.text]
            case "import":
                for inner in self._part(node, "(submodules)", ()):
                    importlib.import_module(node.text.replace(":", f".{inner}"))
                return _imported(node.text)
            case "module":
                return self._module(node)
            case "function" | "bytecode" | "class":
                return self._definition(number, node)
            case "call":
                return self._call(number, node)
            case "instance":
                return self._instance(number, node)
            case "reference":
                return self._reference(node)
            case "configured":
                return self._configured(node)
            case "held":
                return keras_objects.Held(self._part(node, "(value)"))
            case "layer":
                return self._layer(number, node)
            case "variable":
                return self._variable(node)
            case "wiring":
                return self._wiring(node)
            case "tensor":
                return self._tensors[int(node.text)]
        what = f"an array of {node.text.rpartition(' ')[0]}" if node.kind == "array" else node.text
        return _Missing(f"The code uses {what}, which a checkpoint cannot keep. {self._remedy}")

    # Python's objects

    def _module(self, node: ObjectNode) -> types.ModuleType:
        module = types.ModuleType(node.text)
        for name, part in node.parts.items():
            self._unbound.append((part, functools.partial(setattr, module, name)))
        return module

    def _definition(self, number: int, node: ObjectNode) -> Any:
        name = node.text if node.kind == "class" else self._part(node, "(name)")
        registered = self._part(node, "(registered)")
        for known_as in (registered, name):
            if known_as in self._replacements:
                return self._replacements[known_as]
        made = self._class(node) if node.kind == "class" else self._function(node, name)
        if registered:
            keras_objects.register(made, registered)
        return made

    def _function(self, node: ObjectNode, name: str) -> types.FunctionType:
        if node.kind == "bytecode":
            raise NotKeptError(
                f"Python had no source for {name}, as for code typed at its prompt. {self._remedy}"
            )
        module = self._part(node, "(module)")
        code = _compiled(node.text, self._part(node, "(free)"))
        cells = {free: types.CellType() for free in code.co_freevars}
        function = types.FunctionType(
            code, {"__name__": module, "__builtins__": builtins}, name, None, tuple(cells.values())
        )
        function.__qualname__ = name
        for used, part in node.own_parts().items():
            if used in cells:
                self._unbound.append((part, functools.partial(setattr, cells[used], "cell_contents")))
            else:
                self._unbound.append((part, functools.partial(function.__globals__.__setitem__, used)))

        def set_defaults(defaults: dict[str, Any]) -> None:
            by_position = code.co_varnames[: code.co_argcount]
            function.__defaults__ = tuple(defaults[own] for own in by_position if own in defaults) or None
            function.__kwdefaults__ = {
                own: value for own, value in defaults.items() if own not in by_position
            }

        self._unbound.append((node.parts["(defaults)"], set_defaults))
        self._unbound.append((node.parts["(attributes)"], vars(function).update))
        return function

    def _class(self, node: ObjectNode) -> type:
        self._classes_under_way += 1
        try:
            members = self._own(node) | {"__module__": self._part(node, "(module)")}
            bases = self._part(node, "(bases)")
            fields = self._part(node, "(fields)")
        finally:
            self._classes_under_way -= 1
        if fields is not None:
            members |= {name: dataclasses.field(**options) for name, options in fields.items()}
            members |= {"__annotations__": dict.fromkeys(fields, object), "__module__": "__main__"}
        made = types.new_class(node.text, bases, exec_body=lambda namespace: namespace.update(members))
        if fields is None:
            return made
        return dataclasses.dataclass(made, frozen=self._part(node, "(frozen)"))

    def _call(self, number: int, node: ObjectNode) -> Any:
        maker, arguments, keywords = (
            self._part(node, "(maker)"),
            self._part(node, "(arguments)"),
            self._own(node),
        )
        self._bind()
        made = self._made[number] = maker(*arguments, **keywords)
        return made

    def _instance(self, number: int, node: ObjectNode) -> Any:
        kind = self._part(node, "(class)")
        self._bind()
        made = self._made[number] = kind.__new__(kind)
        for name, value in self._own(node).items():
            object.__setattr__(made, name, value)
        return made

    def _reference(self, node: ObjectNode) -> str:
        """Returns a reference to the kept object, and not the object, since a metric is named after it."""
        module = types.ModuleType(f"hvdtrain_kept_{uuid.uuid4().hex}")
        setattr(module, node.text, self._part(node, "(value)"))
        sys.modules[module.__name__] = module
        return f"{module.__name__}:{node.text}"

    # Keras's objects

    def _configured(self, node: ObjectNode) -> Any:
        kind, config = self._part(node, "(class)"), self._own(node)
        self._bind()
        made = keras_objects.from_config(kind, config)
        if not isinstance(made, keras.Layer):
            return made
        if assets := self._part(node, "(assets)"):
            with tempfile.TemporaryDirectory() as folder:
                for name, content in assets.items():
                    content.tofile(Path(folder, Path(name).name))
                made.load_assets(folder)
        if (shapes := self._part(node, "(build)")) and not made.built:
            made.build_from_config(shapes)
        for place, rank, alpha in self._part(node, "(lora)", ()):
            if not (inner := all_layers(made)[place]).lora_enabled:
                inner.enable_lora(rank, alpha)
        made.activity_regularizer = self._part(node, "(activity_regularizer)")
        penalties = self._part(node, "(regularizers)"), self._part(node, "(constraints)")
        for weight, regularizer, constraint in zip(own_weights(made), *penalties, strict=False):
            weight.regularizer = regularizer
            weight.constraint = constraint
        if "(values)" in node.parts:  # It is no part of the model, as a teacher is not.
            values = self._part(node, "(values)")
            if missing := [value for value in values if isinstance(value, _Missing)]:
                raise NotKeptError(f"The code uses the weights of {made.name}. {missing[0]._message}")
            made.set_weights(values)
            refresh_from_weights(made)
        return made

    def _variable(self, node: ObjectNode) -> keras.Variable:
        settings = self._own(node)
        regularizer, constraint = settings.pop("regularizer"), settings.pop("constraint")
        variable = keras.Variable("zeros", **settings)
        if "(values)" in node.parts:
            variable.assign(self._part(node, "(values)"))
        variable.regularizer = regularizer
        variable.constraint = constraint
        return variable

    def _layer(self, number: int, node: ObjectNode) -> Any:
        kind, settings = self._part(node, "(class)"), self._part(node, "(settings)")
        self._bind()
        ends = self._part(node, "(wiring)") if issubclass(kind, keras_attributes.Functional) else None
        made = kind.__new__(kind)
        keras_attributes.initialize(made, settings, ends)
        self._made[number] = made
        stores, attributes = self._part(node, "(tracked)"), self._own(node)
        self._bind()
        keras_attributes.fill(made, stores, attributes, settings.get("built", False))
        return made

    def _wiring(self, node: ObjectNode) -> tuple[Any, Any]:
        """Repeats the calls that make a functional model, and returns its inputs and outputs."""
        outer = self._tensors
        self._tensors = [keras.Input(**settings) for settings in self._part(node, "(inputs)")]
        try:
            for step in node.own_parts().values():
                self._tensors += keras.tree.flatten(self._get(step))
            return self._part(node, "(takes)"), self._part(node, "(gives)")
        finally:
            self._tensors = outer
