"""The batches that every contender trains on. It imports no framework."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

USERS, ITEMS = 1_000_000, 100_000
TOKENS, WORDS = 4096, 10_000


class Workload(NamedTuple):
    shape: tuple[int, ...]
    batch_per_rank: int
    steps_per_turn: int  # A few seconds' worth.


WORKLOADS = {
    "resnet": Workload((224, 224, 3), 4, 1),
    "unet": Workload((128, 128, 3), 4, 2),
    "gpt": Workload((256,), 2, 2),
    "lstm": Workload((100,), 32, 4),
    "recommender": Workload((2,), 1024, 8),
    "cosmoflow": Workload((128, 128, 128, 4), 1, 1),
}


def samples(name: str, count: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    shape = (count, *WORKLOADS[name].shape)
    if name == "gpt":
        return rng.integers(TOKENS, size=shape, dtype=np.int32), rng.integers(
            TOKENS, size=shape, dtype=np.int32
        )
    if name == "lstm":
        return rng.integers(WORDS, size=shape, dtype=np.int32), rng.integers(10, size=count, dtype=np.int32)
    if name == "recommender":
        return rng.integers((USERS, ITEMS), size=shape, dtype=np.int32), rng.random((count, 1), np.float32)
    x = rng.standard_normal(shape, dtype=np.float32)
    if name == "cosmoflow":
        return x, rng.standard_normal((count, 4), dtype=np.float32)
    if name == "unet":
        return x, rng.integers(3, size=shape[:-1], dtype=np.int32)
    return x, rng.integers(1000, size=count, dtype=np.int32)


def write_data(path: Path, name: str, batches: int) -> None:
    """So many batches of one rank."""
    import h5py

    with h5py.File(path, "w") as file:
        file["x"], file["y"] = samples(name, batches * WORKLOADS[name].batch_per_rank)


def is_regression(name: str) -> bool:
    return name in ("recommender", "cosmoflow")
