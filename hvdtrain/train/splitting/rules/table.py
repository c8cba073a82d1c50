"""The table of rules, and the helpers with which most of them are written."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import tensorflow as tf

from hvdtrain.train.splitting.graph import Op, Value
from hvdtrain.train.splitting.labels import PARTIAL, WHOLE, Anchor, Emit, Label, ShapeOf, Split, Way
from hvdtrain.upstream.tensorflow_graphs import make_op

Rule = Callable[[Op, Anchor], Way | None]
RULES: dict[str, Rule] = {}

# A name for each axis of a tensor. Axes of one name are split together, and None is never split.
Axes = Sequence[Hashable]


class UnknownError(Exception):
    """Says that the trace does not tell a rank or a number that the rule needs."""


class ShapeWith(tuple[Hashable, ...]):
    """Stands for an input that holds the shape of a tensor with these axes."""


def rule(*kinds: str) -> Callable[[Rule], Rule]:
    def add(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(kinds, function))
        return function

    return add


def rank_of(value: Value) -> int:
    if value.rank is None:
        raise UnknownError
    return value.rank


def shape_of(value: Value) -> tuple[Any, ...]:
    if value.shape is None:
        raise UnknownError
    return value.shape


def integers_in(value: Value) -> list[int]:
    if (integers := value.integers) is None:
        raise UnknownError
    return integers


def axes_in(value: Value, rank: int) -> list[int]:
    return [axis % rank for axis in integers_in(value)]


def without(axes: Iterable[Hashable], fixed: Iterable[Hashable]) -> list[Hashable]:
    """Returns the axes with those in `fixed` barred from being split."""
    barred = set(fixed)
    return [None if axis in barred else axis for axis in axes]


def broadcast(value: Value, axes: Axes) -> list[Hashable]:
    """Returns the axes of an operand that is broadcast to `axes`."""
    shape = shape_of(value)
    return [
        None if size == 1 else axis for size, axis in zip(shape, axes[len(axes) - len(shape) :], strict=True)
    ]


def by_axes(
    op: Op, anchor: Anchor, inputs: Sequence[Axes], outputs: Sequence[Axes], emit: Emit | None = None
) -> Way | None:
    """Returns the way that splits every axis with the name of the anchor's axis, or None.

    As in an einsum, an output that lacks the split axis is a partial sum. Further inputs are whole.
    """
    given = outputs if anchor.is_output else inputs
    if anchor.place >= len(given) or isinstance(given[anchor.place], ShapeWith):
        return None
    axes = given[anchor.place]
    name = axes[anchor.split.axis] if anchor.split.axis < len(axes) else None
    if name is None or any(list(own).count(name) > 1 for own in (*inputs, *outputs)):
        return None

    def split_in(own: Axes) -> Split:
        return Split(list(own).index(name), anchor.split.groups)

    def needed(own: Axes) -> Label | ShapeOf:
        if name not in own:
            return WHOLE
        return ShapeOf(split_in(own)) if isinstance(own, ShapeWith) else split_in(own)

    further = [WHOLE] * (len(op.inputs) - len(inputs))
    results = [split_in(own) if name in own else PARTIAL for own in outputs]
    return Way([*map(needed, inputs), *further], results, emit)


_BY_LETTER: dict[str, Axes] = {"s": ["sample"], "S": ShapeWith(["sample"]), "-": [], "+": []}


def by_sample(op: Op, anchor: Anchor, pattern: str) -> Way | None:
    """Returns the way for an op that treats the entries of the first axis apart.

    `pattern` has a letter for each input and output. `s` has the samples first, `S` is the shape of such a
    tensor, `-` is whole, and `+` is summed over the samples.
    """
    inputs, outputs = ([_BY_LETTER[letter] for letter in side] for side in pattern.split(" "))
    return by_axes(op, anchor, inputs, outputs)


def run_as_it_is(op: Op, *inputs: tf.Tensor) -> Sequence[tf.Tensor]:
    if op.function:
        return op.function(op, *inputs)
    return make_op(op.type, inputs, [output.dtype for output in op.outputs], op.attrs)
