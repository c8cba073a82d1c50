"""The objects that are kept besides code, arrays and Keras's own: a closed list, and plain instances.

No object is asked how to serialise itself, as pickle would ask. Anything else is recorded as missing.
"""

import collections
import datetime
import decimal
import enum
import fractions
import logging
import re
from collections.abc import Callable
from pathlib import Path, PurePath
from types import MemberDescriptorType, SimpleNamespace
from typing import Any

import numpy as np
import tensorflow as tf

Recipe = tuple[Any, ...]  # A callable, and the arguments with which it gives an equal value.

_WRITTEN_IN_C = 1 << 8  # The flag of a type that cannot be changed.
_RECIPES: dict[type, Callable[[Any], Recipe]] = {
    enum.Enum: lambda member: (type(member), member.value),
    PurePath: lambda path: (Path, *path.parts),
    slice: lambda span: (slice, span.start, span.stop, span.step),
    range: lambda span: (range, span.start, span.stop, span.step),
    re.Pattern: lambda pattern: (re.compile, pattern.pattern, pattern.flags),
    decimal.Decimal: lambda number: (decimal.Decimal, str(number)),
    fractions.Fraction: lambda number: (fractions.Fraction, str(number)),
    datetime.timedelta: lambda span: (datetime.timedelta, span.days, span.seconds, span.microseconds),
    collections.defaultdict: lambda items: (collections.defaultdict, items.default_factory, dict(items)),
    collections.OrderedDict: lambda items: (collections.OrderedDict, dict(items)),
    collections.Counter: lambda items: (collections.Counter, dict(items)),
    collections.deque: lambda items: (collections.deque, list(items), items.maxlen),
    logging.Logger: lambda logger: (logging.getLogger, logger.name),
    np.dtype: lambda dtype: (np.dtype, dtype.descr if dtype.names else dtype.str),
    tf.DType: lambda dtype: (tf.as_dtype, dtype.name),
    tf.TensorShape: lambda shape: (tf.TensorShape, shape.as_list()),
}


def recipe_of(value: Any) -> Recipe | None:
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return (type(value), *value)
    for kind, recipe in _RECIPES.items():
        if isinstance(value, kind):
            return recipe(value)
    return None


def attributes_of(value: Any) -> dict[str, Any]:
    """Of an instance that is nothing but its class and its attributes. Raises TypeError for any other."""
    kind: Any = type(value)
    is_in_python = not any(base.__flags__ & _WRITTEN_IN_C for base in kind.__mro__[:-1])
    if not (is_in_python and kind.__new__ is object.__new__) and kind is not SimpleNamespace:
        raise TypeError("It may hold more than its attributes.")
    attributes = dict(getattr(value, "__dict__", {}))
    for base in kind.__mro__:
        for name, member in vars(base).items():
            if isinstance(member, MemberDescriptorType) and name != "__dict__" and hasattr(value, name):
                attributes[name] = getattr(value, name)
    return attributes
