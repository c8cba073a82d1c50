import keras
from keras import layers, ops


def build(history: int = 8, width: int = 16) -> keras.Model:
    """It sees only differences from the last year, so it carries over to a warmer climate."""
    years = keras.Input((history, None, None, 1))
    as_channels = ops.transpose(years[..., 0], (0, 2, 3, 1))
    last = as_channels[..., -1:]
    differences = 10 * (as_channels - last)
    hidden = layers.Conv2D(width, 3, padding="same", activation="gelu")(differences)
    change = layers.Conv2D(1, 1, kernel_initializer="zeros")(layers.Concatenate()([differences, hidden]))
    return keras.Model(years, last + change / 10)
