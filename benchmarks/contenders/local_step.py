"""hvdtrain's compiled step alone, with no communication, reading or logging. Import it after init."""

from collections.abc import Callable

import keras
import numpy as np

import hvdtrain
from benchmarks.contenders import keras_models
from benchmarks.workloads import WORKLOADS, samples
from hvdtrain.data.source import field_of
from hvdtrain.engine.compiled import as_tensor
from hvdtrain.engine.gradients import Gradients
from hvdtrain.engine.update import compile_update


def local_step(name: str, rank: int) -> Callable[[], object]:
    size = WORKLOADS[name].batch_per_rank
    batch = dict(zip("xy", samples(name, size, rank), strict=True))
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
    return lambda: update(vector(*given), controls)
