"""`CSVLogger` across a resume: it would start its file again, or repeat the epochs since the checkpoint."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import keras


def size_of(logger: keras.callbacks.CSVLogger) -> int:
    path = Path(logger.filename)
    return path.stat().st_size if path.is_file() else 0


def _cut_back(logger: keras.callbacks.CSVLogger, size: int, next_epoch: int) -> None:
    """Only if all that follows is rows of the epochs that will now be trained again."""
    if size_of(logger) <= size:
        return
    with Path(logger.filename).open("r+b") as file:
        file.seek(size)
        firsts = [line.partition(logger.sep.encode())[0] for line in file.read().splitlines()]
        epochs = [first for first in firsts if first != b"epoch"]
        if epochs == [b"%d" % (next_epoch + index) for index in range(len(epochs))]:
            file.truncate(size)


@contextmanager
def going_on(logger: keras.callbacks.CSVLogger, size: int, next_epoch: int) -> Iterator[None]:
    """Around its `on_train_begin`. `size` is its file's at the checkpoint."""
    _cut_back(logger, size, next_epoch)
    appends = logger.append
    logger.append = True
    try:
        yield
    finally:
        logger.append = appends
