"""Every variable of a run under a name, for broadcast, save and restore alike.

The names are `model/LAYER/WEIGHT` and `optimizers/NAME/INDEX`. Where they apply, `tables` holds the
vocabularies of lookup layers, and `unfinalized/LAYER/WEIGHT` the trained weight behind a final average.
"""

import hashlib
import zlib
from collections.abc import Mapping

import keras
import numpy as np
import tensorflow as tf

from hvdtrain.cluster.cluster import Cluster
from hvdtrain.engine import derived_state
from hvdtrain.engine.naming import named_weights

MODEL = "model/"
OPTIMIZERS = "optimizers/"
MAIN_OPTIMIZER = "main"
TABLES = "tables"
_UNFINALIZED = "unfinalized/"


def _bytes_of(variable: keras.Variable) -> np.ndarray:
    return np.asarray(variable.value).ravel().view(np.uint8)


def weights_sha256(model: keras.Model) -> str:
    digest = hashlib.sha256()
    for weight in model.weights:
        digest.update(_bytes_of(weight).data)
    return digest.hexdigest()


class Variables:
    """Listed by us, since tf.train.Checkpoint(model=...) silently omits layers that are kept in a list."""

    def __init__(self, model: keras.Model, optimizers: Mapping[str, keras.Optimizer] | None = None) -> None:
        self.model = model
        self.weights = named_weights(model)
        self.by_name = {MODEL + name: weight for name, weight in self.weights.items()}
        for name, optimizer in (optimizers or {}).items():
            for index, variable in enumerate(optimizer.variables):
                self.by_name[f"{OPTIMIZERS}{name}/{index}"] = variable
        self._tables = derived_state.tables_of(model)
        self._unfinalized: dict[str, tf.Tensor] = {}

    def _set_tables(self, tables: derived_state.Tables) -> None:
        derived_state.set_tables(self.model, tables)
        self._tables = tables

    def _restore_derived(self, saved: Mapping[str, np.ndarray]) -> None:
        if TABLES in list(saved):
            self._set_tables(derived_state.from_bytes(saved[TABLES]))
        derived_state.refresh_from_weights(self.model)

    def load_model(self, saved: Mapping[str, np.ndarray]) -> None:
        """The model's part of a checkpoint, by position, since a user may name its layers anew."""
        names = [name for name in saved if name.startswith(MODEL)]
        for name, weight in zip(names, self.weights.values(), strict=True):
            weight.value.assign(saved[name], read_value=False)
        self._restore_derived(saved)

    def restore(self, saved: Mapping[str, np.ndarray]) -> None:
        """To go on training from a checkpoint."""
        for name, variable in self.by_name.items():
            variable.value.assign(saved[name], read_value=False)
        self._restore_derived(saved)
        self._unfinalized = {
            name.removeprefix(_UNFINALIZED): tf.constant(saved[name])
            for name in saved
            if name.startswith(_UNFINALIZED)
        }

    def broadcast(self, cluster: Cluster) -> None:
        """Give every rank the values of rank 0."""
        if cluster.size > 1:
            for variable in self.by_name.values():
                variable.value.assign(cluster.broadcast_array(np.asarray(variable.value)), read_value=False)
            self._set_tables(cluster.broadcast(self._tables))
        derived_state.refresh_from_weights(self.model)

    def finalize(self, optimizer: keras.Optimizer) -> None:
        """Let the optimizer set the final weights, and keep the trained ones to go on from."""
        trainable = {id(weight) for weight in self.model.trainable_weights}
        self._unfinalized = {
            name: tf.identity(weight.value)
            for name, weight in self.weights.items()
            if id(weight) in trainable
        }
        optimizer.finalize_variable_values(self.model.trainable_weights)

    def undo_finalize(self) -> bool:
        """Returns whether there was anything to undo."""
        unfinalized, self._unfinalized = self._unfinalized, {}
        for name, value in unfinalized.items():
            self.weights[name].value.assign(value, read_value=False)
        return bool(unfinalized)

    def snapshot(self) -> dict[str, tf.Tensor]:
        """The values now. On a CPU nothing is copied: TensorFlow copies a variable on its next write."""
        with tf.device("CPU"):
            values = {name: tf.identity(variable.value) for name, variable in self.by_name.items()}
            values |= {_UNFINALIZED + name: tf.identity(value) for name, value in self._unfinalized.items()}
            if self._tables:
                values[TABLES] = tf.constant(derived_state.as_bytes(self._tables))
        return values

    def checksum(self) -> int:
        checksum = 0
        for weight in self.weights.values():
            checksum = zlib.crc32(_bytes_of(weight).data, checksum)
        return checksum
