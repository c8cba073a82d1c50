"""The shapes, batches and data that every contender of the speed benchmark shares."""

from typing import NamedTuple

import numpy as np


class Workload(NamedTuple):
    shape: tuple[int, ...]
    batch_per_rank: int
    steps: int  # Timed steps: a few seconds' worth.


WORKLOADS = {
    "mlp": Workload((784,), 64, 600),
    "cnn": Workload((28, 28, 1), 64, 150),
    "cnn3d": Workload((32, 32, 32, 4), 4, 50),
    "transformer": Workload((64,), 6, 60),
}
WARM_UP_STEPS = 20


def samples(name: str, count: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    shape = (count, *WORKLOADS[name].shape)
    if name == "transformer":
        return rng.integers(65, size=shape, dtype=np.int32), rng.integers(65, size=shape, dtype=np.int32)
    x = rng.standard_normal(shape, dtype=np.float32)
    if name == "cnn3d":
        return x, rng.standard_normal((count, 4), dtype=np.float32)
    return x, rng.integers(10, size=count, dtype=np.int32)
