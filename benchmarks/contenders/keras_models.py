"""The four models of the speed benchmark, in Keras."""

from typing import Any

import keras
from keras import layers

from benchmarks.workloads import WORKLOADS


def _transformer(tokens: Any) -> Any:
    positions = keras.ops.cumsum(keras.ops.ones_like(tokens), axis=1) - 1
    x = layers.Embedding(65, 128)(tokens) + layers.Embedding(64, 128)(positions)
    for _ in range(4):
        normed = layers.LayerNormalization()(x)
        x = x + layers.MultiHeadAttention(4, 32)(normed, normed, use_causal_mask=True)
        x = x + layers.Dense(128)(layers.Dense(512, activation="gelu")(layers.LayerNormalization()(x)))
    return layers.Dense(65)(layers.LayerNormalization()(x))


def build(name: str) -> keras.Model:
    x = inputs = keras.Input(WORKLOADS[name].shape, dtype="int32" if name == "transformer" else "float32")
    if name == "transformer":
        return keras.Model(inputs, _transformer(inputs))
    if name == "mlp":
        x = layers.Dense(256, activation="relu")(x)
    elif name == "cnn":
        for filters in (32, 64):
            x = layers.MaxPooling2D()(layers.Conv2D(filters, 3, activation="relu")(x))
    else:
        for filters in (16, 32, 64):
            x = layers.BatchNormalization()(layers.Conv3D(filters, 3, padding="same")(x))
            x = layers.AveragePooling3D(2)(layers.ReLU()(x))
    x = layers.Dense(128, activation="relu")(layers.Flatten()(x))
    return keras.Model(inputs, layers.Dense(4 if name == "cnn3d" else 10)(x))


def loss(name: str, reduction: str | None = "sum_over_batch_size") -> keras.Loss:
    if name == "cnn3d":
        return keras.losses.MeanSquaredError(reduction=reduction)
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True, reduction=reduction)
