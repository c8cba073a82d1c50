"""Ops through which a partial sum passes as it is, so that it is added up late, together with others."""

from collections.abc import Sequence

from hvdtrain.train.splitting.graph import Op, Value
from hvdtrain.train.splitting.labels import PARTIAL, WHOLE, Label, Way

_IN_FIRST = (
    *("BiasAddGrad", "ConjugateTranspose", "EnsureShape", "ExpandDims", "Identity", "Mean", "Neg", "Reshape"),
    *("ReverseV2", "Slice", "SplitV", "Squeeze", "StridedSlice", "Sum", "Transpose", "Unpack"),
)
# These make a larger tensor, but in a gradient that is the very tensor that has to be summed.
_WIDENING = {"UnsortedSegmentSum": 0, "StridedSliceGrad": 4, "Pad": 0, "ScatterNd": 1}
_PLACES = {**dict.fromkeys(_IN_FIRST, 0), **_WIDENING, "Split": 1, "RsqrtGrad": 1, "SqrtGrad": 1}
_SUMS = ("Add", "AddV2", "AddN", "Sub", "Pack")
_PRODUCTS = ("Mul", "MatMul", "BatchMatMulV2", "Einsum")
_QUOTIENTS = ("RealDiv", "DivNoNan", "MulNoNan")


def _is_no_larger(result: Value, value: Value) -> bool:
    return not result.is_open and result.shape == value.shape


def _linear_places(op: Op, partial: list[int]) -> Sequence[int]:
    """Returns the inputs in which, taken together, the op is linear."""
    result = op.outputs[0]
    if op.type in _PLACES:
        return [] if op.type == "Mean" and result.dtype.is_integer else [_PLACES[op.type]]
    if op.type == "Cast":
        # In fewer bits, a piece's part would be rounded before the sum.
        return [0] if result.dtype.is_floating and result.dtype.size >= 4 else []
    if op.type == "ConcatV2":
        return range(len(op.inputs) - 1)
    if op.type in _SUMS:
        is_broadcast = op.type != "Pack" and not all(
            op.inputs[place].shape == result.shape for place in partial
        )
        return [] if is_broadcast else range(len(op.inputs))
    if op.type in _PRODUCTS:
        return partial[:1] if op.type != "Mul" or _is_no_larger(result, op.inputs[partial[0]]) else []
    if op.type in _QUOTIENTS:
        return [0] if _is_no_larger(result, op.inputs[0]) else []
    return []


def linear_way(op: Op, partial: list[int]) -> Way | None:
    """Returns a way in which the inputs at these places stay partial sums, if there is one."""
    places = _linear_places(op, partial) if op.outputs else []
    if not set(partial) <= set(places):
        return None
    inputs: list[Label] = [PARTIAL if place in places else WHOLE for place in range(len(op.inputs))]
    return Way(inputs, [PARTIAL] * len(op.outputs))
