"""Three ways to read one shuffled epoch of HDF5 files, and the files to read."""

import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from hvdtrain.cluster.ranks import Ranks
from hvdtrain.config.data_settings import DataConfig
from hvdtrain.data.feeding.dataset_feeds import TrainFeed
from hvdtrain.data.feeding.loader import Loader
from hvdtrain.data.feeding.shares import BatchShare
from hvdtrain.data.files.from_files import open_files
from hvdtrain.formats.selection import Selection

COSMOFLOW_SHAPE = (128, 128, 128, 12)


def write_files(
    folder: Path, files: int, samples: int, shape: tuple[int, ...], dtype: str, **storage: Any
) -> Path:
    folder.mkdir()
    rng, piece = np.random.default_rng(0), max(1, min(samples, (16 << 20) // math.prod(shape)))
    values = rng.integers(1000, size=(piece, *shape), dtype=np.uint16).astype(dtype)
    for number in range(files):
        with h5py.File(folder / f"{number}.h5", "w") as file:
            x = file.create_dataset("x", (samples, *shape), dtype, **storage)
            for start in range(0, samples, piece):
                x[start : start + piece] = values[: samples - start]
            file["y"] = rng.random((samples, 4), np.float32)
    return folder


def drop_from_page_cache(folder: Path) -> None:
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def open_feed(folder: Path, share: BatchShare, **settings: Any) -> TrainFeed:
    config = DataConfig(**settings)
    dataset = open_files(str(folder), "data.train", Selection(config), Ranks())
    return TrainFeed(Loader(dataset, config, seed=0, training=True), share)


def epoch_of(feed: TrainFeed) -> Iterator[Any]:
    with closing(feed.batches(0, 0)) as batches:
        for step in range(feed.order.steps_per_epoch):
            for _ in feed.share.pieces(feed.order.batch_length(step)):
                yield tuple(next(batches).values())


def hvdtrain_epoch(folder: Path, batch_size: int) -> Iterator[Any]:
    return epoch_of(open_feed(folder, BatchShare(batch_size)))


def h5py_epoch(folder: Path, batch_size: int) -> Iterator[Any]:
    """A synchronous loop over a full shuffle."""
    with ExitStack() as stack:
        files = [stack.enter_context(h5py.File(path, locking=False)) for path in sorted(folder.iterdir())]
        arrays = [(file["x"], file["y"]) for file in files]
        order = np.random.default_rng(0).permutation(len(files) * len(arrays[0][0]))
        for start in range(0, len(order), batch_size):
            places = [divmod(int(sample), len(files)) for sample in order[start : start + batch_size]]
            yield tuple(np.stack([arrays[file][part][row] for row, file in places]) for part in (0, 1))


def tf_data(folder: Path, batch_size: int) -> Any:
    """Native ops on the files' bytes: interleave, shuffle in a buffer of hvdtrain's window, batch, decode."""
    import tensorflow as tf

    paths, auto = [str(path) for path in sorted(folder.iterdir())], tf.data.AUTOTUNE
    with h5py.File(paths[0], locking=False) as file:
        arrays = [
            (file[name].id.get_offset(), file[name].nbytes, file[name].shape, file[name].dtype)
            for name in "xy"
        ]
    size, count = Path(paths[0]).stat().st_size, arrays[0][2][0]

    def records(path: Any) -> Any:
        spans = ((nbytes // count, start, size - start - nbytes) for start, nbytes, *_ in arrays)
        return tf.data.Dataset.zip(
            *(tf.data.FixedLengthRecordDataset(path, *span, buffer_size=1 << 20) for span in spans)
        )

    def decode(*raw: Any) -> Any:
        return tuple(
            tf.reshape(tf.io.decode_raw(part, dtype), [-1, *shape[1:]])
            for part, (*_, shape, dtype) in zip(raw, arrays, strict=True)
        )

    files = tf.data.Dataset.from_tensor_slices(paths).shuffle(len(paths))
    samples = files.interleave(
        records,
        len(paths),
        block_length=max(1, (1 << 16) * count // arrays[0][1]),
        num_parallel_calls=auto,
        deterministic=False,
    )
    window = DataConfig().window * count // arrays[0][1]
    return samples.shuffle(window).batch(batch_size).map(decode, auto).prefetch(auto)
