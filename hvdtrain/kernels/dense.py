"""Dense layers as one matrix product, whatever the rank of their input."""

import math
from typing import Any

import keras
import tensorflow as tf

from hvdtrain.kernels.library import OutputSpec, call, sizes_of

_FEWEST_ROWS = 32  # With fewer, packing the weights costs too much of the product.


def as_rows(tensor: tf.Tensor, axes: int = 1) -> tf.Tensor:
    """A matrix whose rows are the last axes."""
    return tf.reshape(tensor, [-1, math.prod(tensor.shape[-axes:])])


def product(left: tf.Tensor, right: tf.Tensor, *bias: tf.Tensor, transposes_right: bool = False) -> tf.Tensor:
    shape = [sizes_of(left)[0], right.shape[0 if transposes_right else 1]]
    return call("dense_product", [left, right, *bias], [OutputSpec(shape)], [False, transposes_right])[0]


def weight_gradients(inputs: tf.Tensor, d_outputs: tf.Tensor, has_bias: bool) -> list[tf.Tensor]:
    """The kernel's, and the bias's if there is one."""
    shape = [inputs.shape[1], d_outputs.shape[1]]
    outputs = [OutputSpec(shape), OutputSpec(shape[1:])] if has_bias else [OutputSpec(shape)]
    return call("dense_product", [inputs, d_outputs], outputs, [True, False])


@tf.custom_gradient
def _affine(rows: tf.Tensor, kernel: tf.Tensor, *bias: tf.Tensor) -> Any:
    def gradients(d_outputs: tf.Tensor) -> list[tf.Tensor]:
        d_rows = product(d_outputs, kernel, transposes_right=True)
        return [d_rows, *weight_gradients(rows, d_outputs, bool(bias))]

    return product(rows, kernel, *bias), gradients


def projected(inputs: tf.Tensor, kernel: Any, bias: Any = None, axes: int = 1) -> tf.Tensor:
    """The last axes of the inputs meet the first of the kernel."""
    kernel = tf.convert_to_tensor(kernel)
    biases = [] if bias is None else [tf.reshape(bias, [-1])]
    rows = _affine(as_rows(inputs, axes), as_rows(kernel, kernel.shape.rank - axes), *biases)
    return tf.reshape(rows, [*sizes_of(inputs)[:-axes], *kernel.shape[axes:]])


def activated(layer: keras.Layer, outputs: tf.Tensor) -> tf.Tensor:
    return outputs if layer.activation is None else layer.activation(outputs)


def _suits(inputs: tf.Tensor, kernel_shape: tuple[int, ...], axes: int) -> bool:
    if inputs.shape.rank <= axes or tuple(inputs.shape[-axes:]) != kernel_shape[:axes] or 0 in kernel_shape:
        return False
    return inputs.shape.rank > 2 or (inputs.shape[0] or 0) >= _FEWEST_ROWS


def dense_call(layer: keras.layers.Dense, inputs: tf.Tensor, training: bool | None = None) -> Any:
    if not _suits(inputs, tuple(layer.kernel.shape), 1):
        return NotImplemented
    return activated(layer, projected(inputs, layer.kernel, layer.bias))


def einsum_dense_call(
    layer: keras.layers.EinsumDense, inputs: tf.Tensor, training: bool | None = None
) -> Any:
    of_inputs, of_kernel, of_outputs = layer.equation.replace("->", ",").split(",")
    axes = len(set(of_inputs) & set(of_kernel))
    shape = tuple(layer.kernel.shape)
    is_one_product = (
        0 < axes < len(shape)
        and len(set(of_inputs + of_kernel)) == len(of_inputs + of_kernel) - axes
        and len(of_inputs) == inputs.shape.rank
        and of_inputs[-axes:] == of_kernel[:axes]
        and of_outputs == of_inputs[:-axes] + of_kernel[axes:]
        and (layer.bias is None or tuple(layer.bias.shape) == shape[axes:])
    )
    if not (is_one_product and _suits(inputs, shape, axes)):
        return NotImplemented
    return activated(layer, projected(inputs, layer.kernel, layer.bias, axes))


def reversible_embedding_call(layer: Any, inputs: tf.Tensor, reverse: bool = False) -> Any:
    is_plain = layer.reverse_dtype in (None, "float32") and layer.logit_soft_cap is None
    if not (reverse and is_plain and _suits(inputs, (layer.output_dim, layer.input_dim), 1)):
        return NotImplemented
    return projected(
        inputs, tf.transpose(layer.embeddings) if layer.tie_weights else layer.reverse_embeddings
    )
