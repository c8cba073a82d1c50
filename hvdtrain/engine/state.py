"""Every variable of a run in one flat list, used for broadcast, save and restore alike."""

import hashlib
import zlib
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from hvdtrain.cluster.cluster import Cluster
from hvdtrain.engine.naming import named_weights


def _bytes_of(variable: Any) -> np.ndarray:
    return np.asarray(variable.value).ravel().view(np.uint8)


def weights_sha256(model: keras.Model) -> str:
    digest = hashlib.sha256()
    for weight in model.weights:
        digest.update(_bytes_of(weight).data)
    return digest.hexdigest()


class TrainState:
    """A flat list, since tf.train.Checkpoint(model=...) silently omits layers that are kept in a list."""

    def __init__(self, model: keras.Model, optimizer: keras.Optimizer | None = None) -> None:
        self.weights = named_weights(model)
        self.variables = [*self.weights.values(), *(optimizer.variables if optimizer else ())]

    def assign(self, values: Iterable[np.ndarray]) -> None:
        for variable, value in zip(self.variables, values, strict=True):
            variable.value.assign(value, read_value=False)

    def broadcast(self, cluster: Cluster) -> None:
        if cluster.size > 1:
            self.assign(cluster.broadcast_array(np.asarray(variable.value)) for variable in self.variables)

    def snapshot(self) -> list[tf.Tensor]:
        """The values now. On a CPU nothing is copied: TensorFlow copies a variable on its next write."""
        with tf.device("CPU"):
            return [tf.identity(variable.value) for variable in self.variables]

    def checksum(self) -> int:
        checksum = 0
        for weight in self.weights.values():
            checksum = zlib.crc32(_bytes_of(weight).data, checksum)
        return checksum
