"""Rules for the tensor lists of loops and the optionals of branches. Both bear their elements' label."""

import tensorflow as tf

from hvdtrain.train.splitting.graph import Op
from hvdtrain.train.splitting.labels import WHOLE, Anchor, Label, Piece, ShapeOf, Split, Way
from hvdtrain.train.splitting.rules.table import rule

# A letter for each input and output: `e` is an element or a list of them, `E` is an element's shape, `t` is
# all elements stacked, and `-` is whole.
_PATTERNS = {
    "EmptyTensorList": "E- e",
    "TensorListReserve": "E- e",
    "TensorListFromTensor": "tE e",
    "TensorListStack": "eE t",
    "TensorListGetItem": "e-E e",
    "TensorListSetItem": "e-e e",
    "TensorListPushBack": "ee e",
    "TensorListPopBack": "eE ee",
    "TensorListGather": "e-E t",
    "TensorListScatterV2": "t-E- e",
    "TensorListScatterIntoExistingList": "et- e",
    "TensorListResize": "e- e",
    "OptionalFromValue": "e e",
    "OptionalGetValue": "e e",
    "OptionalNone": " e",
}


@rule(*_PATTERNS)
def _of_elements(op: Op, anchor: Anchor) -> Way | None:
    inputs, outputs = _PATTERNS[op.type].split(" ")
    if (len(inputs), len(outputs)) != (len(op.inputs), len(op.outputs)):
        return None
    letter = anchor.pick(inputs, outputs)
    axis = anchor.split.axis - (letter == "t")
    if letter not in "et" or axis < 0:
        return None
    element = Split(axis, anchor.split.groups)
    labels: dict[str, Label] = {"e": element, "t": Split(axis + 1, element.groups), "-": WHOLE}

    def get_value(piece: Piece, optional: tf.Tensor) -> list[tf.Tensor]:
        (value,) = op.outputs
        shape = tf.TensorShape(piece.sizes(value.shape, element))
        return tf.raw_ops.OptionalGetValue(
            optional=optional, output_types=[value.dtype], output_shapes=[shape]
        )

    return Way(
        [ShapeOf(element) if letter == "E" else labels[letter] for letter in inputs],
        [labels[letter] for letter in outputs],
        get_value if op.type == "OptionalGetValue" else None,
    )
