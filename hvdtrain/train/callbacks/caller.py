"""Calls the callbacks on every rank, and brings the ranks to one decision afterwards."""

import io
import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, redirect_stdout
from typing import Any, TypeAlias

import keras
import numpy as np

from hvdtrain.cluster.cluster import Cluster
from hvdtrain.cluster.once import once_on
from hvdtrain.train.callbacks.writing_once import files_written_once
from hvdtrain.upstream.global_generators import GLOBAL_GENERATORS

Callback: TypeAlias = keras.callbacks.Callback

# These callbacks only write or send, so rank 0 alone has them.
_WRITERS = (
    keras.callbacks.CSVLogger,
    keras.callbacks.TensorBoard,
    keras.callbacks.RemoteMonitor,
    keras.callbacks.ProgbarLogger,
    keras.callbacks.OrbaxCheckpoint,
)
_CALL_FUNCTIONS = (keras.callbacks.LambdaCallback, keras.callbacks.LearningRateScheduler)
_TRAIN_BATCH = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")
_TEST_BATCH = ("on_test_batch_begin", "on_test_batch_end")


def _listens(callback: Callback, events: Sequence[str]) -> bool:
    if type(callback) is keras.callbacks.ModelCheckpoint and callback.save_freq == "epoch":
        return False
    return any(
        event in vars(callback) or getattr(type(callback), event) is not getattr(Callback, event)
        for event in events
    )


def runs_users_code(callback: Callback) -> bool:
    is_stock = type(callback).__module__.startswith("keras.")
    return not is_stock or isinstance(callback, _CALL_FUNCTIONS)


def without_backups(callbacks: Sequence[Callback]) -> list[Callback]:
    kept = [callback for callback in callbacks if not isinstance(callback, keras.callbacks.BackupAndRestore)]
    if len(kept) < len(callbacks):
        warnings.warn("BackupAndRestore is left out: the run folder does its work.", stacklevel=2)
    return kept


class Caller:
    """Sends events to the callbacks, and makes the ranks agree on stopping and on the learning rates.

    `rates` are the variables of the optimizers' learning rates.
    """

    def __init__(
        self, callbacks: Sequence[Callback], model: keras.Model, rates: Sequence[Any], cluster: Cluster
    ) -> None:
        self.callbacks = [
            callback for callback in callbacks if cluster.rank == 0 or not isinstance(callback, _WRITERS)
        ]
        self.writers = [callback for callback in self.callbacks if isinstance(callback, _WRITERS)]
        self._model = model
        self._rates = rates
        self._cluster = cluster
        self._once = once_on(cluster)
        self.around_users_code: Callable[[], AbstractContextManager[None]] = nullcontext
        self.around_event: Callable[[], AbstractContextManager[None]] = nullcontext
        self.around_writing: Callable[[], AbstractContextManager[None]] = nullcontext
        users = list(filter(runs_users_code, callbacks))
        # All ranks are asked, since a script may give some of them more callbacks than others.
        needs = cluster.max(
            [
                any(_listens(callback, _TRAIN_BATCH) for callback in callbacks),
                any(_listens(callback, _TRAIN_BATCH) for callback in users),
                any(_listens(callback, _TEST_BATCH) for callback in users),
            ]
        )
        self.wants_train_batches, self._decides_after_batches, self.wants_test_batches = map(bool, needs)

    def _call(self, callback: Callback, event: str, arguments: Sequence[Any], logs: Any) -> None:
        listens = _listens(callback, (event, event.replace("train_batch", "batch")))
        with self.around_event(), ExitStack() as manners:
            if self._cluster.rank != 0:
                manners.enter_context(redirect_stdout(io.StringIO()))
            if listens or isinstance(callback, keras.callbacks.ModelCheckpoint):
                manners.enter_context(self.around_writing())
            if runs_users_code(callback):
                manners.enter_context(GLOBAL_GENERATORS)
                manners.enter_context(self.around_users_code())
                if self._cluster.size > 1 and callback not in self.writers:
                    manners.enter_context(files_written_once(self._once))
            if event in _TRAIN_BATCH or event in _TEST_BATCH:  # Keras passes these logs by keyword.
                getattr(callback, event)(*arguments, logs=logs)
            else:
                getattr(callback, event)(*arguments, logs)

    def call(self, event: str, *arguments: Any, logs: dict[str, Any] | None = None) -> None:
        """Sends the event to each callback. Every rank must call it with the same events."""
        logs = {} if logs is None else logs
        for callback in self.callbacks:
            self._call(callback, event, arguments, logs)
        self._once.move_on()
        self._cluster.tick()
        if self._decides_after_batches or event not in _TRAIN_BATCH:
            self._agree()

    def _agree(self) -> None:
        """Stops all ranks if any of them asked to stop, and gives them rank 0's learning rates."""
        cluster, model = self._cluster, self._model
        if cluster.size == 1:
            return
        own_rates = [float(rate.numpy()) for rate in self._rates]
        offered = own_rates if cluster.rank == 0 else [-math.inf] * len(own_rates)
        stops, stops_evaluating, *rates = cluster.max([model.stop_training, model.stop_evaluating, *offered])
        if stops:
            model.stop_training = True
        if stops_evaluating:
            model.stop_evaluating = True
        for variable, own, rate in zip(self._rates, own_rates, rates, strict=True):
            if own != rate:
                variable.assign(np.array(rate, variable.dtype))
