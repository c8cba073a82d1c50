from pathlib import Path

import hvdtrain
import keras
import tensorflow as tf

HERE = Path(__file__).parent


class Line(hvdtrain.Task):
    def build(self, fields):
        self.model = keras.Sequential([keras.Input(fields["x"].shape), keras.layers.Dense(1)])

    def loss(self, batch, training):
        misses = self.model(batch["x"], training=training) - batch["y"]
        return tf.reduce_sum(misses**2), tf.size(misses)


def train(**settings):
    data = {"train": str(HERE / "points.npz"), "valid": str(HERE / "points.npz")}
    settings |= {"batch_size": 8, "epochs": 3, "checkpoint": {"keep": 1}, "tensorboard": False}
    return hvdtrain.Trainer(Line, data, run_dir=HERE / "own_task", schedule={"value": 0.05}, **settings).train()
