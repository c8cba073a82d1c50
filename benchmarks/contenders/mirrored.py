"""MultiWorkerMirroredStrategy: a custom loop, ring collectives, threads sized to the worker. One batch."""

import json
import os

import keras
import tensorflow as tf

from benchmarks.contenders import keras_models
from benchmarks.workloads import WORKLOADS, compete, milliseconds_per_step, samples

RANK, SIZE = (int(os.environ[f"OMPI_COMM_WORLD_{part}"]) for part in ("RANK", "SIZE"))


def measure(name: str) -> float:
    with strategy.scope():
        model, optimizer = keras_models.build(name), keras.optimizers.Adam()
        optimizer.build(model.trainable_weights)
    loss = keras_models.loss(name, reduction=None)
    batch = [tf.constant(part) for part in samples(name, WORKLOADS[name].batch_per_rank, RANK)]

    def replica_step(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            value = tf.reduce_mean(loss(y, model(x, training=True))) / SIZE
        gradients = map(tf.convert_to_tensor, tape.gradient(value, model.trainable_weights))
        optimizer.apply_gradients(zip(gradients, model.trainable_weights, strict=True))
        return value

    step = tf.function(lambda x, y: strategy.run(replica_step, (x, y)))
    return milliseconds_per_step(name, lambda: step(*batch))


if __name__ == "__main__":
    workers = [f"localhost:{port}" for port in os.environ["BENCHMARK_PORTS"].split()]
    os.environ["TF_CONFIG"] = json.dumps(
        {"cluster": {"worker": workers}, "task": {"type": "worker", "index": RANK}}
    )
    tf.config.threading.set_intra_op_parallelism_threads(max(1, len(os.sched_getaffinity(0)) // SIZE))
    ring = tf.distribute.experimental.CommunicationImplementation.RING
    strategy = tf.distribute.MultiWorkerMirroredStrategy(
        communication_options=tf.distribute.experimental.CommunicationOptions(implementation=ring)
    )
    compete(measure, RANK)
