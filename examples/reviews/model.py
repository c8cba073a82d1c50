from typing import Any

import keras
import numpy as np
from keras import layers


def build(vocabulary: int = 10_000, width: int = 32) -> keras.Model:
    return keras.Sequential(
        [
            layers.Embedding(vocabulary, width, mask_zero=True),
            layers.Dropout(0.5),
            layers.Dense(width, "tanh"),
            layers.GlobalAveragePooling1D(),
            layers.Dense(1, "sigmoid"),
        ]
    )


def is_positive(sample: dict[str, Any], rng: np.random.Generator, training: bool) -> dict[str, Any]:
    """A sample that is only predicted for has no rating."""
    return sample | {"y": np.float32(sample["y"] > 0)} if "y" in sample else sample
