"""Data in which any sample can be read by its number, so that each rank reads its own alone."""

import math
from abc import abstractmethod
from collections.abc import Callable, Generator, Iterable
from functools import partial
from typing import TypeVar

import numpy as np

from hvdtrain.data.feeding.feed import MicroBatch
from hvdtrain.errors import InputError
from hvdtrain.fitting.batch import KERAS_BATCH_SIZE, Batch, BatchLayout, Leaves
from hvdtrain.fitting.division import Division
from hvdtrain.fitting.inputs.base import Input, Share, Span, read_ahead
from hvdtrain.fitting.inputs.reading import Reading

T = TypeVar("T")


class BySample(Input):
    length: int
    is_slow = True  # If so, reading ahead on a thread pays.

    def __init__(self, samples: int, reading: Reading) -> None:
        if samples == 0:
            raise InputError(f"{reading.key} holds no samples.")
        self._samples = samples
        self.reading = reading
        usual = math.ceil(samples / reading.steps) if reading.steps else KERAS_BATCH_SIZE
        self.batch_size = min(reading.batch_size or usual, samples)
        self.length = math.ceil(samples / self.batch_size)
        self.layout = BatchLayout(self._batch(np.arange(self.batch_size), 0), reading.key)

    @abstractmethod
    def _batch(self, samples: np.ndarray, pass_number: int) -> Batch: ...

    def _leaves(self, samples: np.ndarray, pass_number: int) -> Leaves:
        return self.layout.leaves(self._batch(samples, pass_number))

    def _order(self, span: Span) -> np.ndarray:
        if self.reading.shuffle is True:
            return self.reading.seeded_order(self._samples, span.number)
        return np.arange(self._samples)

    def _results(self, jobs: Iterable[Callable[[], T]]) -> Generator[T, None, None]:
        if not (self.is_slow and self.reading.data.prefetch):
            yield from (job() for job in jobs)
        else:
            yield from read_ahead(jobs)

    def shares(self, span: Span, division: Division) -> Generator[Share, None, None]:
        order, size, rank = self._order(span), self.batch_size, self.reading.cluster.rank
        pass_number = span.number if self.reading.is_training else 0  # Each validation sees the same samples.

        def read(step: int) -> Share:
            batch = order[step * size : (step + 1) * size]
            micro_batches = []
            for piece in division.pieces(len(batch), rank):
                leaves = self._leaves(batch[piece.start : piece.stop], pass_number)
                micro_batches.append(MicroBatch(self.layout.rows(leaves), piece.start))
            return Share(len(batch), micro_batches, ends_pass=step == self.length - 1)

        return self._results(partial(read, step) for step in range(span.first, span.stop(self.length)))
