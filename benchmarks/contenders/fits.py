"""The same arrays and model through `hvdtrain.fit`, `Trainer` and Keras's own `fit`, in turns within one job.

Each trains three short epochs, and the last two are timed. With {"keras": true}, the job is Keras's alone,
with the threads that TensorFlow picks, as a script without us would have them.
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import hvdtrain
from benchmarks.workloads import SETTINGS, WORKLOADS, compete, samples

cluster = None if SETTINGS.get("keras") else hvdtrain.init()

import keras  # noqa: E402  (after init, which configures TensorFlow)
import tensorflow as tf  # noqa: E402

from benchmarks.contenders import keras_models  # noqa: E402

RANKS = cluster.size if cluster else 1
EPOCHS = 3


class EpochClock(keras.callbacks.Callback, hvdtrain.Hook):
    def __init__(self) -> None:
        super().__init__()
        self.ends: list[float] = []

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.ends.append(time.perf_counter())

    def after_step(self, run: hvdtrain.Run) -> None:
        if run.progress.epoch_ended:
            self.ends.append(time.perf_counter())


def _steps(name: str) -> int:
    return WORKLOADS[name].steps // 2


def _new_folder() -> str:
    return tempfile.mkdtemp(dir=Path(sys.argv[1]).parent)


def _by_fit(name: str, clock: EpochClock, as_dataset: bool) -> None:
    size = WORKLOADS[name].batch_per_rank * RANKS
    x, y = samples(name, _steps(name) * size)
    data: dict[str, Any] = {"x": x, "y": y, "batch_size": size}
    if as_dataset:
        data = {"x": tf.data.Dataset.from_tensor_slices((x, y)).shuffle(1000).batch(size).prefetch(2)}
    model = keras_models.build(name)
    model.compile("adam", keras_models.loss(name))
    fit = partial(hvdtrain.fit, model, run_dir=cluster.from_chief(_new_folder)) if cluster else model.fit
    fit(**data, epochs=EPOCHS, callbacks=[clock], verbose=0)


def _by_trainer(name: str, clock: EpochClock) -> None:
    assert cluster is not None
    size = WORKLOADS[name].batch_per_rank * RANKS
    hvdtrain.Trainer(
        partial(keras_models.build, name),
        samples(name, _steps(name) * size),
        run_dir=cluster.from_chief(_new_folder),
        loss=keras_models.loss(name),
        batch_size=size,
        epochs=EPOCHS,
        hooks=[clock],
        verbosity="quiet",
    ).train()


WAYS: dict[str, Callable[[str, EpochClock], None]] = {
    "trainer": _by_trainer,
    "arrays": partial(_by_fit, as_dataset=False),
    "dataset": partial(_by_fit, as_dataset=True),
}


def measure(name: str) -> dict[str, float]:
    """Milliseconds per step."""
    found: dict[str, list[float]] = {way: [] for way in SETTINGS["ways"]}
    for turn in range(SETTINGS.get("turns", 1)):
        for way in list(found)[:: -1 if turn % 2 else 1]:
            WAYS[way](name, clock := EpochClock())
            found[way].append((clock.ends[-1] - clock.ends[0]) * 1000 / (EPOCHS - 1) / _steps(name))
    return {way: statistics.median(values) for way, values in found.items()}


if __name__ == "__main__":
    compete(measure, cluster.rank if cluster else 0)
