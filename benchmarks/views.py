"""Windows, patches and JPEG crops: bytes read, speed against peers, and memory at ten times the data."""

import argparse
import json
import os
import resource
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import xarray as xr

from benchmarks.harness import in_turns, print_table, run_program, with_spread
from benchmarks.view_data import VARIABLES, write_photos, write_volumes, write_weather
from hvdtrain.cluster.ranks import Ranks
from hvdtrain.cluster.tensor_memory import keep_freed_memory
from hvdtrain.config.data_settings import DataConfig
from hvdtrain.data.feeding.dataset_feeds import TrainFeed
from hvdtrain.data.feeding.shares import BatchShare
from hvdtrain.data.splits import Splits

BATCH, HISTORY, CROP = 16, 6, 224
WINDOWS: dict[str, Any] = {"x": VARIABLES, "y": "t2m", "time": {"history": HISTORY}}
PATCHES: dict[str, Any] = {"per_file": True, "patch": {"size": [64, 64, 64]}}
CROPS = {"patch": {"size": [CROP, CROP], "random": 1}}
_XARRAY_WINDOWS = 1000  # A whole epoch would take it a minute.
Epoch = Callable[[], Iterator[int]]  # Gives the size of each batch.


def open_feed(folder: Path, data: dict[str, Any], share: BatchShare | None = None) -> TrainFeed:
    return Splits(DataConfig(train=folder, **data), 0, share or BatchShare(BATCH), Ranks()).train_feed()


def our_epoch(feed: TrainFeed) -> Iterator[int]:
    feed.start(0, 0)
    for _ in range(feed.steps_per_epoch):
        yield from (len(rows["x"]) for rows, _ in feed.next_step().micro_batches)
    feed.close()


def xarray_epoch(stores: list[xr.Dataset]) -> Iterator[int]:
    """The files stay open, and one slice serves both x and y. Windows across files are left out."""
    starts = [(store, row) for store in stores for row in range(store.sizes["time"] - HISTORY)]
    order = np.random.default_rng().permutation(len(starts))[:_XARRAY_WINDOWS]
    for first in range(0, len(order), BATCH):
        windows = []
        for store, row in (starts[number] for number in order[first : first + BATCH]):
            rows = store.isel(time=slice(row, row + HISTORY + 1))
            windows.append(np.stack([rows[name].values for name in VARIABLES], axis=-1))
        x, _ = np.stack([own[:-1] for own in windows]), np.stack([own[-1, ..., 0] for own in windows])
        yield len(x)


def tf_data_crops(folder: Path) -> Epoch:
    """It decodes only the crop, with the faster and less exact transform that is its default."""
    import tensorflow as tf

    def crop(path: tf.Tensor, label: tf.Tensor) -> Any:
        content = tf.io.read_file(path)
        room = tf.image.extract_jpeg_shape(content)[:2] - CROP + 1
        corner = tf.random.uniform([2], maxval=2**30, dtype=tf.int32) % room
        return tf.io.decode_and_crop_jpeg(content, tf.concat([corner, [CROP, CROP]], 0), channels=3), label

    paths = sorted(folder.glob("*/*"))
    files = tf.data.Dataset.from_tensor_slices(
        (list(map(str, paths)), [int(path.parent.name) for path in paths])
    )
    crops = files.shuffle(len(paths)).map(crop, tf.data.AUTOTUNE, deterministic=False)
    batches = crops.batch(BATCH).prefetch(tf.data.AUTOTUNE)
    return lambda: (len(labels) for _, labels in batches)


def samples_per_second(epoch: Epoch) -> float:
    start = time.perf_counter()
    rate = sum(epoch()) / (time.perf_counter() - start)
    while psutil.Process().cpu_percent(0.3) > 10:  # Until reads into the next epoch have ended.
        pass
    return rate


def race(name: str, ours: Epoch, peer: Epoch, rounds: int) -> list[str]:
    contenders = {"hvdtrain": partial(samples_per_second, ours), "peer": partial(samples_per_second, peer)}
    in_turns(contenders, 1)
    own, other = in_turns(contenders, rounds).values()
    return [
        name,
        with_spread(own),
        with_spread(other),
        f"{statistics.median(own) / statistics.median(other):.2f}",
    ]


def read_factor(folder: Path, data: dict[str, Any], ranks: int) -> float:
    """Over the size of the files, all of which an epoch needs. One process takes the ranks' parts in turn."""
    total = 0
    for rank in range(ranks):
        feed = open_feed(folder, data | {"prefetch": False}, BatchShare(BATCH, ranks=ranks, rank=rank))
        before = psutil.Process().io_counters().read_chars
        sum(our_epoch(feed))
        total += psutil.Process().io_counters().read_chars - before
    return total / sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def print_bytes_and_speed(scratch: Path, rounds: int) -> None:
    weather = {
        f"windows, {kind}, chunks of {chunk}": write_weather(scratch / f"{kind}{chunk}", kind, 4, 1500, chunk)
        for kind, chunk in (("Zarr", 1), ("Zarr", 24), ("NetCDF", 1), ("NetCDF", 24))
    }
    volumes = {
        f"patches of 64, {kind}, chunks of {chunk}": write_volumes(
            scratch / f"v{kind}{chunk}", kind, 8, 256, chunk
        )
        for kind, chunk in (("Zarr", 32), ("HDF5", 32), ("HDF5", 128))
    }
    cases = [(name, folder, WINDOWS) for name, folder in weather.items()]
    cases += [(name, folder, PATCHES) for name, folder in volumes.items()]
    counts = (1, 2, 4)
    factors = [
        [name, *(f"{read_factor(folder, data, ranks):.2f}" for ranks in counts)]
        for name, folder, data in cases
    ]

    races = []
    for name, folder in weather.items():
        with warnings.catch_warnings(action="ignore"):
            stores = [xr.open_dataset(path, cache=False) for path in sorted(folder.iterdir())]
        races.append(
            race(
                name,
                partial(our_epoch, open_feed(folder, WINDOWS)),
                partial(xarray_epoch, stores),
                rounds,
            )
        )
    print_table(["bytes read / needed, on ranks", *map(str, counts)], factors)
    print_table(["samples/s", "hvdtrain", "xarray loop", "ratio"], races)


def print_crop_speed(scratch: Path, rounds: int) -> None:
    photos = write_photos(scratch / "photos", 6000)
    peer = tf_data_crops(photos)
    row = race(f"JPEG, {CROP} x {CROP} crops", partial(our_epoch, open_feed(photos, CROPS)), peer, rounds)
    print_table(["samples/s", "hvdtrain", "tf.data", "ratio"], [row])


def print_memory(scratch: Path, rounds: int) -> None:
    writers: dict[str, tuple[Callable[[Path, int], Path], dict[str, Any]]] = {
        "windows, 390 MB": (
            lambda folder, times: write_weather(folder, "Zarr", 4 * times, 1500, 24),
            WINDOWS,
        ),
        "patches, 400 MB": (lambda folder, times: write_volumes(folder, "HDF5", 8 * times, 256, 32), PATCHES),
    }
    rows = []
    for name, (write, data) in writers.items():
        folders = [write(scratch / f"{name} {times}", times) for times in (1, 10)]
        settings = json.dumps(data | {"normalize": True})
        peaks = [run_program([], "benchmarks.views", ["peak", str(folder), settings]) for folder in folders]
        rows.append([name, *(f"{peak:,.0f}" for peak in peaks)])
    print_table(["peak MB in three epochs", "the data", "ten times the data"], rows)


def write_peak(output: str, folder: str, settings: str) -> None:
    feed = open_feed(Path(folder), json.loads(settings))
    feed.start(0, 0)
    for _ in range(3 * feed.steps_per_epoch):
        list(feed.next_step().micro_batches)
    Path(output).write_text(json.dumps(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024))


def main() -> None:
    parts = {"reading": print_bytes_and_speed, "crops": print_crop_speed, "memory": print_memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--folder", help="on the storage to measure; needs 10 GB")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    for name in [options.only] if options.only else parts:
        with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
            os.environ["HVDTRAIN_CACHE"] = scratch
            parts[name](Path(scratch), options.rounds)


if __name__ == "__main__":
    keep_freed_memory()  # As in training. The peers share this process, and so the gain.
    if sys.argv[2:3] == ["peak"]:
        write_peak(sys.argv[1], *sys.argv[3:])
    else:
        main()
