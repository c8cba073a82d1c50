"""Saving on a background thread, one checkpoint at a time."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import tensorflow as tf

from hvdtrain.checkpoint.manifest import DamagedError
from hvdtrain.checkpoint.store import Store
from hvdtrain.config.settings import CheckpointConfig
from hvdtrain.errors import RunError


class Writer:
    def __init__(
        self,
        store: Store,
        config: CheckpointConfig,
        verify_lock: Callable[[], None],
        warn: Callable[[str], None],
    ) -> None:
        self._store, self._config, self._verify_lock, self._warn = store, config, verify_lock, warn
        self._saver, self._archiver = ThreadPoolExecutor(1, "checkpoint"), ThreadPoolExecutor(1, "archive")
        self._saving: Future[None] | None = None
        self.longest_save = 0.0
        for step in store.steps():  # An earlier attempt may have been cut off while copying.
            self._archive_later(step)

    def _archive_later(self, step: int) -> None:
        if self._config.permanent and self._config.permanent.archive and self._store.is_permanent(step):
            self._archiver.submit(self._archive, Store(Path(self._config.permanent.archive)), step)

    def _archive(self, archive: Store, step: int) -> None:
        try:
            self._store.copy_to(archive, step)
        except (OSError, DamagedError) as error:
            self._warn(f"Step {step} was not copied to {archive.path} ({error}). It stays in the run folder.")

    def _save(self, values: list[tf.Tensor], content: dict[str, Any]) -> None:
        start = time.monotonic()
        try:
            self._store.save(values, content, self._verify_lock)
            self._store.retain(self._config.keep, content["best_step"])
        except (OSError, tf.errors.OpError) as error:
            cause = error.message.split("}} ")[-1] if isinstance(error, tf.errors.OpError) else error
            raise RunError(
                f"saving step {content['step']} in {self._store.path} failed ({cause}). Earlier checkpoints "
                "are whole. Free some space or mend the storage, then run the same command to resume."
            ) from error
        self.longest_save = max(self.longest_save, time.monotonic() - start)
        self._archive_later(content["step"])

    def save(self, values: list[tf.Tensor], content: dict[str, Any]) -> None:
        self.wait()
        self._saving = self._saver.submit(self._save, values, content)
        if not self._config.background:
            self.wait()

    def raise_failure(self) -> None:
        if self._saving and self._saving.done():
            self.wait()

    def wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

    def close(self) -> None:
        self._saver.shutdown()
        self._archiver.shutdown()
