"""The limit: hvdtrain's compiled step on every rank, with no communication, reading or logging."""

import numpy as np

import hvdtrain
from benchmarks.workloads import WORKLOADS, compete, milliseconds_per_step, samples

cluster = hvdtrain.init("mpi")

import keras  # noqa: E402  (after init, which configures TensorFlow)

from benchmarks.contenders import keras_models  # noqa: E402
from hvdtrain.data.source import field_of  # noqa: E402
from hvdtrain.engine.compiled import as_tensor  # noqa: E402
from hvdtrain.engine.gradients import Gradients  # noqa: E402
from hvdtrain.engine.update import compile_update  # noqa: E402


def measure(name: str) -> float:
    size = WORKLOADS[name].batch_per_rank
    batch = dict(zip("xy", samples(name, size, cluster.rank), strict=True))
    fields = {key: field_of(values.shape[1:], values.dtype) for key, values in batch.items()}
    task = hvdtrain.Supervised(keras_models.build(name), keras_models.loss(name))
    task.build(fields)
    optimizer = keras.optimizers.Adam()
    optimizer.build(task.model.trainable_weights)
    gradients = Gradients(task, fields, size)
    vector, update = gradients.for_size(size), compile_update(gradients.layout, optimizer, None, [])
    given = [*map(as_tensor, (np.zeros(2, np.int64), np.array([1, 1, 0], np.float32), *batch.values()))]
    controls = as_tensor(np.array([1e-3, 1], np.float32))
    update(vector(*given), controls)
    cluster.sum(0)  # All ranks start together, so that they compete for the machine as in a real job.
    return float(cluster.max(milliseconds_per_step(name, lambda: update(vector(*given), controls))))


if __name__ == "__main__":
    compete(measure, cluster.rank)
