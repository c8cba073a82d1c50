"""What one rank reads, and in which pieces, for training and for a pass over a data set."""

import itertools
from collections.abc import Iterator

import numpy as np

from hvdtrain.config.units import format_size
from hvdtrain.data.feed import Feed, MicroBatch, StepData
from hvdtrain.data.loader import Batches, Loader
from hvdtrain.data.order import ABSENT, Order, block_samples, round_samples
from hvdtrain.data.shares import BatchShare
from hvdtrain.data.source import Field, Rows
from hvdtrain.errors import InputError
from hvdtrain.system.ranks import even_part

_Request = tuple[int, np.ndarray, list[int]]
# Shares of data.memory. What is left is for the reads under way.
_TRAIN_SHARE, _PASS_SHARE = 0.75, 0.08
_PASS_READ_BYTES = 16 << 20


class TrainFeed(Feed):
    """A data set in the order of `data/order.py`."""

    def __init__(self, loader: Loader, batch_share: BatchShare) -> None:
        self.loader, self.share = loader, batch_share
        dataset, config = loader.dataset, loader.config
        layout = (len(dataset), dataset.sample_bytes, config.window)
        edges = dataset.block_edges(block_samples(*layout))
        round_steps = -(-round_samples(*layout) // batch_share.batch_size)
        # Blocks of one sample are already a full shuffle, and need no window.
        self._needs_window = len(edges) <= len(dataset)
        self.order = Order(
            edges,
            batch_share.batch_size,
            round_steps if self._needs_window else 1,
            loader.seed,
            config.shuffle,
        )
        self.budget = int(config.memory * _TRAIN_SHARE)

    @property
    def read_together(self) -> int:
        """The most samples that a rank reads in one go."""
        if not self._needs_window:
            return self.share.largest_piece
        per_step = max(-(-self.share.batch_size // self.share.ranks), self.share.largest_piece)
        return min(self.order.round_steps * per_step, self.order.samples)

    @property
    def read_factor(self) -> float:
        """About how many times each byte is read per epoch, over all ranks, because chunks get cut."""
        parts = self.loader.dataset.parts
        chunk = max(part.span(0)[1] for part in parts[:: 1 + len(parts) // 100])
        run = self.read_together if self.order.shuffle else self.read_together / self.share.ranks
        return 1 + (chunk - 1) / max(run, 1)

    def require_room(self) -> None:
        needed = self.read_together * self.loader.dataset.sample_bytes
        if needed > self.budget:
            smaller = "data.window" if self.order.round_steps > 1 else "micro_batch_size"
            raise InputError(
                f"data.memory: a rank reads {format_size(needed)} at a time, which does not fit in "
                f"{format_size(self.loader.config.memory)}. Raise data.memory to "
                f"{format_size(2.1 * needed / _TRAIN_SHARE).replace(' ', '')}, or lower {smaller}."
            )

    def _requests(self, epoch: int, epoch_step: int) -> Iterator[_Request]:
        order = self.order
        while self.share.slots:
            index, done = divmod(epoch_step, order.round_steps)
            planned = order.round(epoch, index, self.share.slots)[done:]
            steps = range(epoch_step, epoch_step + len(planned))
            sizes = [len(piece) for step in steps for piece in self.share.pieces(order.batch_length(step))]
            samples = planned[planned != ABSENT]
            if self._needs_window and sizes:
                yield epoch, samples, sizes
            elif sizes:
                yield from (
                    (epoch, piece, [len(piece)])
                    for piece in np.split(samples, np.cumsum(sizes[:-1], dtype=int))
                )
            elif steps.start == 0:
                return  # The data is so small that this rank never has a sample.
            epoch, epoch_step = (epoch + 1, 0) if steps.stop == order.steps_per_epoch else (epoch, steps.stop)

    def batches(self, epoch: int, epoch_step: int) -> Batches:
        """This rank's micro-batches from that step on, across epoch ends."""
        return self.loader.stream(self._requests(epoch, epoch_step), self.budget)

    @property
    def fields(self) -> dict[str, Field]:
        return self.loader.fields

    @property
    def steps_per_epoch(self) -> int:
        return self.order.steps_per_epoch

    def example(self, size: int) -> Rows:
        return self.loader.read(np.arange(size) % len(self.loader.dataset))

    def start(self, epoch: int, epoch_step: int) -> None:
        self._batches = self.batches(epoch, epoch_step)
        self._epoch_step = epoch_step

    def next_step(self) -> StepData:
        samples = self.order.batch_length(self._epoch_step)
        self._epoch_step = (self._epoch_step + 1) % self.steps_per_epoch
        pieces = self.share.pieces(samples)
        return StepData(samples, (MicroBatch(next(self._batches), piece.start) for piece in pieces))

    def close(self) -> None:
        self._batches.close()


class PassFeed:
    """One rank's part of passes over a data set in stored order, in batches of `size`."""

    def __init__(self, loader: Loader, size: int, ranks: int, rank: int) -> None:
        self.loader, self.size, self.ranks, self.rank = loader, size, ranks, rank
        self._budget = int(loader.config.memory * _PASS_SHARE)
        dataset = loader.dataset
        # Several chunks at a time, or the chunks at the ends of a read would count.
        wanted = max(_PASS_READ_BYTES, 16 * dataset.parts[0].span(0)[1] * dataset.sample_bytes)
        self.batches_per_read = max(1, min(wanted, self._budget // 2) // max(size * dataset.sample_bytes, 1))
        self.total_batches = -(-len(dataset) // size)

    def _request(self, batches: range) -> _Request:
        samples = np.arange(
            batches.start * self.size, min(batches.stop * self.size, len(self.loader.dataset))
        )
        return (
            0,
            samples,
            [min(self.size, len(samples) - start) for start in range(0, len(samples), self.size)],
        )

    def _reads(self, batches: range) -> list[range]:
        step = self.batches_per_read
        return [batches[start : start + step] for start in range(0, len(batches), step)]

    def repeat_share(self) -> tuple[Batches, int]:
        """This rank's contiguous share, pass after pass, and the number of batches in a pass."""
        own = even_part(self.total_batches, self.ranks, self.rank)
        requests = map(self._request, itertools.cycle(self._reads(own)))
        return self.loader.stream(requests, self._budget), len(own)

    def in_turns(self) -> tuple[Batches, list[int]]:
        """One pass, dealt out to the ranks in turn to keep its order, and this rank's batches per turn."""
        everything = range(self.total_batches)
        per_turn = min(self.batches_per_read, 16, -(-self.total_batches // self.ranks))
        own = [
            everything[start + self.rank * per_turn :][:per_turn]
            for start in range(0, self.total_batches, per_turn * self.ranks)
        ]
        requests = (self._request(batches) for batches in own if batches)
        return self.loader.stream(requests, self._budget), [len(batches) for batches in own]
