"""Provides `hvd.callbacks` on Keras 3. Those that set the learning rate are in `rates`."""

import numbers
from collections.abc import Iterable
from typing import Any, NamedTuple

import horovod.tensorflow as hvd
import keras
import numpy as np
import tensorflow as tf

from . import internals
from .reduction import VariableSet

Logs = dict[str, Any] | None


class _Built(NamedTuple):
    weights: int
    has_optimizer_state: bool


class BroadcastGlobalVariablesCallback(keras.callbacks.Callback):
    """Gives every rank the weights and the optimizer's state of `root_rank`, but for `local_variables`.

    That happens before the first batch, or after it if that batch is what builds the model. The layers'
    random seeds stay each rank's own.
    """

    def __init__(self, root_rank: int, device: str = "", local_variables: Any = None) -> None:
        super().__init__()
        self.root_rank = root_rank
        self.device = device
        self.broadcast_done = False
        self._local: list[Any] = []
        self._built_before: list[_Built] = []
        if isinstance(local_variables, keras.Variable | tf.Variable):
            local_variables = [local_variables]
        for variable in local_variables or []:
            self.register_local_var(variable)

    def register_local_var(self, var: Any) -> None:
        if not isinstance(var, keras.Variable | tf.Variable):
            raise ValueError(f"local_variables must hold variables, not {type(var).__name__}.")
        self._local.append(var)

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        if self.broadcast_done:
            return
        self._built_before = self._built_on_each_rank()
        if len({built.weights for built in self._built_before}) > 1:
            return
        # After a restart, only the root may have loaded the optimizer's state.
        optimizer = self.model.optimizer
        if any(built.has_optimizer_state for built in self._built_before) and not optimizer.built:
            optimizer.build(self.model.trainable_variables)
        self._broadcast()

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        if self.broadcast_done:
            return
        weights_now = len(self._shared(self.model.weights))
        if any(built.weights != weights_now for built in self._built_before):
            self._broadcast()
        self.broadcast_done = True

    def _shared(self, variables: Iterable[keras.Variable]) -> list[keras.Variable]:
        local = VariableSet(self._local)
        return [
            variable
            for variable in variables
            if variable not in local and not any(internals.is_slot_of(variable, own) for own in self._local)
        ]

    def _built_on_each_rank(self) -> list[_Built]:
        optimizer = self.model.optimizer
        own = [len(self._shared(self.model.weights)), int(optimizer is not None and optimizer.built)]
        return [_Built(int(row[0]), bool(row[1])) for row in hvd.allgather(tf.constant([own])).numpy()]

    def _broadcast(self) -> None:
        variables = [*self.model.weights, *getattr(self.model.optimizer, "variables", [])]
        with tf.device(self.device):
            hvd.broadcast_variables(self._shared(variables), self.root_rank)
        internals.refresh_derived_state(self.model)


class MetricAverageCallback(keras.callbacks.Callback):
    """Averages each metric at the end of an epoch, over the ranks that have it.

    It must come before the callbacks that read the metrics, such as ReduceLROnPlateau.
    """

    def __init__(self, device: str = "") -> None:
        super().__init__()
        self.device = device

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        logs = {} if logs is None else logs
        own = {
            name: np.asarray(value, np.float64)
            for name, value in logs.items()
            if isinstance(value, numbers.Real | np.ndarray | tf.Tensor)
        }
        with tf.device(self.device):
            ranks = hvd.allgather_object(own)
        for name in own:
            mean = np.mean([metrics[name] for metrics in ranks if name in metrics], axis=0)
            logs[name] = float(mean) if mean.ndim == 0 else mean


class BestModelCheckpoint(keras.callbacks.ModelCheckpoint):
    """Saves the best model to `filepath`, which may also be assigned later, as Horovod's estimators do."""

    def __init__(
        self,
        monitor: str = "val_loss",
        verbose: int = 0,
        save_weights_only: bool = False,
        mode: str = "auto",
        save_freq: str | int = "epoch",
        filepath: Any = None,
    ) -> None:
        super().__init__(
            filepath or "unset.weights.h5",  # Keras 3 requires a path here.
            monitor=monitor,
            verbose=verbose,
            save_best_only=True,
            save_weights_only=save_weights_only,
            mode=mode,
            save_freq=save_freq,
        )
        if filepath is None:
            self.filepath = None

    def on_train_begin(self, logs: Logs = None) -> None:
        if self.filepath is None:
            raise ValueError("BestModelCheckpoint has nowhere to save. Give it filepath='best.keras'.")
        super().on_train_begin(logs)
