"""These callbacks set the learning rate, on Keras 3 and Keras 2."""

from collections.abc import Callable
from typing import Any

import horovod.tensorflow as hvd
import tensorflow as tf

from . import internals
from .optimizer import without_loss_scale
from .versions import IS_KERAS_2

Logs = dict[str, Any] | None
_backend = tf.keras.backend


def _assign(variable: Any, value: float) -> None:
    if IS_KERAS_2:
        _backend.set_value(variable, value)  # Unlike `assign`, this also takes effect in a session.
    else:
        variable.assign(value)


class LearningRateScheduleCallback(tf.keras.callbacks.Callback):
    """Sets the rate to `initial_lr * multiplier(epoch)`, from `start_epoch` until before `end_epoch`.

    A constant `multiplier` is a decay per epoch. Without `staircase` the rate is set at each batch, and
    `epoch` has a fraction.
    """

    def __init__(
        self,
        initial_lr: float,
        multiplier: float | Callable[[float], float],
        start_epoch: int = 0,
        end_epoch: int | None = None,
        staircase: bool = True,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
    ) -> None:
        super().__init__()
        if initial_lr is None:
            raise ValueError("Parameter `initial_lr` is required")
        self.initial_lr = initial_lr
        self.multiplier = multiplier if callable(multiplier) else lambda at: multiplier ** (at - start_epoch)
        self.start_epoch = start_epoch
        self.end_epoch = end_epoch
        self.staircase = staircase
        self.momentum_correction = momentum_correction
        self.steps_per_epoch = steps_per_epoch
        self.current_epoch = 0
        self._momentum_to_restore: float | None = None

    @property
    def _optimizer(self) -> Any:
        return without_loss_scale(self.model.optimizer)

    @property
    def _rate(self) -> float:
        return float(_backend.get_value(self._optimizer.learning_rate))

    def on_train_begin(self, logs: Logs = None) -> None:
        name = type(self).__name__
        if isinstance(self._optimizer.learning_rate, tf.Tensor) or callable(self._optimizer.learning_rate):
            raise ValueError(
                f"{name} cannot set a rate that follows a schedule. Give the optimizer a number."
            )
        self.steps_per_epoch = self.steps_per_epoch or self.params.get("steps")
        if not self.steps_per_epoch and self.params.get("samples") and self.params.get("batch_size"):
            self.steps_per_epoch = self.params["samples"] // self.params["batch_size"]
        if not self.staircase and not self.steps_per_epoch:
            raise ValueError(f"The length of an epoch is unknown. Give steps_per_epoch to fit() or {name}().")

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self.current_epoch = epoch

    def on_batch_begin(self, batch: int, logs: Logs = None) -> None:
        has_ended = self.end_epoch is not None and self.current_epoch >= self.end_epoch
        if self.current_epoch < self.start_epoch or has_ended:
            return
        if not self.staircase:
            self._set_rate(self.current_epoch + self._in_epochs(batch))
        elif batch == 0:
            self._set_rate(self.current_epoch)

    def on_batch_end(self, batch: int, logs: Logs = None) -> None:
        if self._momentum_to_restore is not None:
            _assign(self._optimizer.momentum, self._momentum_to_restore)
            self._momentum_to_restore = None

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if logs is not None:
            logs["lr"] = self._rate

    def _in_epochs(self, steps: int) -> float:
        assert self.steps_per_epoch
        return steps / self.steps_per_epoch

    def _set_rate(self, epoch: float) -> None:
        old = self._rate
        _assign(self._optimizer.learning_rate, self.initial_lr * self.multiplier(epoch))
        new = self._rate
        if self.momentum_correction and old not in (0, new):
            self._correct_momentum(new / old)

    def _correct_momentum(self, factor: float) -> None:
        """Scales the momentum term by `factor`, the ratio of the new rate to the old one.

        The velocity still holds the old rate as a factor (section 2.1 of arXiv:1706.02677).
        """
        momentum = getattr(self._optimizer, "momentum", None)
        if isinstance(momentum, tf.Variable):  # Only Keras 2's legacy optimizers keep it in a variable.
            self._momentum_to_restore = float(_backend.get_value(momentum))
            _assign(momentum, self._momentum_to_restore * factor)
        elif momentum:
            for velocity in internals.velocities(self._optimizer):
                velocity.assign(velocity * factor)


class LearningRateWarmupCallback(LearningRateScheduleCallback):
    """Raises the rate batch by batch, from `initial_lr / hvd.size()` to `initial_lr`."""

    def __init__(
        self,
        initial_lr: float,
        warmup_epochs: int = 5,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
        verbose: int = 0,
    ) -> None:
        def multiplier(epoch: float) -> float:
            # Progress is counted to the batch's end, so that the last batch has the full rate.
            progress = (epoch + self._in_epochs(1)) / warmup_epochs
            return (1 + progress * (hvd.size() - 1)) / hvd.size()

        super().__init__(
            initial_lr,
            multiplier,
            end_epoch=warmup_epochs,
            staircase=False,
            momentum_correction=momentum_correction,
            steps_per_epoch=steps_per_epoch,
        )
        self.verbose = verbose

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        super().on_epoch_end(epoch, logs)
        if epoch + 1 == self.end_epoch and self.verbose > 0 and hvd.rank() == 0:
            print(f"\nEpoch {epoch + 1}: finished gradual learning rate warmup to {self._rate:g}.")
