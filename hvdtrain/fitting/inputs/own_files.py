"""Our own files and sources, read as a config's `data` is."""

import os
from collections.abc import Generator
from typing import Any, NamedTuple

import keras
import numpy as np

from hvdtrain.config.data_settings import DataConfig
from hvdtrain.data.dataset import Dataset
from hvdtrain.data.feeding.dataset_feeds import TrainFeed
from hvdtrain.data.feeding.feed import MicroBatch
from hvdtrain.data.feeding.loader import Loader
from hvdtrain.errors import InputError
from hvdtrain.fitting.batch import Batch
from hvdtrain.fitting.division import Division
from hvdtrain.fitting.inputs.base import Share, Span
from hvdtrain.fitting.inputs.by_sample import BySample
from hvdtrain.fitting.inputs.reading import Reading
from hvdtrain.formats.selection import nest
from hvdtrain.formats.source import Rows, Source
from hvdtrain.train.resuming.identity import describe_data


def are_files(given: Any) -> bool:
    """Returns whether `given` names files or `Source` objects."""
    items = given if isinstance(given, list) and given else [given]
    return all(isinstance(item, str | os.PathLike | Source) for item in items)


class SplitPlace(NamedTuple):
    """Where a data set was opened from."""

    config: DataConfig
    split: str
    schema: dict[str, Any]


class FileInput(BySample):
    def __init__(self, dataset: Dataset, reading: Reading, place: SplitPlace | None = None) -> None:
        self.place = place
        config = reading.data.model_copy(update={"shuffle": reading.shuffle is True})
        self.loader = Loader(dataset, config, reading.seed, reading.is_training)
        self.has_fixed_shapes = reading.preprocess is None
        self._feed: TrainFeed | None = None
        self._next_place = (0, 0)  # The feed gives this pass and step next.
        super().__init__(len(dataset), reading)
        if not dataset.origin.files:
            reading.require_same_on_all_ranks(self.describe())

    def describe(self) -> str:
        return describe_data(self.loader.dataset)

    def _as_batch(self, rows: Rows) -> Batch:
        sample = nest(rows)
        if "x" not in sample:
            raise InputError(
                f'{self.reading.key}: samples need an "x", but hold {", ".join(rows)}. Set data.x.'
            )
        parts = (sample["x"], sample.get("y"), sample.get("weight"))
        if self.reading.preprocess:
            return self.reading.prepared(self.reading.preprocess(*parts))
        return self.reading.prepared(keras.utils.pack_x_y_sample_weight(*parts))

    def _batch(self, samples: np.ndarray, pass_number: int) -> Batch:
        return self._as_batch(self.loader.read(samples))

    def _feed_at(self, span: Span, division: Division) -> TrainFeed:
        """Returns a feed at the span's start, which is the present feed if that stands there.

        A feed reads ahead across the ends of epochs, in an order that suits chunked files.
        """
        if self._feed is None or self._next_place != (span.number, span.first):
            self.close()
            self._feed = TrainFeed(self.loader, division.share_for_step)
            self._feed.require_room()
            self._feed.start(span.number, span.first)
        return self._feed

    def shares(self, span: Span, division: Division) -> Generator[Share, None, None]:
        if not self.reading.is_training:
            yield from super().shares(span, division)
            return
        is_idle = division.is_whole and self.reading.cluster.rank != 0
        feed = None if is_idle else self._feed_at(span, division)
        for step in range(span.first, span.stop(self.length)):
            micro_batches = [
                MicroBatch(self.layout.rows(self.layout.leaves(self._as_batch(rows))), first_slot)
                for rows, first_slot in (feed.next_step().micro_batches if feed else ())
            ]
            ends_pass = step == self.length - 1
            self._next_place = (span.number + 1, 0) if ends_pass else (span.number, step + 1)
            yield Share(
                min(self.batch_size, self._samples - step * self.batch_size), micro_batches, ends_pass
            )

    def close(self) -> None:
        if self._feed:
            self._feed.close()
        self._feed = None
