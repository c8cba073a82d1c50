"""Ops that take tensors apart or join them. Along the split axis that works at the edges of groups."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from hvdtrain.train.splitting.graph import Op, Value
from hvdtrain.train.splitting.labels import WHOLE, Anchor, Piece, ShapeOf, Split, Way
from hvdtrain.train.splitting.rules.table import (
    UnknownError,
    axes_in,
    by_axes,
    rank_of,
    rule,
    run_as_it_is,
    shape_of,
)


def _groups_of_parts(
    op: Op, anchor: Anchor, values: Sequence[Value], edges: Sequence[int] = ()
) -> list[Split] | None:
    """Returns how each value is split, if they and the edges all fall on whole groups of the anchor's."""
    axis = anchor.split.axis
    size, *sizes = (shape_of(value)[axis] for value in (anchor.pick(op.inputs, op.outputs), *values))
    if not size or not all(sizes):
        return None
    group = size // anchor.split.groups
    if any(length % group for length in (*sizes, *edges)):
        return None
    return [Split(axis, length // group) for length in sizes]


@rule("ConcatV2")
def _concatenate(op: Op, anchor: Anchor) -> Way | None:
    *parts, axis = op.inputs
    if anchor.split.axis not in axes_in(axis, rank_of(parts[0])):
        return Way([*[anchor.split] * len(parts), WHOLE], [anchor.split])
    splits = _groups_of_parts(op, anchor, [*parts, *op.outputs])
    return Way([*splits[:-1], WHOLE], splits[-1:]) if splits else None


@rule("Split", "SplitV")
def _split(op: Op, anchor: Anchor) -> Way | None:
    place = 1 if op.type == "Split" else 0
    whole, axis = op.inputs[place], op.inputs[0 if op.type == "Split" else 2]
    inputs: list[Any] = [WHOLE] * len(op.inputs)
    if anchor.split.axis not in axes_in(axis, rank_of(whole)):
        inputs[place] = anchor.split
        return Way(inputs, [anchor.split] * len(op.outputs))
    if (splits := _groups_of_parts(op, anchor, [whole, *op.outputs])) is None:
        return None
    inputs[place] = splits[0]

    def emit(piece: Piece, *given: tf.Tensor) -> list[tf.Tensor]:
        sizes = [piece.share_of(shape_of(output)[anchor.split.axis]) for output in op.outputs]
        return tf.split(given[place], sizes, anchor.split.axis)

    return Way(inputs, splits[1:], emit)


@rule("Slice")
def _slice(op: Op, anchor: Anchor) -> Way | None:
    whole, begin, size = op.inputs
    axis = anchor.split.axis
    if anchor.place:
        return None
    length = shape_of(op.outputs[0])[axis]
    takes_all = length == shape_of(whole)[axis] is not None
    if takes_all or (_starts_at(begin, axis) == 0 and size.numbers is not None and size.numbers[axis] == -1):
        return Way([anchor.split, WHOLE, ShapeOf(anchor.split)], [anchor.split])
    splits = _groups_of_parts(op, anchor, [whole, *op.outputs], [_starts_at(begin, axis)])
    return Way([splits[0], ShapeOf(splits[0]), ShapeOf(splits[1])], splits[1:]) if splits else None


def _starts_at(begin: Value, axis: int) -> int:
    if begin.numbers is None or np.isnan(begin.numbers[axis]):
        raise UnknownError
    return int(begin.numbers[axis])


class _Subscript:
    """Interprets a strided slice's masks for a tensor with `rank` axes."""

    def __init__(self, op: Op, rank: int) -> None:
        self._op = op
        self._begin, self._end, self._strides = op.inputs[1:4]
        count = shape_of(self._begin)[0]
        entries = range(count)
        new_axes = sum(self._has("new_axis_mask", entry) for entry in entries)
        self.entry_of: dict[int, int] = {}  # The key is the axis that the entry cuts.
        self.axes_left: list[int | None] = []
        axis = 0
        for entry in entries:
            if self._has("ellipsis_mask", entry):
                skipped = rank - (count - 1 - new_axes)
                self.axes_left += range(axis, axis + skipped)
                axis += skipped
            elif self._has("new_axis_mask", entry):
                self.axes_left.append(None)
            else:
                self.entry_of[axis] = entry
                self.axes_left += [] if self._has("shrink_axis_mask", entry) else [axis]
                axis += 1
        self.axes_left += range(axis, rank)

    def _has(self, mask: str, entry: int) -> bool:
        return bool(self._op.attr(mask) >> entry & 1)

    def span(self, axis: int) -> slice:
        if (entry := self.entry_of.get(axis)) is None:
            return slice(None, None, 1)
        start = None if self._has("begin_mask", entry) else _starts_at(self._begin, entry) or None
        stop = None if self._has("end_mask", entry) else _starts_at(self._end, entry)
        return slice(start, stop, _starts_at(self._strides, entry))


def _strided(
    op: Op, anchor: Anchor, whole: Value, part: Value, is_on_part: bool
) -> tuple[Split, Split, Any] | None:
    """Returns how the tensor and its part are split, and what turns the bounds into the piece's."""
    subscript = _Subscript(op, rank_of(whole))
    axis = subscript.axes_left[anchor.split.axis] if is_on_part else anchor.split.axis
    if axis is None or axis not in subscript.axes_left:
        return None
    place, span, groups = subscript.axes_left.index(axis), subscript.span(axis), anchor.split.groups
    if span == slice(None, None, 1):
        return Split(axis, groups), Split(place, groups), lambda piece, *bounds: bounds
    size = shape_of(whole)[axis]
    if span.step != 1 or not size:
        return None
    start, stop, _ = span.indices(size)
    group = (stop - start if is_on_part else size) // groups
    if stop <= start or any(edge % group for edge in (start, stop, size)):
        return None
    entry = subscript.entry_of[axis]

    def own_bounds(piece: Piece, *bounds: tf.Tensor) -> list[tf.Tensor]:
        return [
            tf.tensor_scatter_nd_update(bound, [[entry]], [piece.share_of(edge)])
            for bound, edge in zip(bounds, (start, stop), strict=True)
        ]

    return Split(axis, size // group), Split(place, (stop - start) // group), own_bounds


def _with_bounds(op: Op, own_bounds: Callable[..., Sequence[tf.Tensor]]) -> Any:
    def emit(piece: Piece, first: tf.Tensor, *inputs: tf.Tensor) -> Sequence[tf.Tensor]:
        return run_as_it_is(op, first, *own_bounds(piece, *inputs[:2]), *inputs[2:])

    return emit


@rule("StridedSlice")
def _strided_slice(op: Op, anchor: Anchor) -> Way | None:
    if anchor.place or not (found := _strided(op, anchor, op.inputs[0], op.outputs[0], anchor.is_output)):
        return None
    whole, part, own_bounds = found
    return Way([whole, WHOLE, WHOLE, WHOLE], [part], _with_bounds(op, own_bounds))


@rule("StridedSliceGrad")
def _strided_slice_gradient(op: Op, anchor: Anchor) -> Way | None:
    if not anchor.is_output and anchor.place != 4:
        return None
    if not (found := _strided(op, anchor, op.outputs[0], op.inputs[4], not anchor.is_output)):
        return None
    whole, part, own_bounds = found
    return Way([ShapeOf(whole), WHOLE, WHOLE, WHOLE, part], [whole], _with_bounds(op, own_bounds))


@rule("GatherV2")
def _gather(op: Op, anchor: Anchor) -> Way | None:
    table, indices, axis = op.inputs
    (taken,) = axes_in(axis, rank_of(table))
    shared = op.attr("batch_dims")
    shared += rank_of(indices) if shared < 0 else 0
    of_table: list[Hashable] = [None if place == taken else place for place in range(rank_of(table))]
    own = [f"index {place}" for place in range(shared, rank_of(indices))]
    outputs = [*of_table[:taken], *own, *of_table[taken + 1 :]]
    return by_axes(op, anchor, [of_table, [*range(shared), *own]], [outputs])


@rule("GatherNd")
def _gather_nd(op: Op, anchor: Anchor) -> Way | None:
    leading = range(rank_of(op.inputs[1]) - 1)
    return by_axes(op, anchor, [[], leading], [leading])


@rule("ScatterNd")
def _scatter_nd(op: Op, anchor: Anchor) -> Way | None:
    leading = range(rank_of(op.inputs[0]) - 1)
    return None if op.outputs[0].dtype in (tf.bool, tf.string) else by_axes(op, anchor, [leading] * 2, [[]])


@rule("UnsortedSegmentSum")
def _segment_sum(op: Op, anchor: Anchor) -> Way | None:
    ids = range(rank_of(op.inputs[1]))
    rest = range(len(ids), rank_of(op.inputs[0]))
    return by_axes(op, anchor, [[*ids, *rest], ids], [[None, *rest]])


@rule("Bincount", "DenseBincount")
def _count(op: Op, anchor: Anchor) -> Way | None:
    ids, _, weights = op.inputs
    axes = range(rank_of(ids))
    inputs = [axes, [], [] if 0 in shape_of(weights) else axes]
    if op.type == "DenseBincount" and len(axes) == 2:
        return by_axes(op, anchor, inputs, [[0]]) if anchor.split.axis == 0 else None
    return (
        None if op.type == "DenseBincount" and op.attr("binary_output") else by_axes(op, anchor, inputs, [[]])
    )
