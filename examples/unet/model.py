from typing import Any

import keras
from keras import layers


def block(values: Any, width: int) -> Any:
    for _ in range(2):
        values = layers.Conv2D(width, 3, padding="same", use_bias=False)(values)
        values = layers.ReLU()(layers.BatchNormalization(momentum=0.9)(values))
    return values


def build(classes: int = 5, widths: tuple[int, ...] = (8, 16, 32, 64)) -> keras.Model:
    values = image = keras.Input((None, None, 1))
    skips = []
    for width in widths[:-1]:
        skips.append(block(values, width))
        values = layers.MaxPooling2D()(skips[-1])
    values = block(values, widths[-1])
    for skip in reversed(skips):
        values = block(layers.Concatenate()([layers.UpSampling2D()(values), skip]), skip.shape[-1])
    return keras.Model(image, layers.Conv2D(classes, 1)(values))
