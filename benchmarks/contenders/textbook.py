"""Horovod's own TensorFlow 2 recipe. One batch, held in memory."""

import horovod.tensorflow as hvd
import keras
import tensorflow as tf

from benchmarks.contenders import keras_models
from benchmarks.workloads import WORKLOADS, compete, milliseconds_per_step, samples


def measure(name: str) -> float:
    model, loss, optimizer = keras_models.build(name), keras_models.loss(name), keras.optimizers.Adam()
    optimizer.build(model.trainable_weights)
    weights = model.trainable_weights
    hvd.broadcast_variables([*model.weights, *optimizer.variables], 0)
    batch = [tf.constant(part) for part in samples(name, WORKLOADS[name].batch_per_rank, hvd.rank())]

    @tf.function
    def step(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            value = loss(y, model(x, training=True))
        optimizer.apply(hvd.DistributedGradientTape(tape).gradient(value, weights), weights)
        return value

    return milliseconds_per_step(name, lambda: step(*batch))


if __name__ == "__main__":
    hvd.init()
    compete(measure, hvd.rank())
