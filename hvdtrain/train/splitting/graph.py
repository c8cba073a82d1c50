"""A traced function as plain records, which are cheaper to read and to change than TensorFlow's."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

T = TypeVar("T")
Sizes = tuple[int | None, ...]

# The types of the ops that TensorFlow does not have. In a trace, an op with such a name stands for each.
UPDATE = "HvdtrainUpdate"  # An optimizer applies gradients here. The op gives nothing.
GROUP_SUM = "HvdtrainGroupSum"  # Each sample's row becomes the sum of the rows in its piece of the batch.
GATE = "HvdtrainGate"  # It gives nothing, and holds back the ops that wait for it.

UNSENDABLE = (tf.variant, tf.resource)  # Such a tensor means something only in its own process.
PYTHON_CALLS = {"PyFunc", "PyFuncStateless", "EagerPyFunc"}


def update_name(number: int) -> str:
    return f"{UPDATE}_{number}_"  # TensorFlow may add a number of its own.


def update_number(name: str) -> int:
    return int(name.rpartition(UPDATE)[2].split("_")[1])


@dataclass(eq=False)
class Value:
    """A tensor of the whole batch's step."""

    dtype: tf.DType
    shape: Sizes | None
    op: "Op | None" = None  # It is None for an argument.
    # If the tensor is a few integers, such as a shape, these are their values as floats, with NaN where
    # the trace cannot tell.
    numbers: np.ndarray | None = None
    is_fixed: bool = False  # It follows from constants and shapes alone.

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)

    @property
    def is_open(self) -> bool:
        """Returns whether the trace leaves the rank or some size unknown."""
        return self.shape is None or None in self.shape

    @property
    def rough_size(self) -> int:
        """Returns the number of values, counting each open or empty axis as one entry."""
        return math.prod(size or 1 for size in self.shape or ())

    @property
    def integers(self) -> list[int] | None:
        """Returns the tensor's values as a flat list, or None unless the trace knows all of them."""
        if self.numbers is None or np.isnan(self.numbers).any():
            return None
        return [int(number) for number in self.numbers.ravel()]


@dataclass(eq=False)
class Op:
    type: str
    name: str
    inputs: list[Value]
    outputs: list[Value] = field(default_factory=list)
    attrs: dict[str, Any] = field(default_factory=dict)  # TensorFlow's AttrValue messages.
    device: str = ""
    bodies: list["Graph"] = field(default_factory=list)  # Loops, branches and compiled calls have them.
    # Where it is set, it takes the op and its inputs, and stands in for a TensorFlow op of this type.
    function: Callable[..., Sequence[tf.Tensor]] | None = None
    has_effects: bool = False  # It reads or changes state, so it runs once in a step and keeps its turn.
    is_unpredictable: bool = False  # Two ranks may get different results from the same inputs.
    after: list["Op"] = field(default_factory=list)

    def gives(self, *outputs: Value) -> list[Value]:
        for output in outputs:
            output.op = self
        self.outputs = list(outputs)
        return self.outputs

    def attr(self, name: str) -> Any:
        """Returns an attribute's value: a number, a flag, a text or a list of integers."""
        held = self.attrs[name]
        kind = held.WhichOneof("value")
        if kind == "list":
            return list(held.list.i)
        return held.s.decode() if kind == "s" else getattr(held, kind)


@dataclass(eq=False)
class Graph:
    inputs: list[Value]
    ops: list[Op]  # Each comes after all that it needs.
    outputs: list[Value]

    def all_ops(self) -> Iterator[Op]:
        """Yields every op, including those inside loops and branches."""
        for op in self.ops:
            yield op
            for body in op.bodies:
                yield from body.all_ops()


def in_order(last: Iterable[T], sources_of: Callable[[T], Iterable[T]]) -> list[T]:
    """Returns `last` and all that they need, each after its sources. Graphs are too deep for recursion."""
    ordered: list[T] = []
    seen: set[T] = set()
    waiting = [(item, False) for item in reversed(list(last))]
    while waiting:
        item, has_its_sources = waiting.pop()
        if has_its_sources:
            ordered.append(item)
        elif item not in seen:
            seen.add(item)
            waiting.append((item, True))
            waiting += [(source, False) for source in reversed(list(sources_of(item))) if source not in seen]
    return ordered
