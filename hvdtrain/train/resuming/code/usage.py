"""What a function's source means: its form without what changes no result, and the names that it uses."""

import ast
import hashlib
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

_ONLY_REPORT = {"print", "debug", "info", "warn", "warning", "sleep"}
_MUTATE = {"append", "extend", "insert", "add", "update", "setdefault", "pop", "clear", "remove", "put"}
_SEE_EVERYTHING = {"getattr", "vars", "asdict", "astuple", ".asdict", ".astuple", ".__dict__"}
_SET_UP = ("__init__", "__post_init__", "build")


@dataclass
class Usage:
    """A global is spelled `name`, and an attribute of anything `.name`."""

    read: set[str] = field(default_factory=set)
    read_whole: set[str] = field(default_factory=set)  # As opposed to `name["key"]` alone.
    keys: set[tuple[str, str]] = field(default_factory=set)
    changed: set[str] = field(default_factory=set)  # So it is state, such as a counter, and no setting.

    def include(self, other: "Usage") -> None:
        self.read |= other.read
        self.read_whole |= other.read_whole
        self.keys |= other.keys
        self.changed |= other.changed

    def size(self) -> int:
        return len(self.read) + len(self.read_whole) + len(self.keys) + len(self.changed)

    def reads_attribute(self, name: str) -> bool:
        return f".{name}" in self.read or not self.read.isdisjoint(_SEE_EVERYTHING)

    def reads_key(self, name: str, key: str) -> bool:
        return name in self.read_whole or name not in self.read or (name, key) in self.keys


def _changes_no_result(statement: ast.AST) -> bool:
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
        called = statement.value.func
        return getattr(called, "attr", getattr(called, "id", None)) in _ONLY_REPORT
    if isinstance(statement, ast.Expr):
        return isinstance(statement.value, ast.Constant)
    return isinstance(statement, ast.Pass | ast.Assert)


class _Essentials(ast.NodeTransformer):
    def visit(self, node: ast.AST) -> ast.AST | None:
        if _changes_no_result(node):
            return None
        if isinstance(node, ast.AnnAssign):
            return ast.Assign([node.target], node.value, lineno=0) if node.value else None
        if _is_constant_getattr(node):
            assert isinstance(node, ast.Call)
            node.func = ast.Attribute(node.args[0], _text(node.args[1]) or "", ast.Load())
        return self.generic_visit(node)


def _text(node: ast.AST) -> str | None:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None


def _is_constant_getattr(node: ast.AST) -> bool:
    is_getattr = isinstance(node, ast.Call) and getattr(node.func, "id", None) == "getattr"
    return is_getattr and isinstance(node, ast.Call) and len(node.args) > 1 and bool(_text(node.args[1]))


def _locals(tree: ast.AST) -> list[str]:
    nodes = list(ast.walk(tree))
    outer = {name for node in nodes if isinstance(node, ast.Global | ast.Nonlocal) for name in node.names}
    stored = [node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
    return [name for name in dict.fromkeys(stored) if name not in outer]


def _usage(tree: ast.AST, own_names: set[str]) -> Usage:
    def spelled(node: ast.AST) -> str | None:
        if isinstance(node, ast.Attribute):
            return f".{node.attr}"
        return node.id if isinstance(node, ast.Name) and node.id not in own_names else None

    usage = Usage()
    for parent in ast.walk(tree):
        for node in ast.iter_child_nodes(parent):
            if (name := spelled(node)) is None:
                continue
            is_indexed = isinstance(parent, ast.Subscript) and parent.value is node
            is_stored = not isinstance(getattr(parent if is_indexed else node, "ctx", None), ast.Load)
            if is_stored or getattr(parent, "attr", None) in _MUTATE:
                usage.changed.add(name)
            usage.read.add(name)
            if is_indexed and isinstance(parent, ast.Subscript) and (key := _text(parent.slice)):
                usage.keys.add((name, key))
            else:
                usage.read_whole.add(name)
    return usage


class _GetAsIndex(ast.NodeTransformer):
    """`settings.get("key", default)` reads one key, as `settings["key"]` does."""

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if (
            isinstance(node.func, ast.Attribute)
            and node.func.attr == "get"
            and node.args
            and _text(node.args[0])
        ):
            node.func = ast.Subscript(node.func.value, node.args[0], ast.Load())
        return node


class Meaning(NamedTuple):
    digest: str
    lines: list[str]  # To show a difference.
    usage: Usage


@lru_cache(maxsize=4096)
def meaning_of(source: str) -> Meaning:
    lines = [line.strip() for line in source.splitlines()]
    tree: Any = ast.parse(source)
    _Essentials().visit(tree)
    _GetAsIndex().visit(tree)
    own = _locals(tree)
    arguments = {node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)}
    definition = tree.body[0]
    # An inner function's argument may hide a global that the outer one uses.
    outer_arguments = getattr(definition, "value", definition).args
    usage = _usage(tree, {node.arg for node in ast.walk(outer_arguments) if isinstance(node, ast.arg)})
    usage.changed -= set(own)
    if isinstance(definition, ast.FunctionDef):
        if definition.name in _SET_UP:
            usage.changed.clear()
        definition.name = "function"
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and node.id in own and node.id not in arguments:
            node.id = f"local {own.index(node.id)}"
    digest = hashlib.sha256(_outline(tree).encode()).hexdigest()[:12]
    return Meaning(digest, lines, usage)


def _outline(node: object) -> str:
    """As ast.dump, without the empty fields that differ between versions of Python."""
    if isinstance(node, ast.Constant):
        return repr(node.value)
    if isinstance(node, ast.AST):
        fields = (f"{name}={_outline(value)}" for name, value in ast.iter_fields(node) if value)
        return f"{type(node).__name__}({','.join(fields)})"
    return f"[{','.join(map(_outline, node))}]" if isinstance(node, list) else repr(node)
