"""Every variable of a run under a name, for broadcast, save and restore alike.

The names are `model/LAYER/WEIGHT` and `optimizers/NAME/INDEX`. Where they apply, `tables` holds the
vocabularies of lookup layers, and `unfinalized/LAYER/WEIGHT` the trained weight behind a final one.
`others/INDEX` is further state of a `fit`, such as its metrics', and `attached/NAME` a callback's array.
`further/NAME` is state that format 2 did not save, such as that of random generators.
"""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import keras
import numpy as np
import tensorflow as tf
from isal import isal_zlib  # Its checksum is several times as fast as zlib's.

from hvdtrain.cluster.array_messages import json_bytes
from hvdtrain.cluster.cluster import Cluster
from hvdtrain.runs.checkpoints import derived_state
from hvdtrain.runs.checkpoints.packing import bytes_of, size_of
from hvdtrain.runs.checkpoints.stable_names import named_weights
from hvdtrain.upstream.tensorflow_internals import on_host

MODEL = "model/"
OPTIMIZERS = "optimizers/"
MAIN_OPTIMIZER = "main"
TABLES = "tables"
_UNFINALIZED = "unfinalized/"
_OTHERS = "others/"
_FURTHER = "further/"
_ATTACHED = "attached/"


def weights_sha256(model: keras.Model) -> str:
    digest = hashlib.sha256()
    for weight in model.weights:
        digest.update(bytes_of(tf.identity(weight.value)).data)
    return digest.hexdigest()


def checksum_of(variables: Sequence[tf.Variable]) -> int:
    checksum = 0
    for variable in variables:
        checksum = isal_zlib.crc32(bytes_of(tf.identity(variable)).data, checksum)
    return checksum


class Variables:
    """A run's variables by name.

    We list them ourselves, since tf.train.Checkpoint(model=...) silently omits layers that are kept in a
    list.
    """

    def __init__(
        self,
        model: keras.Model,
        optimizers: Mapping[str, keras.Optimizer] | None = None,
        others: Sequence[tf.Variable] = (),
        further: Mapping[str, tf.Variable] | None = None,
    ) -> None:
        self.model = model
        self.weights = named_weights(model)
        self.by_name = {MODEL + name: weight.value for name, weight in self.weights.items()}
        for name, optimizer in (optimizers or {}).items():
            for index, variable in enumerate(optimizer.variables):
                self.by_name[f"{OPTIMIZERS}{name}/{index}"] = variable.value
        self.by_name |= {f"{_OTHERS}{index}": variable for index, variable in enumerate(others)}
        self.by_name |= {_FURTHER + name: variable for name, variable in (further or {}).items()}
        of_optimizers = [own for optimizer in (optimizers or {}).values() for own in optimizer.variables]
        # Without the scalars, since an assignment to a rate is taken for a hook's wish.
        self._of_keras = {id(own.value): own for own in (*model.weights, *of_optimizers) if own.ndim}
        self.attached: dict[str, np.ndarray] = {}  # Rank 0's. They come and go between checkpoints.
        self._tables = derived_state.tables_of(model)
        self._tables_content: np.ndarray | None = None
        self._unfinalized: dict[str, tf.Tensor] = {}

    def size(self) -> int:
        """Returns the bytes of all variables, which must have fixed shapes."""
        return size_of(self.by_name.values())

    def untrainable_names(self) -> list[str]:
        trainable = set(map(id, self.model.trainable_weights))
        return [MODEL + name for name, weight in self.weights.items() if id(weight) not in trainable]

    def _set_tables(self, tables: derived_state.Tables) -> None:
        derived_state.set_tables(self.model, tables)
        self._tables, self._tables_content = tables, None

    def _restore_derived(self, saved: Mapping[str, np.ndarray]) -> None:
        if TABLES in list(saved):
            self._set_tables(derived_state.from_bytes(saved[TABLES]))
        derived_state.refresh_from_weights(self.model)

    def load_model(self, saved: Mapping[str, np.ndarray]) -> None:
        """Loads the model's part of a checkpoint. It goes by position, since a user may rename layers."""
        names = [name for name in saved if name.startswith(MODEL)]
        for name, weight in zip(names, self.weights.values(), strict=True):
            weight.value.assign(saved[name], read_value=False)
        self._restore_derived(saved)

    def restore(self, saved: Mapping[str, np.ndarray]) -> None:
        """Restores every variable from a checkpoint, so that training can go on."""
        names = set(saved)
        for name, variable in self.by_name.items():
            if name in names or not name.startswith(_FURTHER):
                variable.assign(saved[name], read_value=False)
        self._restore_derived(saved)
        self.attached = {
            name.removeprefix(_ATTACHED): saved[name] for name in saved if name.startswith(_ATTACHED)
        }
        self._unfinalized = {
            name.removeprefix(_UNFINALIZED): tf.constant(saved[name])
            for name in saved
            if name.startswith(_UNFINALIZED)
        }

    def broadcast(self, cluster: Cluster) -> None:
        """Gives every rank the values of rank 0."""
        if cluster.size > 1:
            variables = list(self.by_name.values())
            # A new run's are mostly equal already, since all ranks build with one seed.
            own = np.array([checksum_of([variable]) for variable in variables])
            differing = [variables[index] for index in np.flatnonzero(cluster.max(own) != -cluster.max(-own))]
            with cluster.waiting():
                cluster.backend.broadcast_variables([self._of_keras.get(id(own), own) for own in differing])
            self._set_tables(cluster.broadcast(self._tables))
        derived_state.refresh_from_weights(self.model)

    @contextmanager
    def finalizing(self) -> Iterator[None]:
        """Wraps code that sets the final weights, and keeps the trained weights that it replaces.

        A later start can then go on from the trained weights.
        """
        trained = {name: tf.identity(weight.value) for name, weight in self.weights.items()}
        yield
        for name, value in trained.items():
            if not np.array_equal(value, self.weights[name].value):
                self._unfinalized.setdefault(name, value)

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Undoes, at the end of the block, whatever the block has assigned to the variables."""
        before = {name: tf.identity(variable) for name, variable in self.by_name.items()}
        yield
        for name, value in before.items():
            self.by_name[name].assign(value, read_value=False)

    def undo_finalize(self) -> bool:
        """Puts the trained weights back in place of the final ones, and returns whether there were any."""
        unfinalized, self._unfinalized = self._unfinalized, {}
        for name, value in unfinalized.items():
            self.weights[name].value.assign(value, read_value=False)
        return bool(unfinalized)

    def beside_variables(self) -> dict[str, np.ndarray]:
        """Returns a checkpoint's other arrays. While the run trains, a name keeps its content."""
        arrays = {_ATTACHED + name: array for name, array in self.attached.items()}
        arrays |= {_UNFINALIZED + name: on_host(value) for name, value in self._unfinalized.items()}
        if self._tables:
            if self._tables_content is None:
                self._tables_content = json_bytes(self._tables)
            arrays[TABLES] = self._tables_content
        return arrays

    def snapshot(self) -> dict[str, tf.Tensor]:
        """Returns the present values.

        On a CPU nothing is copied now: TensorFlow copies a variable on its next write.
        """
        with tf.device("CPU:0"):
            values = {name: tf.identity(variable) for name, variable in self.by_name.items()}
            return values | {name: tf.constant(array) for name, array in self.beside_variables().items()}
