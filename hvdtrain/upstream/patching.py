"""Replacing another library's functions for a while."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

Wrapper = Callable[..., Any]  # It gets the original function, and then that function's arguments.


@contextmanager
def replaced(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    original = getattr(owner, name)
    is_inherited = isinstance(owner, type) and name not in vars(owner)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        if is_inherited:
            delattr(owner, name)
        else:
            setattr(owner, name, original)


@contextmanager
def wrapped(owner: Any, name: str, wrapper: Wrapper) -> Iterator[None]:
    """Sends the calls of a module's function or a class's method through `wrapper`, within the context."""
    original = getattr(owner, name)

    @wraps(original)
    def replacement(*arguments: Any, **keywords: Any) -> Any:
        return wrapper(original, *arguments, **keywords)

    with replaced(owner, name, replacement):
        yield


@contextmanager
def methods_replaced(name: str, replacements: Mapping[Any, Callable[..., Any]]) -> Iterator[None]:
    """Gives each object its own function in the place of the named method, within the context."""
    # It is set through vars(), since a layer's __setattr__ would track it as part of the layer.
    for owner, replacement in replacements.items():
        vars(owner)[name] = replacement
    try:
        yield
    finally:
        for owner in replacements:
            del vars(owner)[name]


def _with_descendants(base: type) -> set[type]:
    return {base}.union(*map(_with_descendants, base.__subclasses__()))


@contextmanager
def wrapped_in_subclasses(base: type, name: str, wrapper: Wrapper) -> Iterator[None]:
    """Sends every override of a method through `wrapper`, but not the calls that it makes in turn."""
    is_inside = False

    def outermost(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        nonlocal is_inside
        if is_inside:
            return original(*arguments, **keywords)
        is_inside = True
        try:
            return wrapper(original, *arguments, **keywords)
        finally:
            is_inside = False

    with ExitStack() as patches:
        for kind in _with_descendants(base):
            if kind is base or name in vars(kind):
                patches.enter_context(wrapped(kind, name, outermost))
        yield
