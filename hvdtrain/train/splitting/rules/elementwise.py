"""Ops that treat each element, or each stack of trailing axes, by itself."""

import tensorflow as tf

from hvdtrain.train.splitting.graph import GROUP_SUM, Op
from hvdtrain.train.splitting.labels import WHOLE, Anchor, Piece, Way
from hvdtrain.train.splitting.rules.table import broadcast, by_axes, by_sample, rank_of, rule

_NAMES = """
    Abs Acos Acosh Add AddN AddV2 Angle ApproximateEqual AsString Asin Asinh Atan Atan2 Atanh BesselI0
    BesselI0e BesselI1 BesselI1e Betainc BitwiseAnd BitwiseOr BitwiseXor Bucketize Cast Ceil ClipByValue
    Complex ComplexAbs Conj Cos Cosh Digamma Div DivNoNan Elu EluGrad Equal Erf Erfc Erfinv Exp Expm1
    FakeQuantWithMinMaxArgs FakeQuantWithMinMaxArgsGradient Floor FloorDiv FloorMod Greater GreaterEqual
    Identity Igamma IgammaGradA Igammac Imag Inv InvGrad Invert IsFinite IsInf IsNan LeakyRelu LeakyReluGrad
    LeftShift Less LessEqual Lgamma Log Log1p LogicalAnd LogicalNot LogicalOr Maximum Minimum Mod Mul
    MulNoNan Ndtri Neg NextAfter NotEqual OnesLike Polygamma Pow Real RealDiv Reciprocal ReciprocalGrad Relu
    Relu6 Relu6Grad ReluGrad RightShift Rint Round Rsqrt RsqrtGrad SelectV2 Selu SeluGrad Sigmoid
    SigmoidGrad Sign Sin Sinh Softplus SoftplusGrad Softsign SoftsignGrad Sqrt SqrtGrad Square
    SquaredDifference StaticRegexReplace StringLength StringLower StringStrip StringToHashBucketFast
    StringToHashBucketStrong StringToNumber StringUpper Sub Tan Tanh TanhGrad TruncateDiv TruncateMod Xdivy
    Xlog1py Xlogy ZerosLike Zeta
"""
ELEMENTWISE = frozenset(_NAMES.split())

# How many trailing axes of its first input an op works on, and how many of its inputs have the leading ones.
_ON_TRAILING_AXES = {
    **dict.fromkeys(("Softmax", "LogSoftmax", "TopKV2", "NthElement", "RGBToHSV", "HSVToRGB"), (1, 1)),
    **dict.fromkeys(("FFT", "IFFT", "RFFT", "IRFFT", "MatrixDiagV3"), (1, 1)),
    **dict.fromkeys(("FFT2D", "IFFT2D", "RFFT2D", "IRFFT2D", "MatrixBandPart", "MatrixDiagPartV3"), (2, 1)),
    **dict.fromkeys(("Cholesky", "MatrixInverse", "MatrixDeterminant", "LogMatrixDeterminant"), (2, 1)),
    **dict.fromkeys(("FFT3D", "IFFT3D", "RFFT3D", "IRFFT3D", "AdjustContrastv2"), (3, 1)),
    **dict.fromkeys(("AdjustHue", "AdjustSaturation"), (1, 1)),
    "Cross": (1, 2),
    "MatrixSetDiagV3": (2, 2),
    "MatrixSolve": (2, 2),
}


@rule(*ELEMENTWISE)
def _elementwise(op: Op, anchor: Anchor) -> Way | None:
    if op.outputs[0].dtype == tf.variant or len(op.inputs) == 1:
        return Way([anchor.split] * len(op.inputs), [anchor.split])
    axes = range(max(map(rank_of, op.inputs)))
    return by_axes(op, anchor, [broadcast(value, axes) for value in op.inputs], [axes])


@rule(*_ON_TRAILING_AXES)
def _on_trailing_axes(op: Op, anchor: Anchor) -> Way | None:
    trailing, operands = _ON_TRAILING_AXES[op.type]
    leading = range(rank_of(op.inputs[0]) - trailing)
    return by_axes(op, anchor, [leading] * operands, [leading] * len(op.outputs))


@rule("Select")
def _select(op: Op, anchor: Anchor) -> Way | None:
    """Splits a `Select`, whose condition may be a single value, or one value for each row."""
    return by_axes(op, anchor, [range(rank_of(value)) for value in op.inputs], [range(rank_of(op.inputs[1]))])


@rule("EnsureShape")
def _ensure_shape(op: Op, anchor: Anchor) -> Way | None:
    def emit(piece: Piece, value: tf.Tensor) -> list[tf.Tensor]:
        return [tf.ensure_shape(value, piece.sizes(op.outputs[0].shape, anchor.split))]

    return Way([anchor.split], [anchor.split], emit)


@rule("Bitcast")
def _bitcast(op: Op, anchor: Anchor) -> Way | None:
    axes = range(min(rank_of(op.inputs[0]), rank_of(op.outputs[0])))
    return by_axes(op, anchor, [axes], [axes])


@rule("LookupTableFindV2")
def _lookup(op: Op, anchor: Anchor) -> Way | None:
    if (not anchor.is_output and anchor.place != 1) or op.inputs[2].rank != 0:
        return None
    return Way([WHOLE, anchor.split, WHOLE], [anchor.split])


@rule("BiasAdd")
def _bias_add(op: Op, anchor: Anchor) -> Way | None:
    axes = _but_channels(op, rank_of(op.inputs[0]))
    return by_axes(op, anchor, [axes], [axes])


@rule("BiasAddGrad")
def _bias_gradient(op: Op, anchor: Anchor) -> Way | None:
    return by_axes(op, anchor, [_but_channels(op, rank_of(op.inputs[0]))], [[]])


def _but_channels(op: Op, rank: int) -> range:
    return range(rank - 1 if op.attr("data_format") == "NHWC" else 1)


@rule(GROUP_SUM)
def _group_sum(op: Op, anchor: Anchor) -> Way | None:
    """Splits a group sum by sample.

    Here alone a piece gives another result than the whole batch would, which is the op's purpose.
    """
    return by_sample(op, anchor, "s s")
