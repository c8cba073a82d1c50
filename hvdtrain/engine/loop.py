"""The training loop."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import keras

from hvdtrain.cluster.cluster import Cluster
from hvdtrain.config.schedule import Schedule
from hvdtrain.config.settings import Config
from hvdtrain.data.loader import Batches
from hvdtrain.data.order import Order
from hvdtrain.engine.hook import Hook
from hvdtrain.engine.step import Outcome, Step
from hvdtrain.engine.task import Task
from hvdtrain.errors import RunError
from hvdtrain.runs.progress import Progress
from hvdtrain.runs.reporter import Reporter
from hvdtrain.system.stop_request import stop_reason


@dataclass
class Run:
    """A run under way, as hooks see it. Its values are global and equal on all ranks."""

    config: Config
    task: Task
    optimizer: keras.Optimizer
    cluster: Cluster
    order: Order
    step: Step
    default_rate: float
    reporter: Reporter
    progress: Progress
    hooks: list[Hook] = field(default_factory=list)
    metrics: dict[str, Any] = field(default_factory=dict)  # The last value of each.
    finished_because: str | None = None
    stopped_because: str | None = None
    best: dict[str, Any] | None = None  # The best validation's step, metric and value.
    validated_step: int = 0
    must_save: bool = False  # Set it to save after this step.
    outcome: Outcome = field(init=False)

    @property
    def model(self) -> keras.Model:
        return self.task.model

    @property
    def total_steps(self) -> int:
        if self.config.epochs is None:
            return self.config.steps or 0
        epochs_left = self.config.epochs - self.progress.epoch
        return self.progress.step - self.progress.epoch_step + epochs_left * self.order.steps_per_epoch

    @property
    def is_finished(self) -> bool:
        return self.finished_because is not None or self.progress.step >= self.total_steps

    def finish(self, reason: str) -> None:
        """End the run after this step, as finished. Call it on all ranks."""
        self.finished_because = reason

    def log(self, values: Mapping[str, Any]) -> None:
        """Add a row to `metrics.jsonl`. Rank 0's values are the ones written."""
        self.reporter.row({"step": self.progress.step, "epoch": self.progress.epoch_number, **values})

    def _rate(self) -> float:
        progress, per_epoch = self.progress, self.order.steps_per_epoch
        done, stride, length = {
            "steps": (progress.step, 1, self.total_steps),
            "epochs": (
                progress.epoch + progress.epoch_step / per_epoch,
                1 / per_epoch,
                self.total_steps / per_epoch,
            ),
            "tokens": (
                progress.tokens,
                progress.tokens / progress.step if progress.step else self.config.batch_size,
                0,
            ),
        }[self.config.schedule.unit]
        return Schedule(self.config.schedule, self.default_rate, self.config.batch_size, length).rate(
            done, stride
        )

    def _take_step(self, batches: Batches) -> None:
        progress, length = self.progress, self.order.batch_length(self.progress.epoch_step)
        self.outcome = self.step(batches, progress.step, length, self._rate(), stop_reason() is not None)
        progress.advance(
            length, self.outcome.pairs["loss"][1], not self.outcome.applied, self.order.steps_per_epoch
        )
        if progress.skipped_in_a_row >= min(self.config.max_skipped, self.total_steps):
            raise RunError(
                f"the loss or gradient was not finite for {progress.skipped_in_a_row} steps in a row, up to "
                f"step {progress.step}. The last good checkpoint is kept. Lower the rate, set clip_norm, or "
                "look for bad values with `hvdtrain check`."
            )
        if self.outcome.stop:
            self.stopped_because = next(filter(None, self.cluster.gather(stop_reason())))

    def train(self, batches: Batches) -> None:
        for hook in self.hooks:
            hook.start(self)
        self.step.clock.forgive()
        while not (self.is_finished or self.stopped_because):
            self._take_step(batches)
            for hook in self.hooks:
                hook.after_step(self)
            self.step.clock.charge("other")
        for hook in self.hooks if self.is_finished else ():
            hook.at_end(self)
