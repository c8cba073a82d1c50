"""Finding a live function's source, in a file, a notebook's cell or `python -c`."""

import ast
import copy
import dis
import hashlib
import linecache
import sys
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from hvdtrain.config.user_modules import is_library

Definition = ast.FunctionDef | ast.Lambda


def with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_nested(constant)


def _arguments_of(code: CodeType, *operations: str) -> list[Any]:
    steps = (step for nested in with_nested(code) for step in dis.get_instructions(nested))
    return [step.argval for step in steps if step.opname in operations]


def names_in(code: CodeType) -> set[str]:
    return {name for nested in with_nested(code) for name in nested.co_names}


def used_values(function: FunctionType) -> dict[str, Any]:
    """The globals and the variables of enclosing functions that it uses."""
    code, known = function.__code__, function.__globals__
    names = _arguments_of(code, "LOAD_GLOBAL", "LOAD_NAME")
    values = {name: known[name] for name in names if name in known}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It has no value yet.
            values[name] = cell.cell_contents
    return {name: value for name, value in values.items() if name.isidentifier()}


def _ingredients(code: CodeType) -> list[str]:
    """What does not depend on the code around it, as the instructions do."""
    found = _arguments_of(code, "LOAD_CONST", "BINARY_OP", "COMPARE_OP")
    shown = [sorted(map(repr, item)) if isinstance(item, frozenset) else item for item in found]
    return [*sorted(names_in(code)), *(repr(item) for item in shown if not isinstance(item, CodeType))]


def bytecode_digest(code: CodeType) -> str:
    steps = [nested.co_code for nested in with_nested(code)]
    return hashlib.sha256(repr((steps, _ingredients(code))).encode()).hexdigest()[:12]


class _File(NamedTuple):
    definitions: list[Definition]
    codes: list[CodeType]


@lru_cache(maxsize=64)
def _parsed(text: str) -> _File:
    with suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        tree = ast.parse(text)
        code = compile(tree, "", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
        return _File(
            [node for node in ast.walk(tree) if isinstance(node, Definition)], list(with_nested(code))
        )
    return _File([], [])


def _texts(function: FunctionType) -> Iterator[str]:
    """What its file may have held when it was compiled."""
    name = function.__code__.co_filename
    if name == "<string>" and "-c" in sys.orig_argv[:-1]:
        yield sys.orig_argv[sys.orig_argv.index("-c") + 1]
    yield "".join(linecache.getlines(name, function.__globals__))
    yield "".join(linecache.updatecache(name, function.__globals__)) if name[0] != "<" else ""


def _is_compiled_from(file: _File, code: CodeType) -> bool:
    """The file may have been edited since."""
    namesakes = [
        own for own in file.codes if (own.co_name, own.co_firstlineno) == (code.co_name, code.co_firstlineno)
    ]
    is_rewritten = any(name.startswith("@") for name in names_in(code))  # As pytest does to asserts.
    return any(is_rewritten or _ingredients(own) == _ingredients(code) for own in namesakes)


def _starts_as(node: Definition, code: CodeType) -> bool:
    first_line = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
    return (getattr(node, "name", "<lambda>"), first_line) == (code.co_name, code.co_firstlineno)


def _steps_inside(node: Definition, code: CodeType) -> int:
    """It tells apart the lambdas of one line."""
    if not isinstance(node, ast.Lambda):
        return 0
    start = (node.body.lineno, node.body.col_offset)
    end = (node.body.end_lineno or 0, node.body.end_col_offset or 0)
    return sum(
        start <= (line or 0, column or 0) and (end_line or 0, end_column or 0) <= end
        for line, end_line, column, end_column in code.co_positions()
    )


def _definition(function: FunctionType) -> Definition | None:
    code = function.__code__
    for file in map(_parsed, _texts(function)):
        found = [node for node in file.definitions if _starts_as(node, code)]
        if found and _is_compiled_from(file, code):
            # Reversed, so that of nested lambdas the innermost wins.
            return copy.deepcopy(max(reversed(found), key=lambda node: _steps_inside(node, code)))
    return None


class _StandAlone(ast.NodeTransformer):
    """Makes a body independent of the class and the project that it stood in."""

    def __init__(self, function: FunctionType) -> None:
        self._names = names_in(function.__code__)
        self._package = function.__globals__.get("__package__")
        self.imported: dict[str, Any] = {}

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if node.attr.startswith("__") and node.attr not in self._names:  # Python put the class's name first.
            node.attr = min((name for name in self._names if name.endswith(node.attr)), default=node.attr)
        return self.generic_visit(node)

    def _run_now(self, node: ast.Import | ast.ImportFrom) -> ast.AST:
        with suppress(Exception):
            exec(ast.unparse(node), {"__package__": self._package}, self.imported)
            return ast.Pass()
        return node

    def visit_Import(self, node: ast.Import) -> ast.AST:
        return node if all(is_library(alias.name) for alias in node.names) else self._run_now(node)

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.AST:
        return node if not node.level and is_library(node.module or "") else self._run_now(node)


class FunctionSource(NamedTuple):
    text: str  # Without decorators, defaults and annotations, which were evaluated outside it.
    imported: dict[str, Any]  # What its body imports from the user's project, and now takes as globals.


def source_of(function: FunctionType) -> FunctionSource | None:
    node = _definition(function)
    if node is None:
        return None
    node.args.defaults = []
    node.args.kw_defaults = [None for _ in node.args.kwonlyargs]
    for argument in ast.walk(node):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    if isinstance(node, ast.FunctionDef):
        node.decorator_list = []
        node.returns = None
    changer = _StandAlone(function)
    return FunctionSource(ast.unparse(changer.visit(node)), changer.imported)
