"""A run under way, as hooks see it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import keras

from hvdtrain.cluster.cluster import Cluster
from hvdtrain.config.settings import Config
from hvdtrain.data.feeding.feed import Feed
from hvdtrain.data.progress import Progress
from hvdtrain.runs.checkpoints.run_state import RunState
from hvdtrain.runs.reporter import Reporter
from hvdtrain.train.step.step import Outcome, Stepper
from hvdtrain.train.task import Task

T = TypeVar("T")


class _InState(Generic[T]):
    """A member of Run that is kept in its state, under the same name."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, run: "Run", owner: type) -> T:
        return getattr(run.state, self._name)

    def __set__(self, run: "Run", value: T) -> None:
        setattr(run.state, self._name, value)


@dataclass
class Run:
    """A view of the run's parts and state. Its values are global, and equal on all ranks."""

    config: Config
    task: Task
    optimizer: keras.Optimizer
    cluster: Cluster
    step: Stepper
    reporter: Reporter
    state: RunState

    # These last no longer than the attempt.
    outcome: Outcome = field(init=False)
    stopped_because: str | None = None
    must_save: bool = False  # Set it to save after this step.

    progress = _InState[Progress]()
    metrics = _InState[dict[str, Any]]()
    best = _InState[dict[str, Any] | None]()
    validated_step = _InState[int]()
    finished_because = _InState[str | None]()

    @property
    def model(self) -> keras.Model:
        return self.task.model

    @property
    def order(self) -> Feed:
        """It has `steps_per_epoch`."""
        return self.step.feed

    @property
    def total_steps(self) -> int:
        if self.config.epochs is None:
            return self.config.steps or 0
        progress = self.progress
        epoch_start = progress.step - progress.epoch_step
        return epoch_start + (self.config.epochs - progress.epoch) * self.order.steps_per_epoch

    @property
    def is_finished(self) -> bool:
        if self.finished_because is not None:
            return True
        if self.config.epochs is None:
            return self.progress.step >= self.total_steps
        return self.progress.epoch >= self.config.epochs

    def finish(self, reason: str) -> None:
        """End the run after this step, as finished. Call it on all ranks."""
        self.finished_because = reason

    def log(self, values: Mapping[str, Any]) -> None:
        """Add a row to `metrics.jsonl`. Rank 0's values are the ones written."""
        self.reporter.row({"step": self.progress.step, "epoch": self.progress.epoch_number, **values})
