"""A script that trains, from Python, what is hard to open again. Each case is defined inside a function."""

import argparse
import dataclasses
import enum
import functools
import sys
import threading
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import hvdtrain

OFFSETS = np.linspace(0, 1, 400, dtype=np.float32).reshape(100, 4)


def halved(function):
    @functools.wraps(function)
    def wrapper(*arguments):
        return function(*arguments) / 2

    return wrapper


def functional():
    """Lambdas, shared and wrapped layers, operations, and a layer without a config."""
    power = 3

    class Gate(layers.Layer):
        def __init__(self, inner, squash):
            super().__init__()
            self.inner, self.__squash = inner, squash
            self.lock = threading.Lock()

        def build(self, shape):
            self.scale = self.add_weight(shape=shape[-1:], regularizer=keras.regularizers.L1(0.1))

        def call(self, x):
            return self.__squash(self.inner(x)) * self.scale + OFFSETS[7]

    class Doubled(layers.Dense):
        def call(self, x):
            return 2 * super().call(x)

    x = keras.Input((4,))
    shared = layers.Dense(4, activation=lambda v: v * tf.sigmoid(v), kernel_regularizer="l2")
    first, second = layers.Lambda(lambda v: v**power), layers.Lambda(lambda v: v - 1)
    inner = keras.Sequential([layers.Reshape((2, 2)), layers.TimeDistributed(Doubled(3))])
    y = Gate(shared, tf.nn.gelu)(first(x)) + shared(second(x)) * 0.5
    y = layers.Bidirectional(layers.GRU(2, unroll=True))(inner(y))
    model = keras.Model(x, layers.Dense(2)(keras.ops.concatenate([y, x[:, :1]], axis=-1)))

    @halved
    def loss(target, output):
        return tf.reduce_mean(tf.abs(target - output) ** power, axis=-1)

    metrics = [keras.metrics.RootMeanSquaredError(), lambda target, output: target[:, 0] - output[:, 0]]
    return {"model": hvdtrain.Supervised(model, loss, metrics)}


def subclassed():
    """Tied weights, settings in a dataclass, and a loss, a metric and a transform as objects."""

    class Kind(enum.Enum):
        SOFT = 1

    class Range(NamedTuple):
        low: float
        high: float = 1.5

    @dataclasses.dataclass(frozen=True)
    class Sizes:
        width: int = 3
        kind: Kind = Kind.SOFT

    class Net(keras.Model):
        def __init__(self, sizes):
            super().__init__()
            self.sizes = sizes
            self.blocks = [layers.Dense(sizes.width), layers.BatchNormalization(), layers.Dropout(0.5)]
            self.heads = {"out": layers.Dense(2)}

        @property
        def slope(self):
            return 0.1 if dataclasses.replace(self.sizes).kind is Kind.SOFT else 1.0

        def call(self, x, training=False):
            for block in self.blocks:
                x = block(x, training=training)
            return self.heads["out"](tf.nn.leaky_relu(x, self.slope) @ tf.transpose(self.blocks[0].kernel))

    class Weighted(keras.Loss):
        def __init__(self, weights):
            super().__init__()
            self.weights = tf.constant(weights)

        def call(self, target, output):
            return tf.reduce_sum(self.weights * (target - output) ** 2, axis=-1)

    class Total(keras.Metric):
        def __init__(self, factor):
            super().__init__(name="total")
            self.factor = factor
            self.sum = self.add_variable(shape=(), initializer="zeros")

        def update_state(self, target, output, sample_weight=None):
            self.sum.assign_add(self.factor * tf.reduce_sum(output))

        def result(self):
            return self.sum

    class Clip:
        def __init__(self, bounds):
            self.bounds = bounds

        def __call__(self, sample, rng, training):
            return sample | {"x": np.clip(sample["x"], *self.bounds)}

    return {
        "model": lambda: Net(Sizes()),
        "loss": Weighted([1.0, 3.0]),
        "metrics": [Total(2.0)],
        "optimizer": keras.optimizers.SGD(0.01, momentum=0.5),
        "transform": Clip(Range(-0.5)),
    }


def task():
    """A task of one's own, with a teacher whose weights are no part of the model."""
    options = argparse.Namespace(pull=0.3)

    class Wired(keras.Model):
        def __init__(self, width):
            x = keras.Input((4,))
            super().__init__(x, layers.Dense(2)(layers.Dense(width, "tanh")(x)))

    class Distil(hvdtrain.Task):
        def __init__(self):
            super().__init__(Wired(3))
            self.norm = layers.Normalization()
            self.norm.adapt(OFFSETS)
            self.teacher = keras.Variable(
                np.random.default_rng(0).random((4, 2), np.float32), trainable=False
            )

        def loss(self, batch, training):
            goal = batch["y"] + options.pull * tf.matmul(self.norm(batch["x"]), self.teacher)
            return tf.reduce_sum((self.model(batch["x"]) - goal) ** 2), tf.size(goal)

    def shift(sample, rng, training, by):
        return sample | {"x": sample["x"] + by}

    return {"model": Distil(), "transform": functools.partial(shift, by=np.float32(0.25))}


CASES = {case.__name__: case for case in (functional, subclassed, task)}


def train(name, folder, **more):
    """Returns the result and the trained model."""
    keras.utils.set_random_seed(0)
    settings = CASES[name]()
    data = {
        "train": f"{folder}/data.npz",
        "valid": f"{folder}/data.npz",
        "transform": settings.pop("transform", None),
    }
    settings |= {
        "run_dir": f"{folder}/{name}",
        "batch_size": 8,
        "steps": 2,
        "verbosity": "quiet",
        "xla": False,
    }
    trainer = hvdtrain.Trainer(data=data, **settings | more)
    return trainer.train(), trainer.model


if __name__ == "__main__":
    x = np.random.default_rng(0).standard_normal((16, 4), np.float32)
    np.savez(f"{sys.argv[1]}/data.npz", x=x, y=x[:, :2])
    for name in CASES:
        np.save(f"{sys.argv[1]}/{name}.npy", train(name, sys.argv[1])[1](x))
