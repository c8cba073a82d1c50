"""Shuffled reading against the raw rate and two peers, and the bytes read on 1 to 8 ranks."""

import argparse
import os
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from benchmarks import readers
from benchmarks.harness import in_turns, print_table, with_spread
from hvdtrain.cluster.tensor_memory import keep_freed_memory
from hvdtrain.data.feeding.shares import BatchShare


def raw_epoch(folder: Path, batch_size: int) -> Iterator[Any]:
    buffer = bytearray(8 << 20)
    for path in sorted(folder.iterdir()):
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                yield buffer


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.iterdir())


def megabytes_per_second(
    read: Callable[[Path, int], Any], folder: Path, batch_size: int, is_cold: bool
) -> float:
    if is_cold:
        readers.drop_from_page_cache(folder)
    start = time.perf_counter()
    deque(read(folder, batch_size), maxlen=0)
    rate = size_of(folder) / (time.perf_counter() - start) / 1e6
    time.sleep(1)  # For reads into the next epoch to end.
    return rate


def read_factor(folder: Path, batch_size: int, ranks: int) -> float:
    """Ranks read independently, so one process can take their parts in turn."""
    total = 0
    for rank in range(ranks):
        feed = readers.open_feed(folder, BatchShare(batch_size, ranks=ranks, rank=rank), prefetch=False)
        before = psutil.Process().io_counters().read_chars
        deque(readers.epoch_of(feed), maxlen=0)
        total += psutil.Process().io_counters().read_chars - before
    return total / size_of(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="on the storage to measure; needs 5 GB")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    keep_freed_memory()  # As in training. The peers share this process, and so the gain.
    ways = {
        "raw": raw_epoch,
        "hvdtrain": readers.hvdtrain_epoch,
        "h5py loop": readers.h5py_epoch,
        "tf.data": readers.tf_data,
    }
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        os.environ["HVDTRAIN_CACHE"] = scratch
        large = readers.write_files(Path(scratch, "large"), 4, 16, readers.COSMOFLOW_SHAPE, "uint16")
        small = readers.write_files(Path(scratch, "small"), 8, 25_000, (784,), "float32")
        readers.tf_data(small, 1)  # Importing TensorFlow is not reading.
        rows = []
        for name, folder, batch_size in (("50 MB", large, 2), ("3 KB", small, 128)):
            for cache, is_cold in (("disk", True), ("page cache", False)):
                timed = {
                    way: partial(megabytes_per_second, read, folder, batch_size, is_cold)
                    for way, read in ways.items()
                }
                rows.append(
                    [f"{name} samples, {cache}", *map(with_spread, in_turns(timed, options.rounds).values())]
                )
        print_table(["MB/s", *ways], rows)
        packed = readers.write_files(
            Path(scratch, "gzip"), 4, 25_000, (784,), "float32", chunks=(64, 784), compression=1
        )
        counts, cases = (
            (1, 2, 3, 4, 8),
            (("50 MB", large, 8), ("3 KB", small, 128), ("3 KB, gzip chunks", packed, 128)),
        )
        print_table(
            ["bytes read / data size, on ranks", *map(str, counts)],
            (
                [name, *(f"{read_factor(folder, batch, ranks):.3f}" for ranks in counts)]
                for name, folder, batch in cases
            ),
        )


if __name__ == "__main__":
    main()
