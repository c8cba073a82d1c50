"""When to save a checkpoint."""

import time
from collections.abc import Callable
from typing import Any

from hvdtrain.checkpoint.writer import Writer
from hvdtrain.config.settings import PermanentConfig
from hvdtrain.config.units import parse_duration
from hvdtrain.engine.hook import Hook
from hvdtrain.engine.loop import Run
from hvdtrain.engine.state import TrainState
from hvdtrain.runs.progress import Progress


def is_permanent(config: PermanentConfig | None, progress: Progress) -> bool:
    if config is None:
        return False
    if config.every_steps and progress.step % config.every_steps == 0:
        return True
    if not (config.every_epochs and progress.epoch_ended):
        return False
    since_first = progress.epoch - (config.from_epoch or config.every_epochs)
    return since_first >= 0 and since_first % config.every_epochs == 0


class Saving(Hook):
    """The last hook, so that a checkpoint holds all that the others did at its step. Rank 0 alone writes."""

    def __init__(self, state: TrainState, writer: Writer, describe: Callable[[Run], dict[str, Any]]) -> None:
        self._train_state, self._writer, self._describe = state, writer, describe

    def start(self, run: Run) -> None:
        self._saved_at, self._saved_step = time.monotonic(), run.progress.step
        every = run.config.checkpoint.every
        self._every_steps = every if isinstance(every, int) else None
        self._every_seconds = parse_duration(every) if isinstance(every, str) else None

    def after_step(self, run: Run) -> None:
        self._writer.raise_failure()
        progress = run.progress
        if self._every_seconds and time.monotonic() - self._saved_at >= self._every_seconds:
            run.must_save = True
        is_due = (
            run.must_save
            or progress.epoch_ended
            or (self._every_steps and progress.step % self._every_steps == 0)
        )
        # Saves made while updates are being skipped could push out the last checkpoint that trains.
        is_due = (is_due and run.outcome.applied) or is_permanent(run.config.checkpoint.permanent, progress)
        if not run.is_finished and (
            is_due or run.stopped_because or (run.best or {}).get("step") == progress.step
        ):
            self._save(run)

    def at_end(self, run: Run) -> None:
        if self._saved_step != run.progress.step:
            self._save(run)

    def _save(self, run: Run) -> None:
        run.step.clock.charge("other")
        self._writer.wait()
        permanent = is_permanent(run.config.checkpoint.permanent, run.progress)
        self._writer.save(self._train_state.snapshot(), self._describe(run) | {"permanent": permanent})
        self._saved_at, self._saved_step, run.must_save = time.monotonic(), run.progress.step, False
        run.step.clock.charge("checkpoint")
