import keras
import numpy as np

import hvdtrain


class Gate(keras.layers.Layer):
    def __init__(self, floor=0.25, **settings):
        super().__init__(**settings)
        self.floor = floor

    def build(self, shape):
        self.opening = self.add_weight(shape=shape[-1:], initializer="zeros", name="opening")

    def call(self, x):
        return x * (self.floor + keras.ops.sigmoid(self.opening))

    def get_config(self):
        return super().get_config() | {"floor": self.floor}


def build(width=5, outputs=1):
    return keras.Sequential([keras.layers.Dense(width, "tanh"), Gate(0.5), keras.layers.Dense(outputs)])


def soften(sample, rng, training):
    noise = rng.normal(0, 0.01, sample["x"].shape) if training else 0
    return sample | {"x": np.arcsinh(sample["x"] + noise)}


class Halving(hvdtrain.Hook):
    def gradients(self, gradients, weights):
        return [gradient / 2 for gradient in gradients]

    def after_step(self, run):
        self.state["steps"] = self.state.get("steps", 0) + 1
        run.log({"counted": self.state["steps"]})
