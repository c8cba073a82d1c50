"""All that a training step knows of where its data comes from."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Protocol

from hvdtrain.data.feeding.shares import BatchShare
from hvdtrain.data.progress import Progress
from hvdtrain.formats.source import Field, Rows


class MicroBatch(NamedTuple):
    rows: Rows
    first_slot: int  # Its place in the global batch.


class StepData(NamedTuple):
    samples: int  # In the global batch. An epoch's last may be short.
    micro_batches: Iterator[MicroBatch]  # This rank's, which may be none. Use them all before the next step.
    ends_epoch: bool = False
    ends_data: bool = False  # No further epoch can be read, as from a generator.


class Batching(Protocol):
    """What must be known of any batches to run a traced function on them."""

    @property
    def share(self) -> BatchShare: ...

    def example(self, size: int) -> Rows: ...


class Feed(ABC):
    """The batches of a run, as one rank gets them."""

    share: BatchShare
    knows_length = True  # If not, `steps_per_epoch` is only the least that there will be.

    @property
    def slow_reading(self) -> str | None:
        """What to tell the user if the run mostly waits for data, where the feed knows better than usual."""
        return None

    @property
    @abstractmethod
    def fields(self) -> Mapping[str, Field]:
        """What a sample holds when it reaches the task."""

    @property
    @abstractmethod
    def steps_per_epoch(self) -> int: ...

    @abstractmethod
    def example(self, size: int) -> Rows:
        """A batch of real values that is not trained on, for trying the step out."""

    def example_step(self, samples: int) -> StepData:
        """Returns this rank's part of such a batch."""
        pieces = self.share.pieces(samples)
        return StepData(samples, (MicroBatch(self.example(len(piece)), piece.start) for piece in pieces))

    def take_over(self, progress: Progress, places: dict[str, Any]) -> None:  # noqa: B027
        """Before `start`. `places` is saved with the run, for a feed whose place `progress` does not tell."""

    @abstractmethod
    def start(self, epoch: int, epoch_step: int) -> None:
        """Begin to read ahead, from that step on."""

    @abstractmethod
    def next_step(self) -> StepData:
        """The data of the next step, across the ends of epochs."""

    @abstractmethod
    def close(self) -> None:
        """Stop reading."""
