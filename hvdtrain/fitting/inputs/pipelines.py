"""Pipelines of global batches. Rank 0 alone reads, and sends each rank its share.

So it does not matter how the other ranks' copies would shuffle, or where they would end.
"""

from collections.abc import Generator
from contextlib import closing

import numpy as np

from hvdtrain.data.feeding.feed import MicroBatch
from hvdtrain.errors import InputError
from hvdtrain.fitting.batch import BatchLayout, samples_of, standardized
from hvdtrain.fitting.division import Division
from hvdtrain.fitting.inputs.base import Input, Share, Span, quick_digests
from hvdtrain.fitting.inputs.comparison import require_same_samples
from hvdtrain.fitting.inputs.readers import Reader
from hvdtrain.fitting.inputs.reading import Reading
from hvdtrain.fitting.inputs.scattering import scattered
from hvdtrain.fitting.inputs.stream_readers import DatasetReader, StreamReader


def batches_described(data: Input) -> str:
    if data.length is None:
        return f"{'endless ' if data.is_endless else ''}batches of {data.layout}"
    return f"{data.length:,} batches of {data.layout}"


class FromReader(Input):
    def __init__(self, reader: Reader, reading: Reading) -> None:
        empty = [
            rank for rank, is_empty in enumerate(reading.cluster.gather(reader.first is None)) if is_empty
        ]
        if empty:
            where = f" on rank {empty[0]}" if reading.cluster.size > 1 else ""
            raise InputError(f"{reading.key} gives no batches{where}.")
        self.reader = reader
        self.reading = reading
        self._cluster = reading.cluster
        self.layout = BatchLayout(reader.first, reading.key)
        self.is_endless = reader.is_endless
        self.can_restart = reader.can_restart
        self.is_replayed = isinstance(reader, StreamReader)
        self.runs_users_code = not isinstance(reader, DatasetReader)
        self.has_fixed_shapes = reader.has_fixed_shapes

    def reseed(self, seed: int) -> None:
        super().reseed(seed)
        self.reader.reading = self.reading

    def end_epoch(self, span: Span) -> None:
        self.reader.end_epoch(span)

    def end_fit(self, span: Span) -> None:
        self.reader.end_fit(span)


class PipelineInput(FromReader):
    def __init__(self, reader: Reader, reading: Reading) -> None:
        super().__init__(reader, reading)
        self.length = reader.length
        reading.require_same_on_all_ranks(self.describe())
        require_same_samples(reader, self.layout, reading)
        self._adopt_first_batch_of_rank_0()
        if self._cluster.rank != 0:
            reader.stand_by()
        self.batch_size = samples_of(self.layout.example)
        reading.warn_of_unused_batch_size(self.batch_size)

    def _adopt_first_batch_of_rank_0(self) -> None:
        """Gives all ranks rank 0's first batch, since its shapes decide how each of them traces the step."""
        layout = self.layout
        first = [MicroBatch(layout.rows(layout.example), 0)]
        _, (received,) = scattered(
            self._cluster, self.layout, [], [first] * self._cluster.size if self._cluster.rank == 0 else []
        )
        self.layout = BatchLayout(
            standardized(layout.as_batch(list(received.rows.values()))), self.reading.key
        )

    def describe(self) -> str:
        return batches_described(self)

    def shares(self, span: Span, division: Division) -> Generator[Share, None, None]:
        self.reader.begin_epoch(span)
        while self._cluster.rank != 0:
            (samples, ends_pass), own = scattered(self._cluster, self.layout, [0, 0], [])
            if samples < 0:
                return
            yield Share(samples, own, bool(ends_pass))
        with closing(self.reader.read(span)) as batches:
            for batch, ends_pass in batches:
                leaves = self.layout.leaves(batch)
                samples = samples_of(leaves)
                if samples == 0:
                    raise InputError(
                        f"{self.reading.key} has a batch without samples. Is its length too great?"
                    )
                ranks = range(self._cluster.size)
                by_rank = [self.micro_batches(leaves, division.pieces(samples, rank)) for rank in ranks]
                _, own = scattered(self._cluster, self.layout, [samples, ends_pass], by_rank)
                yield Share(samples, own, ends_pass, quick_digests(leaves))
        scattered(self._cluster, self.layout, [-1, 0], [[]] * self._cluster.size)


class ShardedInput(FromReader):
    """Each rank reads a pipeline of its own. A step takes a batch from every rank that still has one."""

    def __init__(self, reader: Reader, reading: Reading) -> None:
        super().__init__(reader, reading)
        cluster = self._cluster
        if len(kinds := set(cluster.gather(str(self.layout)))) > 1:
            raise InputError(
                f"{reading.key}: the ranks' parts give unlike batches: {' and '.join(sorted(kinds))}."
            )
        self.parts = cluster.size
        lengths = cluster.gather(reader.length)
        self.length = None if None in lengths else max(lengths)
        self.is_endless = any(cluster.gather(reader.is_endless))
        self._first_sizes = cluster.gather(samples_of(self.layout.example))
        self.batch_size = sum(self._first_sizes)

    def describe(self) -> str:
        return f"each rank's own batches of {self.layout}"

    def _pieces(self, samples: int, division: Division) -> list[range]:
        size = division.share.micro_batch_size or samples
        return [range(start, min(start + size, samples)) for start in range(0, samples, size)]

    def example_share(self, division: Division, rank: int) -> Share:
        pieces = self._pieces(self._first_sizes[rank], division)
        own = self.micro_batches(self.layout.example, pieces, sum(self._first_sizes[:rank]))
        return Share(self.batch_size, own, ends_pass=False)

    def shares(self, span: Span, division: Division) -> Generator[Share, None, None]:
        cluster = self._cluster
        self.reader.begin_epoch(span)
        with closing(self.reader.read(span)) as batches:
            while True:
                batch, ends_pass = next(batches, (None, True))
                leaves = [] if batch is None else self.layout.leaves(batch)
                # The counts are each rank's samples, and then the number of ranks that have more.
                counts = np.zeros(cluster.size + 1)
                counts[[cluster.rank, -1]] = samples_of(leaves) if leaves else 0, not ends_pass
                *samples, going_on = map(int, cluster.sum(counts))
                if not any(samples):
                    return
                own = samples[cluster.rank]
                pieces = self._pieces(own, division) if own else []
                micro_batches = self.micro_batches(leaves, pieces, sum(samples[: cluster.rank]))
                # A checkpoint holds rank 0's digests, which say nothing of the others' batches.
                digests = quick_digests(leaves) if cluster.rank == 0 else None
                yield Share(sum(samples), micro_batches, not going_on, digests)
