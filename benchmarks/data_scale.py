"""Memory on full-size CosmoFlow files, start-up and memory on many files, and planning a billion samples."""

import gzip
import multiprocessing
import os
import tempfile
import time
import tracemalloc
from collections import deque
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

from benchmarks import readers
from benchmarks.harness import print_table
from hvdtrain.cluster.tensor_memory import keep_freed_memory
from hvdtrain.data.dataset import Dataset
from hvdtrain.data.feeding.shares import BatchShare
from hvdtrain.data.order import Order, block_samples, round_samples
from hvdtrain.data.part import Part
from hvdtrain.formats.records.record_framing import frame
from hvdtrain.formats.source import Arrays, Field


def peak_bytes() -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def peak_megabytes(folder: Path, batch_size: int) -> float:
    """Beyond what the process held before, with a consumer slow enough to let the buffers fill."""
    keep_freed_memory()
    before = psutil.Process().memory_info().rss
    batches = readers.hvdtrain_epoch(folder, batch_size)
    next(batches)
    time.sleep(3)
    deque(batches, maxlen=0)
    return (peak_bytes() - before) / 2**20


def linked(folder: Path, copies: int) -> Path:
    (many := folder.with_name(f"{folder.name}-{copies}")).mkdir()
    for copy in range(copies):
        for path in folder.iterdir():
            (many / f"{copy}-{path.name}").hardlink_to(path)
    return many


def memory(scratch: Path) -> None:
    large = readers.write_files(scratch / "cosmoflow", 1, 128, readers.COSMOFLOW_SHAPE, "uint16")
    small = readers.write_files(scratch / "small", 4, 100_000, (784,), "float32")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh:
        rows = [
            [
                name,
                *(
                    f"{fresh.submit(peak_megabytes, linked(folder, copies), batch).result():.0f}"
                    for copies in (1, 10)
                ),
            ]
            for name, folder, batch in (
                ("one 6.4 GB CosmoFlow file", large, 2),
                ("1.3 GB of 3 KB samples", small, 128),
            )
        ]
    print_table(["peak MB, with data.memory at 1,024", "the data", "ten times the data"], rows)


def start_up(scratch: Path) -> None:
    import tensorflow as tf

    example = tf.train.Example()
    for name in "xy":
        example.features.feature[name].float_list.value.extend(range(1000))
    (scratch / "records").mkdir()
    (scratch / "records/0.tfrecord").write_bytes(gzip.compress(frame(example.SerializeToString())))
    rows = []
    for name, one in (
        ("HDF5", readers.write_files(scratch / "one", 1, 8, (784,), "float32")),
        ("gzipped TFRecord", scratch / "records"),
    ):
        folder, seconds = linked(one, 20_000), []
        for _ in range(2):
            start = time.perf_counter()
            next(readers.hvdtrain_epoch(folder, 64))
            seconds.append(time.perf_counter() - start)
        rows.append([name, *(f"{taken:.1f}" for taken in seconds)])
    print_table(["seconds to the first batch of 20,000 files", "first time", "index cached"], rows)


def index_bytes(folder: Path) -> tuple[float, float, float]:
    """For each file: the bytes that a rank keeps, those at rank 0's peak, and the microseconds to open."""
    before = psutil.Process().memory_info().rss
    start = time.perf_counter()
    feed = readers.open_feed(folder, BatchShare(64), prefetch=False)
    next(feed.batches(0, 0))
    seconds = time.perf_counter() - start
    files = len(feed.loader.dataset)
    kept = psutil.Process().memory_info().rss - before
    return kept / files, (peak_bytes() - before) / files, seconds / files * 1e6


def many_images(scratch: Path) -> None:
    for label in range(200):
        (folder := scratch / "images" / f"class{label}").mkdir(parents=True)
        Image.new("RGB", (8, 8)).save(folder / "0.png")
        for number in range(1, 1000):
            (folder / f"{number}.png").hardlink_to(folder / "0.png")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh:
        rows = [
            [name, *(f"{value:.0f}" for value in fresh.submit(index_bytes, scratch / "images").result())]
            for name in ("first time", "index cached")
        ]
    print_table(["for each of 200,000 images", "bytes kept", "bytes at the peak", "microseconds"], rows)


def planning() -> None:
    parts = [Part(str(number), 100_000, 1, lambda: Arrays({})) for number in range(10_000)]
    tracemalloc.start()
    start, dataset = time.perf_counter(), Dataset(parts, {"x": Field((784,), "float32")})
    layout = (len(dataset), dataset.sample_bytes, 256 << 20)
    order = Order(dataset.block_edges(block_samples(*layout)), 8192, round_samples(*layout) // 8192, seed=0)
    assert np.size(order.round(3, 5000, BatchShare(8192, ranks=1024, rank=700).slots))
    peak = tracemalloc.get_traced_memory()[1] / 2**20
    print(
        f"Planning {len(dataset):,} samples for one of 1,024 ranks: {time.perf_counter() - start:.1f} s, "
        f"{peak:.0f} MB"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["HVDTRAIN_CACHE"] = folder
        memory(Path(folder))
        start_up(Path(folder))
        many_images(Path(folder))
        planning()
