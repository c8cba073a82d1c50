import keras
from keras import layers


def build(width: int = 32) -> keras.Model:
    """Without an Input, it takes as many columns as the categories turn out to give."""
    return keras.Sequential([layers.Dense(width, "relu"), layers.Dropout(0.2), layers.Dense(1, "sigmoid")])
