"""These callbacks keep `fit`'s position in an elastic state, on Keras 3."""

from typing import Any

import keras

Logs = dict[str, Any] | None
# Only `stop_training` can end an epoch early. Keras takes this value as true, and `on_epoch_end` can tell it
# from another callback's True, so it takes back only our own stop.
_END_OF_EPOCH = object()


class UpdateBatchStateCallback(keras.callbacks.Callback):
    """Counts the epoch's finished batches in `state.batch`, and leaves as many out after a reset."""

    def __init__(self, state: Any) -> None:
        super().__init__()
        self.state = state
        self._done_before = 0

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._done_before = self.state.batch

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        self.state.batch = self._done_before + batch + 1
        steps = self.params.get("steps")
        if self._done_before and steps and self.state.batch >= steps and not self.model.stop_training:
            self.model.stop_training = _END_OF_EPOCH

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self.state.batch = 0
        if self.model.stop_training is _END_OF_EPOCH:
            self.model.stop_training = False


class UpdateEpochStateCallback(keras.callbacks.Callback):
    """Counts the finished epochs in `state.epoch`, whether or not `fit` is given an `initial_epoch`."""

    def __init__(self, state: Any) -> None:
        super().__init__()
        self.state = state

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self.state.epoch += 1
