"""What goes through our kernels while a training pass is traced: patterns of ops, layers and functions.

A layer's or function's replacement returns NotImplemented for what it does not handle. Keras's then runs.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import keras
import tensorflow as tf
from keras import layers

from hvdtrain.kernels.activations import gelu, silu, written_silu
from hvdtrain.kernels.attention import attention_core
from hvdtrain.kernels.contractions import PRODUCTS
from hvdtrain.kernels.cross_entropy import sparse_cross_entropy
from hvdtrain.kernels.dense import product_with_bias, product_with_weights
from hvdtrain.kernels.dilated_convolution import convolution
from hvdtrain.kernels.grouped_convolution import depthwise_call
from hvdtrain.kernels.layer_norm import layer_norm_call, norm_with_weights, rms_norm_call, written_norm
from hvdtrain.kernels.library import is_served
from hvdtrain.kernels.lookback import Pattern, patterns_replaced
from hvdtrain.kernels.recurrent import inner_loop
from hvdtrain.kernels.written_attention import written_attention
from hvdtrain.upstream.keras_internals import all_layers, calls_replaced
from hvdtrain.upstream.keras_layers import (
    attention_cores_replaced,
    inner_loops_replaced,
    stock_attention_core,
)
from hvdtrain.upstream.patching import replaced

Function = Callable[..., Any]

_PATTERNS: dict[str, list[Pattern]] = {
    **{kind: [product_with_weights, written_attention] for kind in PRODUCTS},
    "AddV2": [product_with_bias, norm_with_weights],
    "BiasAdd": [product_with_bias, norm_with_weights],
    "Mul": [written_norm, norm_with_weights, written_silu],
    "RealDiv": [written_norm],
}
_CALLS: dict[type, Function] = {
    layers.Conv2D: depthwise_call,
    layers.LayerNormalization: layer_norm_call,
    layers.RMSNormalization: rms_norm_call,
}
_ATTENTION_CORES: dict[type, Function] = {layers.MultiHeadAttention: attention_core}
_INNER_LOOPS: dict[type, Function] = {layers.LSTM: inner_loop, layers.GRU: inner_loop}
# Keras's activations and losses end in these, whichever layer or lambda calls them.
_FUNCTIONS_OF_NN: dict[str, Function] = {
    "convolution": convolution,
    "gelu": gelu,
    "silu": silu,
    "sparse_softmax_cross_entropy_with_logits": sparse_cross_entropy,
}


def _with_fallback(ours: Function, stock: Function) -> Function:
    """Returns a function that tries `ours` first, and otherwise calls `stock`.

    Ours serves only the graph being traced, since a function inside it may be kept, exported or given to XLA.
    """
    graph = tf.compat.v1.get_default_graph()

    def choose(*arguments: Any, **options: Any) -> Any:
        if tf.compat.v1.get_default_graph() is graph and any(map(is_served, [*arguments, *options.values()])):
            result = ours(*arguments, **options)
            if result is not NotImplemented:
                return result
        return stock(*arguments, **options)

    return choose


def _is_plain(layer: keras.Layer) -> bool:
    return (
        layer.built
        and layer.dtype_policy.name in ("float32", "mixed_bfloat16")
        and not getattr(layer, "lora_enabled", False)
        and "call" not in vars(layer)
    )


@contextmanager
def _functions_replaced(module: Any, replacements: Mapping[str, Function]) -> Iterator[None]:
    with ExitStack() as patches:
        for name, ours in replacements.items():
            patches.enter_context(replaced(module, name, _with_fallback(ours, getattr(module, name))))
        yield


@contextmanager
def faster_layers(model: keras.Model) -> Iterator[None]:
    """Sends the model's layers and ops through our kernels within the context.

    It is entered only while a pass is traced, so that the model stays plain Keras.
    """
    plain = list(filter(_is_plain, all_layers(model)))

    def replacements(by_type: Mapping[type, Function], stock_of: Function) -> dict[keras.Layer, Function]:
        return {
            layer: _with_fallback(partial(by_type[type(layer)], layer), stock_of(layer))
            for layer in plain
            if type(layer) in by_type
        }

    with (
        calls_replaced(replacements(_CALLS, lambda layer: layer.call)),
        attention_cores_replaced(replacements(_ATTENTION_CORES, stock_attention_core)),
        inner_loops_replaced(replacements(_INNER_LOOPS, lambda layer: layer.inner_loop)),
        _functions_replaced(tf.nn, _FUNCTIONS_OF_NN),
        patterns_replaced(_PATTERNS),
    ):
        yield
