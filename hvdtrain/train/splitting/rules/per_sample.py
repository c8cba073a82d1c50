"""Convolutions, pooling, images and losses: ops whose first axis is the samples by definition."""

import math

from hvdtrain.train.splitting.graph import Op
from hvdtrain.train.splitting.labels import OWN, PARTIAL, WHOLE, Anchor, Split, Way
from hvdtrain.train.splitting.rules.table import by_sample, integers_in, rule, shape_of

# `by_sample` explains the letters.
_KINDS_BY_PATTERN = {
    "s s": """
        AvgPool AvgPool3D Conv Conv2D Conv3D DepthToSpace DepthwiseConv2dNative Dilation2D ExtractImagePatches
        ExtractVolumePatches LRN MaxPool MaxPool3D MaxPoolV2 ResizeArea ResizeBicubic ResizeBilinear
        ResizeNearestNeighbor ResizeNearestNeighborGrad ScaleAndTranslate SpaceToDepth
    """,
    "S-s s": "Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput",
    "s-s +": """
        Conv2DBackpropFilter Conv3DBackpropFilterV2 DepthwiseConv2dNativeBackpropFilter
        Dilation2DBackpropFilter
    """,
    "s-s s": "Dilation2DBackpropInput",
    "Ss s": "AvgPool3DGrad AvgPoolGrad",
    "ss s": "InTopKV2 LowerBound ResizeBicubicGrad ResizeBilinearGrad ScaleAndTranslateGrad UpperBound",
    "sss s": "LRNGrad MaxPool3DGrad MaxPool3DGradGrad MaxPoolGrad MaxPoolGradGrad MaxPoolGradV2",
    "ss ss": "SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits",
}
_PATTERNS = {kind: pattern for pattern, kinds in _KINDS_BY_PATTERN.items() for kind in kinds.split()}


@rule(*_PATTERNS)
def _per_sample(op: Op, anchor: Anchor) -> Way | None:
    return by_sample(op, anchor, _PATTERNS[op.type])


@rule("ImageProjectiveTransformV3")
def _transform(op: Op, anchor: Anchor) -> Way | None:
    is_one_for_all = shape_of(op.inputs[1])[0] == 1
    return by_sample(op, anchor, "s- s" if is_one_for_all else "ss s")


@rule("SpaceToBatchND", "BatchToSpaceND")
def _blocks_as_batch(op: Op, anchor: Anchor) -> Way | None:
    """Splits the ops that move blocks into and out of the batch axis, with one group for each copy.

    A dilated convolution makes a copy of the batch for each place in a block, and puts them end to end.
    """
    copies = math.prod(integers_in(op.inputs[1]))
    is_of_copies = anchor.is_output == (op.type == "SpaceToBatchND")
    groups = anchor.split.groups
    if anchor.split.axis or (is_of_copies and groups % copies):
        return None
    plain = Split(0, groups // copies if is_of_copies else groups)
    copied = Split(0, plain.groups * copies)
    before, after = (plain, copied) if op.type == "SpaceToBatchND" else (copied, plain)
    return Way([before, WHOLE, WHOLE], [after])


@rule("FusedBatchNormV3")
def _batch_normalization(op: Op, anchor: Anchor) -> Way | None:
    """Splits BatchNorm outside training only.

    In training it needs the whole batch. Our kernels take its place where that matters.
    """
    if op.attr("is_training") or anchor.place or anchor.split.axis:
        return None
    return Way([anchor.split, *[WHOLE] * 4], [anchor.split, *[WHOLE] * 5])


@rule("FusedBatchNormGradV3")
def _batch_normalization_gradient(op: Op, anchor: Anchor) -> Way | None:
    if op.attr("is_training") or anchor.place > (0 if anchor.is_output else 1) or anchor.split.axis:
        return None
    return Way([anchor.split] * 2 + [WHOLE] * 4, [anchor.split, PARTIAL, PARTIAL, WHOLE, WHOLE])


def _recurrent_splits(op: Op, anchor: Anchor) -> tuple[Split, Split, Split]:
    """Returns how cuDNN's sequences, states and lengths are split."""
    groups, axis = anchor.split.groups, int(op.attr("time_major"))
    return Split(axis, groups), Split(axis, groups), Split(0, groups)


@rule("CudnnRNNV3")
def _recurrent(op: Op, anchor: Anchor) -> Way | None:
    sequences, state, lengths = _recurrent_splits(op, anchor)
    carry = state if op.attr("rnn_mode") == "lstm" else WHOLE
    way = Way([sequences, state, carry, WHOLE, lengths], [sequences, state, carry, OWN, OWN])
    return _if_it_fits(way, anchor)


@rule("CudnnRNNBackpropV3")
def _recurrent_gradient(op: Op, anchor: Anchor) -> Way | None:
    sequences, state, lengths = _recurrent_splits(op, anchor)
    results = [sequences, state, state if op.attr("rnn_mode") == "lstm" else WHOLE]
    way = Way([*results, WHOLE, lengths, *results, *results, OWN, OWN], [*results, PARTIAL])
    return _if_it_fits(way, anchor)


def _if_it_fits(way: Way, anchor: Anchor) -> Way | None:
    return way if anchor.pick(way.inputs, way.outputs) == anchor.split else None
