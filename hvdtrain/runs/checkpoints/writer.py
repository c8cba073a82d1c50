"""Saves on a background thread, one checkpoint at a time."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import tensorflow as tf

from hvdtrain.config.settings import CheckpointConfig
from hvdtrain.errors import RunError
from hvdtrain.retries import StorageError
from hvdtrain.runs.checkpoints.checkpoint import DamagedError
from hvdtrain.runs.checkpoints.manifest import Manifest
from hvdtrain.runs.checkpoints.packing import size_of
from hvdtrain.runs.checkpoints.store import Store


class Contents(NamedTuple):
    """A checkpoint in memory. The run may go on without changing it."""

    values: dict[str, tf.Tensor]
    manifest: Manifest
    code: bytes

    @property
    def changing_size(self) -> int:
        """Returns the bytes of the values that an update may change."""
        frozen = self.manifest.frozen or {}
        return size_of(value for name, value in self.values.items() if name not in frozen)


class Writer:
    def __init__(
        self,
        store: Store,
        config: CheckpointConfig,
        verify_lock: Callable[[], None],
        warn: Callable[[str], None],
    ) -> None:
        self._store = store
        self._config = config
        self._verify_lock = verify_lock
        self._warn = warn
        self._saver = ThreadPoolExecutor(1, "checkpoint")
        self._archiver = ThreadPoolExecutor(1, "archive")
        self._saving: Future[None] | None = None
        self._under_way: Manifest | None = None
        self.longest_save = 0.0
        self.latest_save = 0.0

    def archive_earlier(self) -> None:
        """Archives the permanent checkpoints on disk, since an earlier attempt may have been cut off."""
        for step in self._store.steps():
            self._archive_later(step)

    def _archive_later(self, step: int) -> None:
        if self._config.permanent and self._config.permanent.archive and self._store.is_permanent(step):
            self._archiver.submit(self._archive, Store(Path(self._config.permanent.archive)), step)

    def _archive(self, archive: Store, step: int) -> None:
        try:
            self._store.copy_to(archive, step)
        except (OSError, DamagedError) as error:
            self._warn(f"Step {step} was not copied to {archive.path} ({error}). It stays in the run folder.")

    def _save(self, contents: Contents) -> None:
        values, manifest, code = contents
        start = time.monotonic()
        try:
            self._store.save(values, manifest, code, self._verify_lock)
            self._store.retain(self._config.keep, manifest.best_steps)
        except StorageError as error:
            raise RunError(f"saving step {manifest.step}: {error} Earlier checkpoints are whole.") from error
        except (OSError, tf.errors.OpError) as error:
            cause = error.message.split("}} ")[-1] if isinstance(error, tf.errors.OpError) else error
            raise RunError(
                f"saving step {manifest.step} in {self._store.path} failed ({cause}). Earlier checkpoints "
                "are whole. Free some space or mend the storage, then run the same command to resume."
            ) from error
        self._under_way = None
        values.clear()  # Before `wait` returns, so that the next update finds the memory unused.
        self.latest_save = time.monotonic() - start
        self.longest_save = max(self.longest_save, self.latest_save)
        self._archive_later(manifest.step)

    def save(self, contents: Contents) -> None:
        self.wait()
        self._under_way = contents.manifest
        self._saving = self._saver.submit(self._save, contents)
        if not self._config.background:
            self.wait()

    def under_way(self) -> Manifest | None:
        """Returns the manifest of the last checkpoint that it was given, unless that is on disk."""
        return self._under_way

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
