"""The models as a user would write them, in stock Keras for any backend."""

import math
from typing import Any

import keras
from keras import layers

from benchmarks.real.workloads import ITEMS, TOKENS, USERS, WORDS, WORKLOADS, is_regression


def _resnet(images: Any) -> Any:
    return keras.applications.ResNet50(weights=None, input_tensor=images, classifier_activation=None).output


def _unet(x: Any) -> Any:
    def block(x: Any, filters: int) -> Any:
        for _ in range(2):
            x = layers.Conv2D(filters, 3, padding="same", activation="relu")(x)
        return x

    skips = []
    for filters in (32, 64, 128, 256):
        skips.append(block(x, filters))
        x = layers.MaxPooling2D()(skips[-1])
    x = block(x, 512)
    for skip in reversed(skips):
        x = layers.Conv2DTranspose(skip.shape[-1], 2, strides=2)(x)
        x = block(layers.Concatenate()([x, skip]), skip.shape[-1])
    return layers.Conv2D(3, 1)(x)


def _gpt(tokens: Any) -> Any:
    positions = keras.ops.cumsum(keras.ops.ones_like(tokens), axis=1) - 1
    x = layers.Embedding(TOKENS, 512)(tokens) + layers.Embedding(256, 512)(positions)
    for _ in range(6):
        normed = layers.LayerNormalization()(x)
        x = x + layers.MultiHeadAttention(8, 64)(normed, normed, use_causal_mask=True)
        x = x + layers.Dense(512)(layers.Dense(2048, activation="gelu")(layers.LayerNormalization()(x)))
    return layers.Dense(TOKENS)(layers.LayerNormalization()(x))


def _lstm(words: Any) -> Any:
    x = layers.LSTM(256, return_sequences=True)(layers.Embedding(WORDS, 128)(words))
    return layers.Dense(10)(layers.LSTM(256)(x))


def _recommender(pairs: Any) -> Any:
    x = layers.Concatenate()(
        [layers.Embedding(USERS, 32)(pairs[:, 0]), layers.Embedding(ITEMS, 32)(pairs[:, 1])]
    )
    for units in (256, 128):
        x = layers.Dense(units, activation="relu")(x)
    return layers.Dense(1)(x)


def _cosmoflow(density: Any) -> Any:
    x = layers.BatchNormalization()(density)
    for index, filters in enumerate((16, 32, 64, 128, 256, 256, 256)):
        x = layers.Conv3D(filters, 3, 2 if index == 3 else 1, padding="same", use_bias=False)(x)
        x = layers.ReLU()(layers.BatchNormalization()(x))
        if index < 5:
            x = layers.AveragePooling3D(2)(x)
    x = layers.Flatten()(x)
    for units in (2048, 256):
        x = layers.Dropout(0.05)(layers.Dense(units, activation="relu")(x))
    return layers.Dense(4)(x)


_NETWORKS = {
    "resnet": _resnet,
    "unet": _unet,
    "gpt": _gpt,
    "lstm": _lstm,
    "recommender": _recommender,
    "cosmoflow": _cosmoflow,
}


def build(name: str) -> keras.Model:
    shape = WORKLOADS[name].shape
    inputs = keras.Input(shape, dtype="int32" if len(shape) == 1 else "float32")
    return keras.Model(inputs, _NETWORKS[name](inputs))


def loss(name: str) -> keras.Loss:
    if is_regression(name):
        return keras.losses.MeanSquaredError()
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def _products_of(layer: keras.Layer) -> int:
    """Multiplications in the forward pass of one sample."""
    if isinstance(layer, layers.Embedding):
        return 0
    matrices = sum(math.prod(weight.shape) for weight in layer.weights if "kernel" in weight.name)
    if not matrices:
        return 0
    runs_over_input = isinstance(layer, layers.LSTM | layers.Conv2DTranspose)
    positions = math.prod((layer.input if runs_over_input else layer.output).shape[1:-1])
    if isinstance(layer, layers.MultiHeadAttention):
        return positions * (matrices + 2 * positions * layer.num_heads * layer.key_dim)
    return positions * matrices


def step_flops(name: str) -> int:
    """Of one rank, by the textbook algorithms. The backward pass takes twice the forward's products."""
    return 2 * 3 * WORKLOADS[name].batch_per_rank * sum(map(_products_of, build(name).layers))
