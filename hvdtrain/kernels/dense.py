"""A product with weights of any rank as one packed product of matrices, with the bias that follows."""

import math
from typing import Any

import tensorflow as tf

from hvdtrain.kernels.contractions import contraction_of
from hvdtrain.kernels.library import OutputSpec, call, gradient_of, multiplies, sizes_of
from hvdtrain.kernels.lookback import Lookback, both_orders, is_of_weights

_FEWEST_ROWS = 32  # With fewer, packing the weights costs too much of the product.


def as_rows(tensor: tf.Tensor, axes: int = 1) -> tf.Tensor:
    """Returns the tensor as a matrix in which each row holds its last `axes` axes."""
    if tensor.shape.rank == 2 and axes == 1:
        return tensor
    return tf.reshape(tensor, [-1, math.prod(tensor.shape[-axes:])])


def _product(rows: tf.Tensor, weights: tf.Tensor, *bias: tf.Tensor, transposes: bool = False) -> tf.Tensor:
    result = OutputSpec([sizes_of(rows)[0], weights.shape[0 if transposes else 1]], dtype=rows.dtype)
    return call("dense_product", [rows, weights, *bias], [result], [False, transposes])[0]


def weight_gradients(inputs: tf.Tensor, d_outputs: tf.Tensor, has_bias: bool) -> list[tf.Tensor]:
    """Returns the gradient of a dense layer's kernel, and that of its bias if it has one."""
    shape = [inputs.shape[1], d_outputs.shape[1]]
    outputs = [OutputSpec(shape), OutputSpec(shape[1:])] if has_bias else [OutputSpec(shape)]
    return call("dense_product", [inputs, d_outputs], outputs, [True, False])


@gradient_of("dense_product")
def _gradients(op: Any, d_outputs: tf.Tensor, *_: tf.Tensor) -> list[tf.Tensor]:
    is_of_gradient, transposes = op.get_attr("integers")
    if is_of_gradient:
        raise LookupError("The gradient of a product's weights has no gradient.")
    rows, weights, *bias, _ = op.inputs
    d_outputs = tf.convert_to_tensor(d_outputs)
    d_outputs.set_shape(op.outputs[0].shape)
    d_rows = _product(d_outputs, weights, transposes=not transposes)
    if transposes:
        return [d_rows, *weight_gradients(d_outputs, rows, False)]
    return [d_rows, *weight_gradients(rows, d_outputs, bool(bias))]


def _has_many_rows(left: tf.Tensor) -> bool:
    before_reshape = left.op.inputs[0] if left.op.type == "Reshape" else left
    return max(left.shape.rank, before_reshape.shape.rank or 0) > 2 or (left.shape[0] or 0) >= _FEWEST_ROWS


def product_with_weights(back: Lookback, op: tf.Operation) -> tf.Tensor | None:
    """Matches a product with weights, and returns the kernel's result for it.

    The last axes of the left operand must meet the first or the last axes of the weights.
    """
    if (found := contraction_of(op)) is None or not multiplies(found.left.dtype):
        return None
    left, weights, of_left, of_weights, of_result = found
    if weights.shape.rank == 2:
        weights, order = back.before_transpose(weights)
        of_weights = "".join(of_weights[axis] for axis in order)
    axes = len(set(of_left) & set(of_weights))
    if not (0 < axes < min(len(of_left), len(of_weights)) and weights.shape.num_elements()):
        return None
    transposes = not of_weights.startswith(of_left[-axes:])
    met, kept = (slice(-axes, None), slice(-axes)) if transposes else (slice(axes), slice(axes, None))
    is_one_product = (
        of_weights[met] == of_left[-axes:]
        and of_result == of_left[:-axes] + of_weights[kept]
        and left.shape[-axes:].is_compatible_with(weights.shape[met])
        and (axes == 1 or left.shape[-axes:].is_fully_defined())
    )
    # In bfloat16 TensorFlow would have to cast the weights, which costs as much as packing them.
    if not (is_one_product and is_of_weights(weights) and (left.dtype != tf.float32 or _has_many_rows(left))):
        return None
    left.set_shape([*left.shape[:-axes], *weights.shape[met]])
    matrix = as_rows(back.as_float32(weights), axes if transposes else len(of_weights) - axes)
    rows = _product(as_rows(left, axes), matrix, transposes=transposes)
    return rows if len(of_result) == 2 else tf.reshape(rows, [*sizes_of(left)[:-axes], *weights.shape[kept]])


def product_with_bias(back: Lookback, op: tf.Operation) -> tf.Tensor | None:
    if op.type == "BiasAdd" and op.get_attr("data_format") != b"NHWC":
        return None
    for values, bias in both_orders(op):
        rows = values
        while reshaping := back.through(rows, "Reshape"):
            rows = reshaping.inputs[0]
        product = back.through_kernel(rows, "dense_product")
        if not product or len(product.inputs) != 3 or any(product.get_attr("integers")):
            continue
        is_for_columns = bias.shape.rank and bias.shape.num_elements() == rows.shape[1]
        if is_for_columns and values.shape[-bias.shape.rank :] == bias.shape and is_of_weights(bias):
            bias = back.as_float32(bias)
            biased = _product(*product.inputs[:2], bias if bias.shape.rank == 1 else tf.reshape(bias, [-1]))
            return biased if values is rows else tf.reshape(biased, values.op.inputs[1])
    return None


def projected(inputs: tf.Tensor, kernel: Any, bias: Any) -> tf.Tensor:
    """Returns `inputs @ kernel + bias` for inputs of any rank. Our other kernels' code calls it directly."""
    weights = [tf.cast(weight, tf.float32) for weight in (kernel, bias) if weight is not None]
    return tf.reshape(_product(as_rows(inputs), *weights), [*sizes_of(inputs)[:-1], kernel.shape[1]])
