"""The share of time spent waiting for data, when reading a batch takes 80% as long as training on it."""

import os
import statistics
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import h5py
import numpy as np

import hvdtrain
from benchmarks import readers
from benchmarks.harness import print_table
from benchmarks.workloads import WORKLOADS

SHAPE, BATCH = WORKLOADS["cnn3d"][:2]
FILES, SAMPLES_PER_FILE = 4, 320
READING_SHARE = 0.8


class SlowStorage:
    """One device: reads queue up, however many threads ask. Its rate follows the latest steps, since the
    machine's speed drifts."""

    def __init__(self, batch_bytes: int, step_seconds: Iterable[float]) -> None:
        self._batch_bytes, self._lock, self._free_at = batch_bytes, threading.Lock(), 0.0
        self._steps = deque(step_seconds, maxlen=20)
        self._batch_seconds = READING_SHARE * statistics.mean(self._steps)

    def follow(self, step_seconds: float) -> float:
        """Returns the seconds that reading a batch takes from now on."""
        self._steps.append(step_seconds)
        self._batch_seconds = READING_SHARE * statistics.mean(self._steps)
        return self._batch_seconds

    def slowed(self, read: Callable[..., Any]) -> Callable[..., Any]:
        def slow_read(*arguments: Any) -> Any:
            found = read(*arguments)
            with self._lock:
                seconds = getattr(found, "nbytes", found) / self._batch_bytes * self._batch_seconds
                self._free_at = done = max(self._free_at, time.perf_counter()) + seconds
            time.sleep(max(0, done - time.perf_counter()))
            return found

        return slow_read


def tf_data_epoch(folder: Path, batch_size: int) -> Any:
    """Through h5py, since TensorFlow's own file reads cannot be slowed from here."""
    import tensorflow as tf

    files = [h5py.File(path, locking=False) for path in folder.iterdir()]

    def read(number: int) -> list[np.ndarray]:
        return [files[number % FILES][name][number // FILES] for name in "xy"]

    numbers = tf.data.Dataset.range(FILES * SAMPLES_PER_FILE).shuffle(FILES * SAMPLES_PER_FILE)
    samples = numbers.map(lambda number: tf.numpy_function(read, [number], ["float32"] * 2), 4)
    return samples.batch(batch_size).prefetch(tf.data.AUTOTUNE)


def durations(batches: Iterable[Any], step: Callable[..., Any]) -> Iterator[tuple[float, float]]:
    """The seconds of waiting and of computing, for each batch."""
    asked = time.perf_counter()
    for batch in batches:
        arrived = time.perf_counter()
        step(*batch)
        yield arrived - asked, (asked := time.perf_counter()) - arrived


def main() -> None:
    hvdtrain.init(threads=1)
    from benchmarks.contenders import keras_models

    model = keras_models.build("cnn3d")
    model.compile("adam", "mse")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["HVDTRAIN_CACHE"] = scratch
        folder = readers.write_files(Path(scratch, "data"), FILES, SAMPLES_PER_FILE, SHAPE, "float32")
        batch = next(readers.h5py_epoch(folder, BATCH))
        warm_up = (busy for _, busy in durations([batch] * 40, model.train_on_batch))
        storage, rows = SlowStorage(batch[0].nbytes, warm_up), []
        ways = {"hvdtrain": readers.hvdtrain_epoch, "h5py loop": readers.h5py_epoch, "tf.data": tf_data_epoch}
        with (
            mock.patch("os.preadv", storage.slowed(os.preadv)),
            mock.patch("h5py.Dataset.__getitem__", storage.slowed(h5py.Dataset.__getitem__)),
        ):
            for name, epoch in reversed(ways.items()):
                steps = durations(epoch(folder, BATCH), model.train_on_batch)
                waits, work, reading = np.array([(*step, storage.follow(step[1])) for step in steps]).T
                shares = (reading.sum() / work.sum(), waits[1:].sum() / (waits[1:].sum() + work.sum()))
                rows.append([name, *(f"{share:.1%}" for share in shares), f"{waits[0]:.2f}"])
    print_table(["reader", "reading / compute", "time waiting", "seconds to the first batch"], rows)


if __name__ == "__main__":
    main()
