from typing import Any

import keras
import numpy as np
from keras import layers


def build(dropout: float = 0.3) -> keras.Model:
    model = keras.Sequential([keras.Input((28, 28)), layers.Reshape((28, 28, 1)), layers.Rescaling(1 / 255)])
    for filters in (32, 64):
        model.add(layers.Conv2D(filters, 3, padding="same", use_bias=False))
        model.add(layers.MaxPooling2D())
        model.add(layers.BatchNormalization(momentum=0.9))
        model.add(layers.ReLU())
    for layer in (layers.Flatten(), layers.Dropout(dropout), layers.Dense(256, "relu"), layers.Dense(10)):
        model.add(layer)
    return model


def mirror(sample: dict[str, Any], rng: np.random.Generator, training: bool) -> dict[str, Any]:
    return sample | {"x": sample["x"][:, ::-1]} if training and rng.random() < 0.5 else sample
