"""The rule for our kernels. All are one TensorFlow op, whose last inputs are the shapes of its outputs."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import tensorflow as tf

from hvdtrain.kernels.batch_normalization import WITHIN_PIECE
from hvdtrain.kernels.library import OP_TYPE
from hvdtrain.train.splitting.graph import Op, Value
from hvdtrain.train.splitting.labels import OWN, PARTIAL, WHOLE, Anchor, Label, Piece, ShapeOf, Split, Way
from hvdtrain.train.splitting.rules.reshaping import split_after_reshape
from hvdtrain.train.splitting.rules.table import rank_of, rule, shape_of
from hvdtrain.upstream.tensorflow_graphs import make_op

# A letter for each input and output. `s` has the samples first, `+` is summed over them, and `-` is whole.
# `?` has the samples first unless it is shared by all, and `g` has them second unless it is one value.
# `m` is BatchNorm's sums, and `o` follows from those alone.
_PATTERNS = {
    "approximate_gelu": "s ss",
    "attention": "sss??? s",
    "attention_gradient": "sss???s sss",
    "batch_normalization": "s--ms sooo",
    "batch_normalization_gradient": "ss--oom s",
    "batch_normalization_gradient_sums": "ss--oo m++",
    "batch_normalization_sums": "s- m",
    "convolution": "s-??? s",
    "convolution_filter_gradient": "ss ++",
    "convolution_input_gradient": "s-??? s",
    "gelu": "s ss",
    "gru": "s-?gs- sssss",
    "gru_gradient": "s-?gssss sss",
    "layer_norm": "s-- s",
    "layer_norm_gradient": "s-s s++",
    "lstm": "s-?gss ssssss",
    "lstm_gradient": "s-?gssss sss",
    "silu": "s ss",
    "sparse_cross_entropy": "ss ss",
    "standardized_with_ones": "soo s",
}
_SAMPLES_AT = 1  # This is a place among a convolution's integers.


def _pattern(op: Op) -> str:
    if (name := op.attr("kernel")) == "dense_product":
        return "ss ++" if op.attr("integers")[0] else "s-- s"
    return _PATTERNS[name]


def _for_the_piece(op: Op, piece: Piece, *inputs: tf.Tensor) -> Sequence[tf.Tensor]:
    integers = op.attr("integers")
    integers[_SAMPLES_AT] = piece.share_of(integers[_SAMPLES_AT])
    own = tf.compat.v1.AttrValue(list=tf.compat.v1.AttrValue.ListValue(i=integers))
    return make_op(op.type, inputs, [output.dtype for output in op.outputs], op.attrs | {"integers": own})


def _split_by_letter(op: Op, anchor: Anchor, letter: str, shape: tuple[Any, ...]) -> Label | None:
    groups = anchor.split.groups
    if letter == "s" and op.attr("kernel").startswith(("batch_normalization", "standardized")):
        # It sees rows of channels in whatever shape, so the samples lie in memory as the anchor's do.
        anchored = shape_of(anchor.pick(op.inputs, op.outputs))
        found = split_after_reshape(anchored, anchor.split, shape, anchor.samples)
        pools = len(op.attr("integers")) > 1
        if found is None or found.axis == len(shape) - 1 or (pools and math.prod(shape[: found.axis]) > 1):
            return None
        return found
    if letter in "mo":
        return OWN if WITHIN_PIECE in op.name else WHOLE
    if letter in "s?g" and anchor.split.axis and not _takes_any_rows(op, anchor):
        return None
    if letter == "s":
        return anchor.split
    if letter == "?":
        return Split(0, groups) if len(shape) > 1 and shape[0] != 1 else WHOLE
    if letter == "g":
        return Split(1, groups) if shape else WHOLE
    return PARTIAL if letter == "+" else WHOLE


def _takes_any_rows(op: Op, anchor: Anchor) -> bool:
    by_row = op.attr("kernel").startswith(("layer_norm", "sparse_cross")) or _pattern(op) == "s ss"
    return by_row and anchor.split.axis < rank_of(op.inputs[0]) - 1


@rule(OP_TYPE)
def _kernel(op: Op, anchor: Anchor) -> Way | None:
    for_inputs, for_outputs = _pattern(op).split(" ")
    operands = op.inputs[: -len(op.outputs)]
    letters = for_outputs if anchor.is_output else for_inputs[: len(operands)]
    if letters[anchor.place : anchor.place + 1] not in ("s", "?"):
        return None

    def labels(letters: str, values: Sequence[Value]) -> list[Label | None]:
        pairs = zip(letters, values, strict=False)
        return [_split_by_letter(op, anchor, letter, shape_of(value)) for letter, value in pairs]

    inputs, outputs = labels(for_inputs, operands), labels(for_outputs, op.outputs)
    if None in inputs or None in outputs or anchor.pick(inputs, outputs) != anchor.split:
        return None
    results = [
        PARTIAL if letter == "m" and label == WHOLE else label or WHOLE
        for letter, label in zip(for_outputs, outputs, strict=False)
    ]
    shapes = [ShapeOf(label) if isinstance(label, Split) else WHOLE for label in results]
    emit = partial(_for_the_piece, op) if op.attr("kernel").startswith("convolution") else None
    return Way([*(label or WHOLE for label in inputs), *shapes], results, emit)
