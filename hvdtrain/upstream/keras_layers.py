"""The private parts of Keras's layers that our kernels rely on.

tests/kernels/test_sequence_kernels.py holds their contracts.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import keras

from hvdtrain.upstream.patching import methods_replaced

Replacements = Mapping[keras.Layer, Callable[..., Any]]


def attention_cores_replaced(cores: Replacements) -> AbstractContextManager[None]:
    """A context in which another function does the part of MultiHeadAttention between its projections."""
    return methods_replaced("_compute_attention", cores)


def stock_attention_core(layer: keras.layers.MultiHeadAttention) -> Callable[..., Any]:
    return layer._compute_attention


def attends_along_one_axis(layer: keras.layers.MultiHeadAttention) -> bool:
    """Returns whether the layer attends along the second axis alone, as in a batch of sequences."""
    return tuple(layer._attention_axes) == (1,)


def attention_dropout(layer: keras.layers.MultiHeadAttention) -> keras.layers.Dropout:
    return layer._dropout_layer


def inner_loops_replaced(loops: Replacements) -> AbstractContextManager[None]:
    """A context in which another function takes each recurrent layer through its steps."""
    return methods_replaced("inner_loop", loops)
