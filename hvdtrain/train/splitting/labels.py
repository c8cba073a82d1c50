"""How a tensor of the whole batch's step lies on the pieces into which the batch is cut."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple, TypeVar

import tensorflow as tf

from hvdtrain.train.splitting.graph import Sizes

T = TypeVar("T")


class Holding(Enum):
    WHOLE = "every piece has all of it"
    PARTIAL = "it is the sum of what the pieces have"
    OWN = "each piece has its own, such as the mean of its samples; together they stand for their average"


WHOLE, PARTIAL, OWN = Holding


@dataclass(frozen=True)
class Split:
    """The label of a tensor that is split along `axis`.

    That axis holds `groups` groups, and each group has an equal stretch for every sample in turn.

    Two views of a batch that were put end to end are two groups. A piece holds its stretch of each group.
    """

    axis: int = 0
    groups: int = 1


Label = Holding | Split


class Piece(NamedTuple):
    """The samples that one run of the split ops takes. A batch that is not cut counts as one sample."""

    samples: int  # It counts the samples of the whole batch.
    size: int
    start: Any  # It is a tensor, so that all pieces of one size share a compiled function.
    counts: bool = True  # A rank without samples makes some up, since it must join every exchange.

    def share_of(self, size: Any) -> Any:
        """Returns how much the piece holds of an axis that is split."""
        return size // self.samples * self.size

    def sizes(self, shape: Sizes | None, label: Label) -> Sizes | None:
        if shape is None or not isinstance(label, Split) or shape[label.axis] is None:
            return shape
        return (*shape[: label.axis], self.share_of(shape[label.axis]), *shape[label.axis + 1 :])


Emit = Callable[..., Sequence[tf.Tensor]]  # It takes the piece, and then the op's inputs.


@dataclass(frozen=True)
class ShapeOf:
    """An input that holds the whole batch's shape of a split tensor. The op gets the piece's instead."""

    split: Split


class Way(NamedTuple):
    """One way to run an op on a piece: what it needs, and what it then gives."""

    inputs: Sequence[Label | ShapeOf]
    outputs: Sequence[Label]
    emit: Emit | None = None  # By default, the op runs as it is.
    # If `emit` leaves one value for each sample, this takes those of all samples and finishes the op.
    finish: Callable[..., Sequence[tf.Tensor]] | None = None


class Anchor(NamedTuple):
    """The question that a rule answers: can the op run with this input or output split in this way?"""

    is_output: bool
    place: int
    split: Split
    samples: int  # It counts the samples of the whole batch.

    @property
    def stretches(self) -> int:
        """Returns the number of stretches along the split axis, whose size is a multiple of that."""
        return self.samples * self.split.groups

    def pick(self, of_inputs: Sequence[T], of_outputs: Sequence[T]) -> T:
        """Returns the entry that belongs to the anchor's input or output."""
        return (of_outputs if self.is_output else of_inputs)[self.place]
