"""When to save a checkpoint."""

import time
from collections.abc import Callable

from hvdtrain.checkpoint.writer import Writer
from hvdtrain.config.settings import CheckpointConfig, PermanentConfig
from hvdtrain.config.units import parse_duration
from hvdtrain.engine.hook import Hook
from hvdtrain.engine.run import Run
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
    """The last hook, so that a checkpoint holds all that the others did at its step. Rank 0 alone has it."""

    def __init__(self, config: CheckpointConfig, writer: Writer, save: Callable[[Run, bool], None]) -> None:
        self._config = config
        self._writer = writer
        self._start_save = save  # Of the run, and whether the checkpoint is permanent.
        self._every_seconds = parse_duration(config.every) if isinstance(config.every, str) else None

    def start(self, run: Run) -> None:
        self._saved_at = time.monotonic()
        self._saved_step = run.progress.step

    def _interval_has_passed(self, progress: Progress) -> bool:
        if self._every_seconds:
            return time.monotonic() - self._saved_at >= self._every_seconds
        return isinstance(self._config.every, int) and progress.step % self._config.every == 0

    def _is_due(self, run: Run) -> bool:
        progress = run.progress
        is_best = run.best is not None and run.best["step"] == progress.step
        if is_best or run.stopped_because or is_permanent(self._config.permanent, progress):
            return True
        # Saves made while updates are being skipped could push out the last checkpoint that trains.
        if not run.outcome.applied:
            return False
        return run.must_save or progress.epoch_ended or self._interval_has_passed(progress)

    def after_step(self, run: Run) -> None:
        self._writer.raise_failure()
        if not run.is_finished and self._is_due(run):
            self._save(run)

    def at_end(self, run: Run) -> None:
        if self._saved_step != run.progress.step:
            self._save(run)

    def _save(self, run: Run) -> None:
        run.step.clock.charge("other")
        self._writer.wait()
        self._start_save(run, is_permanent(self._config.permanent, run.progress))
        self._saved_at = time.monotonic()
        self._saved_step = run.progress.step
        run.must_save = False
        run.step.clock.charge("checkpoint")
