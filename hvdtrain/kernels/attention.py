"""The part of MultiHeadAttention between its projections."""

from typing import Any

import keras
import tensorflow as tf

from hvdtrain.kernels.library import OutputSpec, call, sizes_of
from hvdtrain.upstream.keras_layers import attends_along_one_axis, attention_dropout


def _mask_of_scores(mask: Any, key_count: Any) -> tf.Tensor:
    mask = tf.cast(mask, tf.bool)
    while mask.shape.rank < 4:
        mask = tf.expand_dims(mask, -3)
    if isinstance(key_count, int) and mask.shape[-1] == key_count:
        return mask
    return tf.broadcast_to(mask, [*sizes_of(mask)[:-1], key_count])


def attention_core(
    layer: keras.layers.MultiHeadAttention,
    query: tf.Tensor,
    key: tf.Tensor,
    value: tf.Tensor,
    attention_mask: Any = None,
    training: bool | None = None,
    return_attention_scores: bool = False,
    use_causal_mask: bool = False,
) -> Any:
    if return_attention_scores or query.shape.rank != 4 or not attends_along_one_axis(layer):
        return NotImplemented
    if attention_mask is not None and len(attention_mask.shape) not in (2, 3, 4):
        return NotImplemented
    if len({query.shape[0], key.shape[0], value.shape[0]}) > 1:  # One may be shared by the batch.
        return NotImplemented
    samples, query_count, heads, key_width = sizes_of(query)
    key_count = sizes_of(key)[1]
    mask = True if attention_mask is None else _mask_of_scores(attention_mask, key_count)
    factors = 1.0
    if layer.dropout > 0:
        ones = tf.ones([samples, heads, query_count, key_count])
        dropped = attention_dropout(layer)(ones, training=training)
        factors = 1.0 if dropped is ones else dropped
    # With dropout Keras takes another path, on which a query without keys gets zeros.
    settings = [use_causal_mask, layer.dropout > 0], [key_width**-0.5]

    @tf.custom_gradient
    def attend(*operands: tf.Tensor) -> Any:
        def gradients(d_output: tf.Tensor) -> list[tf.Tensor]:
            outputs = [OutputSpec(sizes_of(operand)) for operand in operands]
            return call("attention_gradient", [*operands, mask, factors, d_output], outputs, *settings)

        output = OutputSpec([samples, query_count, heads, value.shape[-1]])
        return call("attention", [*operands, mask, factors], [output], *settings)[0], gradients

    return attend(query, key, value), None
