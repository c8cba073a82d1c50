"""hvdtrain's Trainer, reading HDF5 files, with default logging. $BENCHMARK_SETTINGS has settings as JSON."""

import sys
import time
from functools import partial
from pathlib import Path

import h5py

import hvdtrain
from benchmarks.workloads import SETTINGS, WARM_UP_STEPS, WORKLOADS, compete, samples

COUNTS_CALLS = SETTINGS.pop("count_calls", False)
cluster = hvdtrain.init(SETTINGS["backend"], threads=1 if SETTINGS.get("exact") else None)

from benchmarks.contenders import keras_models  # noqa: E402  (after init, which configures TensorFlow)


class Stopwatch(hvdtrain.Hook):
    """Milliseconds after the warm-up or, if asked, Python and C function calls."""

    calls = 0

    def _count(self, frame: object, event: str, argument: object) -> None:
        self.calls += event.endswith("call")

    def after_step(self, run: hvdtrain.Run) -> None:
        self.last = self.calls if COUNTS_CALLS else time.perf_counter() * 1000
        if run.progress.step == WARM_UP_STEPS:
            self.first = self.last
            sys.setprofile(self._count if COUNTS_CALLS else None)


def write_files(folder: Path, name: str, count: int) -> None:
    folder.mkdir()
    for shard in range(4):
        with h5py.File(folder / f"{shard}.h5", "w") as file:
            file["x"], file["y"] = samples(name, count // 4 + 1, shard)


def train(name: str, steps: int, hook: hvdtrain.Hook) -> None:
    workload, folder = WORKLOADS[name], Path(sys.argv[1]).parent
    batch_size = workload.batch_per_rank * cluster.size
    cluster.from_chief(lambda: write_files(folder / name, name, steps * batch_size))
    hvdtrain.Trainer(
        partial(keras_models.build, name),
        folder / name,
        run_dir=folder / f"run-{name}",
        loss=keras_models.loss(name),
        batch_size=batch_size,
        micro_batch_size=workload.batch_per_rank,
        steps=steps,
        hooks=[hook],
        **SETTINGS,
    ).train()


def measure(name: str) -> float:
    steps, stopwatch = WORKLOADS[name].steps, Stopwatch()
    train(name, WARM_UP_STEPS + steps, stopwatch)
    return (stopwatch.last - stopwatch.first) / steps


if __name__ == "__main__":
    compete(measure, cluster.rank)
