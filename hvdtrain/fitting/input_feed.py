"""An Input's passes, cut into epochs as Keras cuts them."""

import warnings
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from hvdtrain.cluster.devices import own_gpu
from hvdtrain.data.feeding.feed import Feed, MicroBatch, StepData
from hvdtrain.data.progress import Progress
from hvdtrain.errors import InputError
from hvdtrain.fitting.division import Division
from hvdtrain.fitting.inputs.base import Input, Share, Span
from hvdtrain.fitting.inputs.own_files import FileInput
from hvdtrain.formats.source import Field, Rows
from hvdtrain.train.step.batch_signature import BatchSignature
from hvdtrain.train.step.gpu import on_their_way


class _Arriving(NamedTuple):
    share: Share
    micro_batches: Iterator[MicroBatch]


class EpochFeed(Feed):
    """Feeds an Input's batches in epochs.

    With `steps`, a pass goes on from epoch to epoch. An epoch always ends where the pass does.
    """

    def __init__(self, data: Input, division: Division, steps: int | None, rank: int) -> None:
        self.data = data
        # If a reader is set, the batches come from it instead of from `data`.
        self.reader: Callable[[Span], Generator[Share, None, None]] | None = None
        self._steps = steps
        self._rank = rank
        self._done = 0  # It counts the steps of the epoch under way.
        self._shares: Generator[Share, None, None] | None = None
        self._device: str | None = None  # Batches are copied ahead to this GPU.
        self._ahead: _Arriving | Exception | None = None
        # It says where that epoch began, and has the last batch's digests and the last whole pass's length.
        self._place: dict[str, Any] = {"epoch": 0, "pass": 0, "first": 0, "digests": None, "length": None}
        self.divide(division)

    def divide(self, division: Division) -> None:
        """Sets how batches are divided among the ranks. That may be changed until the first step."""
        self.division = division
        self.share = division.share_for_step
        if self.data.parts > 1 and self.share.micro_batch_size:  # Any rank may then have several pieces.
            self.share = replace(self.share, ranks=1, rank=0)

    @property
    def fields(self) -> Mapping[str, Field]:
        return {}

    @property
    def known_length(self) -> int | None:
        length = self.data.length or self._place["length"]
        return min(self._steps, length) if self._steps and length else self._steps or length

    @property
    def knows_length(self) -> bool:  # type: ignore[override]
        return self.known_length is not None

    @property
    def steps_per_epoch(self) -> int:
        return max(self.known_length or 0, self._done + 1)

    def example(self, size: int) -> Rows:
        layout = self.data.layout
        return layout.rows(layout.cut(layout.example, range(size)))

    def example_step(self, samples: int) -> StepData:
        """Returns this rank's part of the first batch, which has the usual size, whatever `samples` is."""
        share = self.data.example_share(self.division, self._rank)
        return StepData(share.samples, iter(share.micro_batches))

    def take_over(self, progress: Progress, places: dict[str, Any]) -> None:
        place = self._place = places.setdefault("train", self._place)
        if place.setdefault("parts", self.data.parts) != self.data.parts:
            if self._rank == 0 and (progress.epoch_step or place["first"]):
                warnings.warn("The data has another number of parts, so its pass starts again.", stacklevel=1)
            progress.epoch_step = 0
            place.update(parts=self.data.parts, first=0, length=None)
        if progress.epoch_step == 0 and place["first"] == 0:
            place["digests"] = None
        # The data may have shrunk since the checkpoint.
        if self.data.length and place["first"] + progress.epoch_step >= self.data.length:
            progress.epoch_step = place["first"] = 0

    def start(self, epoch: int, epoch_step: int) -> None:
        self._done = epoch_step

    def _span(self) -> Span:
        place = self._place
        limit = self._steps - self._done if self._steps else None
        digests = place["digests"] if self._rank == 0 else None
        return Span(
            place["epoch"],
            place["pass"],
            place["first"] + self._done,
            limit,
            digests,
            place.get("has_own_order", False),
        )

    def shares(self, span: Span) -> Generator[Share, None, None]:
        """Yields this rank's part of each batch."""
        return self.reader(span) if self.reader else self.data.shares(span, self.division)

    @property
    def slow_reading(self) -> str | None:
        if self.data.slow_reading and self.share.ranks > 1:
            return self.data.slow_reading
        if isinstance(self.data, FileInput):
            return None
        return "Make the code that reads x faster, or give it more cores."

    def copy_ahead(self, signature: BatchSignature) -> None:
        """On a GPU, each batch is read one step early from now on, and copied during that step."""
        if signature.is_dense and signature.has_fixed_shapes:
            self._device = own_gpu()

    @property
    def has_read_ahead(self) -> bool:
        return isinstance(self._ahead, _Arriving)

    def arriving(self, micro_batches: Sequence[MicroBatch]) -> Iterator[MicroBatch]:
        return on_their_way(self._device, micro_batches) if self._device else iter(micro_batches)

    def _read(self) -> _Arriving:
        if self._shares is None:
            self._shares = self.shares(self._span())
        share = next(self._shares, None)
        if share is None:
            raise InputError(
                f"x gives no more batches, after {self._done:,} in this epoch. It must give all of them "
                "again for each epoch, and after a resume."
            )
        return _Arriving(share, self.arriving(share.micro_batches))

    def _read_ahead(self) -> None:
        try:
            self._ahead = self._read()
        except Exception as error:
            if self.data.reading.cluster.size > 1:  # The other ranks may be waiting for this one's batch.
                raise
            self._ahead = error  # The step before it is still to be taken.

    def next_step(self) -> StepData:
        ahead, self._ahead = self._ahead, None
        if isinstance(ahead, Exception):
            raise ahead
        share, micro_batches = ahead or self._read()
        self._done += 1
        self._place["digests"] = share.digests
        ends_epoch = share.ends_pass or self._done == self._steps
        ends_data = share.ends_pass and not self.data.can_restart
        if ends_epoch:
            self._end_epoch(share.ends_pass and not ends_data)
        elif self._device and self.data.reading.data.prefetch:
            self._read_ahead()
        return StepData(share.samples, micro_batches, ends_epoch, ends_data)

    def _end_epoch(self, ends_pass: bool) -> None:
        place = self._place
        self._stop_reading()
        self.data.end_epoch(self._span())
        if ends_pass and self._steps and self._done < self._steps and self._rank == 0:
            warnings.warn(
                f"x runs out before steps_per_epoch={self._steps} is reached. As in Keras, such an epoch "
                "ends there, and the next starts the data again.",
                stacklevel=1,
            )
        place["epoch"] += 1
        place["first"] += self._done
        if ends_pass:
            place |= {"length": place["first"], "pass": place["pass"] + 1, "first": 0}
        self._done = 0

    def end_fit(self) -> None:
        self.data.end_fit(self._span())

    def _stop_reading(self) -> None:
        if self._shares is not None:
            self._shares.close()
        self._shares = self._ahead = None

    def close(self) -> None:
        self._stop_reading()
        self.data.close()
