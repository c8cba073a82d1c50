"""Reasons to save and leave, other than signals."""

import threading
import time
from collections.abc import Callable
from pathlib import Path

from hvdtrain.engine.hook import Hook
from hvdtrain.engine.loop import Run
from hvdtrain.system.stop_request import STOP_FILE_REASON, request_stop

_POLL_SECONDS = 0.5


class StopConditions(Hook):
    def __init__(
        self, stop_file: Path, started: float, save_seconds: Callable[[], float], done: threading.Event
    ) -> None:
        self._stop_file, self._started, self._save_seconds, self._done = (
            stop_file,
            started,
            save_seconds,
            done,
        )
        self._longest_step = 0.0

    def start(self, run: Run) -> None:
        self._first_step, self._last = run.progress.step + 1, time.monotonic()
        if run.cluster.rank == 0:
            # On a thread: a look at a busy parallel file system can take longer than a step.
            threading.Thread(target=self._watch_file, name="stop-file", daemon=True).start()

    def _watch_file(self) -> None:
        while not self._stop_file.exists():
            if self._done.wait(_POLL_SECONDS):
                return
        request_stop(STOP_FILE_REASON)

    def after_step(self, run: Run) -> None:
        stop, now = run.config.stop, time.monotonic()
        if run.progress.step == stop.step:
            run.stopped_because = run.stopped_because or "stop.step"
        if run.progress.step > self._first_step:  # The first one compiles.
            self._longest_step = max(self._longest_step, now - self._last)
        self._last = now
        if stop.after and run.cluster.rank == 0:
            # If we go on: this step's successor, the one that carries the vote, a save under way, and ours.
            needed = 2 * self._longest_step + 2 * self._save_seconds() + min(0.05 * stop.after, 30)
            if now - self._started + needed >= stop.after:
                request_stop("stop.after")
