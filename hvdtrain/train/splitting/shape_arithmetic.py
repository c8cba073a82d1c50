"""Works out the integers that ops take as shapes and axes, also where some sizes are open.

Rules need them to tell what an op does with the axis of the samples. An unknown entry is NaN.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from hvdtrain.train.splitting.graph import Op, Value
from hvdtrain.train.splitting.rules.elementwise import ELEMENTWISE

MOST_NUMBERS = 16


def _sizes(value: Value) -> Any:
    return None if value.shape is None else [np.nan if size is None else size for size in value.shape]


def _strided_slice(op: Op, values: Any, begin: Any, end: Any, strides: Any) -> Any:
    if op.attr("ellipsis_mask") or op.attr("new_axis_mask") or values.ndim != 1:
        return None
    if op.attr("shrink_axis_mask"):
        return values[int(begin[0])]
    start = None if op.attr("begin_mask") else int(begin[0])
    return values[start : None if op.attr("end_mask") else int(end[0]) : int(strides[0])]


def _slice(op: Op, values: Any, begin: Any, size: Any) -> Any:
    bounds = zip(_integers(begin), _integers(size), strict=True)
    return values[tuple(slice(start, None if length < 0 else start + length) for start, length in bounds)]


def _gathered(op: Op, values: Any, places: Any, axis: Any) -> Any:
    return values[np.array(_integers(places), int).reshape(places.shape)] if values.ndim == 1 else None


def _range(op: Op, *bounds: Any) -> Any:
    numbers = range(*map(int, bounds))
    return list(numbers) if len(numbers) <= MOST_NUMBERS else None


def _unpacked(op: Op, values: Any) -> list[Any]:
    return list(np.moveaxis(values, op.attr("axis"), 0))


def _stitched(op: Op, *inputs: Any) -> Any:
    places, values = (np.concatenate([part.ravel() for part in half]) for half in _halves(inputs))
    merged = {int(place): value for place, value in zip(places, values, strict=True)}
    return [merged[place] for place in range(len(merged))]


def _halves(inputs: tuple[Any, ...]) -> tuple[Any, Any]:
    return inputs[: len(inputs) // 2], inputs[len(inputs) // 2 :]


def _concat_offsets(op: Op, axis: Any, *shapes: Any) -> list[Any]:
    offsets = np.zeros((len(shapes), len(shapes[0])))
    offsets[1:, int(axis)] = np.cumsum([shape[int(axis)] for shape in shapes[:-1]])
    return list(offsets)


def _broadcast_axes(op: Op, *shapes: Any) -> list[Any]:
    """Returns the axes along which each of two operands is broadcast, and its gradient therefore summed."""
    rank = max(map(len, shapes))
    one, other = ([1] * (rank - len(shape)) + _integers(shape) for shape in shapes)
    if np.array_equal(*shapes):
        return [[], []]
    return [[axis for axis, size in enumerate(own) if size == 1] for own in (one, other)]


def _integers(values: Any) -> list[int]:
    return [int(value) for value in values.ravel()]


# These need only the shapes of their inputs.
_OF_SHAPES: dict[str, Callable[[Any], Any]] = {"Shape": list, "ShapeN": list, "Size": np.prod, "Rank": len}

_OF_NUMBERS: dict[str, Callable[..., Any]] = {
    "AddV2": lambda op, one, other: one + other,
    "Cast": lambda op, values: values,
    "ConcatV2": lambda op, *inputs: np.concatenate(inputs[:-1], int(inputs[-1])),
    "DynamicStitch": _stitched,
    "ExpandDims": lambda op, values, axis: np.expand_dims(values, _integers(axis)),
    "Fill": lambda op, shape, value: np.broadcast_to(value, _integers(shape)),
    "FloorDiv": lambda op, one, other: np.floor(one / other),
    "FloorMod": lambda op, one, other: one % other,
    "GatherV2": _gathered,
    "Maximum": lambda op, one, other: np.maximum(one, other),
    "Mul": lambda op, one, other: one * other,
    "Neg": lambda op, values: -values,
    "InvertPermutation": lambda op, values: np.argsort(_integers(values)),
    "Pack": lambda op, *inputs: np.stack(inputs, op.attr("axis")),
    "Prod": lambda op, values, axes: np.prod(values, tuple(_integers(axes)), keepdims=op.attr("keep_dims")),
    "Range": _range,
    "Reshape": lambda op, values, shape: values.reshape(_integers(shape)),
    "Slice": _slice,
    "StridedSlice": _strided_slice,
    "Sub": lambda op, one, other: one - other,
}
_WITH_SEVERAL_OUTPUTS: dict[str, Callable[..., list[Any]]] = {
    "BroadcastGradientArgs": _broadcast_axes,
    "ConcatOffset": _concat_offsets,
    "Unpack": _unpacked,
}
# The place of the input that holds the shape of the op's output.
_SHAPED_BY = {"Reshape": 1, "BroadcastTo": 1, "Fill": 0, "StridedSliceGrad": 0, "Slice": 2, "AvgPoolGrad": 0}
_OF_SIZES_ALONE = ("Fill", "Range", "StridedSliceGrad")
_OF_TENSOR_AND_SIZES = (
    *("BroadcastTo", "MirrorPad", "Pad", "PadV2", "Reshape", "ResizeBilinear", "ResizeNearestNeighbor"),
    *("Slice", "SplitV", "StridedSlice", "Tile", "TopKV2"),
)


def _results(op: Op) -> list[Any]:
    if op.type in _OF_SHAPES:
        return [None if sizes is None else _OF_SHAPES[op.type](sizes) for sizes in map(_sizes, op.inputs)]
    inputs: list[Any] = [value.numbers for value in op.inputs]
    if any(numbers is None for numbers in inputs):
        return []
    try:
        with np.errstate(all="ignore"):
            if op.type in _WITH_SEVERAL_OUTPUTS:
                return _WITH_SEVERAL_OUTPUTS[op.type](op, *inputs)
            return [_OF_NUMBERS[op.type](op, *inputs)] if op.type in _OF_NUMBERS else []
    except (ValueError, LookupError, OverflowError):  # An unknown number was needed as an integer.
        return []


def _is_small(value: Value) -> bool:
    return value.dtype in (tf.int32, tf.int64) and (value.shape is None or len(value.shape) <= 2)


def _with_sizes_from(sizes: np.ndarray | None, output: Value) -> None:
    if sizes is not None:
        told = [int(size) if size >= 0 else None for size in sizes.ravel()]
        inferred = output.shape or [None] * len(told)
        output.shape = tuple(own if size is None else size for size, own in zip(told, inferred, strict=True))


def _broadcast_size(of_operands: list[int | None], inferred: int | None) -> int | None:
    """Returns the size of an output's axis. `inferred` is what TensorFlow has found for it."""
    for size in (*of_operands, inferred):
        if size not in (1, None):
            return size
    return None if None in of_operands and inferred is None else 1


def _with_sizes_of_operands(op: Op) -> None:
    """Fills in the open sizes of an elementwise op's output from the shapes of its operands.

    TensorFlow could not infer the sizes that follow from what we have worked out earlier.
    """
    shapes: list[Any] = [value.shape for value in op.inputs]
    (output,) = op.outputs
    if None in shapes or output.dtype == tf.variant or not output.is_open:
        return
    rank = max(map(len, shapes))
    padded = [(1,) * (rank - len(shape)) + shape for shape in shapes]
    by_axis = zip(*padded, output.shape or [None] * rank, strict=True)
    output.shape = tuple(_broadcast_size(of_operands, inferred) for *of_operands, inferred in by_axis)


def _with_sizes_before_broadcast(op: Op) -> None:
    axes, rank = op.inputs[1], op.inputs[0].rank
    if rank and op.attr("keep_dims") and axes.op and axes.op.type == "BroadcastGradientArgs":
        sizes = axes.op.inputs[axes.op.outputs.index(axes)].numbers
        if sizes is not None and len(sizes) <= rank:
            _with_sizes_from(np.concatenate([np.ones(rank - len(sizes)), sizes]), op.outputs[0])


def note_numbers(value: Value, numbers: Any) -> None:
    """Records the value's numbers if they are few and small. Large ones may overflow in TensorFlow."""
    if np.size(numbers) <= MOST_NUMBERS and not (np.abs(np.array(numbers, np.float64)) >= 2**31).any():
        value.numbers = np.array(numbers, np.float64)


def takes_varying_sizes(op: Op) -> bool:
    """Returns whether the op's bounds or sizes change from step to step, as a random crop's do."""
    sizes = (
        op.inputs if op.type in _OF_SIZES_ALONE else op.inputs[1:] if op.type in _OF_TENSOR_AND_SIZES else []
    )
    return any(value.dtype.is_integer and not value.is_fixed for value in sizes)


def work_out(op: Op) -> None:
    """Adds to the op's outputs what follows from the numbers in its inputs."""
    is_fixed = op.type in _OF_SHAPES or (not op.has_effects and all(value.is_fixed for value in op.inputs))
    for output in op.outputs:
        output.is_fixed = is_fixed
    if op.type in _SHAPED_BY:
        _with_sizes_from(op.inputs[_SHAPED_BY[op.type]].numbers, op.outputs[0])
    elif op.type in ELEMENTWISE:
        _with_sizes_of_operands(op)
    elif op.type == "Sum":
        _with_sizes_before_broadcast(op)
    if op.outputs and _is_small(op.outputs[0]):
        for output, result in zip(op.outputs, _results(op), strict=False):
            if result is not None:
                note_numbers(output, result)
