"""The shapes, batches, data and stopwatch that every contender of the speed benchmark shares."""

import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np


class Workload(NamedTuple):
    shape: tuple[int, ...]
    batch_per_rank: int
    steps: int  # Timed steps: a few seconds' worth.


WORKLOADS = {
    "mlp": Workload((784,), 64, 500),
    "cnn": Workload((28, 28, 1), 64, 100),
    "cnn3d": Workload((32, 32, 32, 4), 4, 25),
    "transformer": Workload((64,), 6, 50),
}
WARM_UP_STEPS = 5
SETTINGS = json.loads(os.environ.get("BENCHMARK_SETTINGS", "{}"))


def samples(name: str, count: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    shape = (count, *WORKLOADS[name].shape)
    if name == "transformer":
        return rng.integers(65, size=shape, dtype=np.int32), rng.integers(65, size=shape, dtype=np.int32)
    x = rng.standard_normal(shape, dtype=np.float32)
    if name == "cnn3d":
        return x, rng.standard_normal((count, 4), dtype=np.float32)
    return x, rng.integers(10, size=count, dtype=np.int32)


def milliseconds_per_step(name: str, step: Callable[[], object]) -> float:
    for _ in range(WARM_UP_STEPS):
        step()
    start = time.perf_counter()
    for _ in range(WORKLOADS[name].steps):
        step()
    return (time.perf_counter() - start) * 1000 / WORKLOADS[name].steps


def compete(measure: Callable[[str], object], rank: int) -> None:
    output, *names = sys.argv[1:]
    found = {name: measure(name) for name in names}
    if rank == 0:
        Path(output).write_text(json.dumps(found))
