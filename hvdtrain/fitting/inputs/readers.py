"""One process's reading of a pipeline, which gives whole batches."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable

import numpy as np
import tensorflow as tf

from hvdtrain.fitting.batch import Batch
from hvdtrain.fitting.inputs.base import Span
from hvdtrain.fitting.inputs.reading import Reading


class Reader(ABC):
    reading: Reading
    first: Batch  # It is None if the data has no batches.
    length: int | None = None
    is_endless = False
    can_restart = True
    has_fixed_shapes = False

    @abstractmethod
    def read(self, span: Span) -> Generator[tuple[Batch, bool], None, None]:
        """Yields each batch of the span, and whether it ends the pass."""

    @abstractmethod
    def extra_pass(self) -> Iterable[Batch]:
        """Returns the batches of a further pass, which serves only to look at the data."""

    def stand_by(self) -> None:  # noqa: B027
        """Tells the reader that this rank will not read."""

    def begin_epoch(self, span: Span) -> None:  # noqa: B027
        """Is called on every rank, whether it reads or not, as are `end_epoch` and `end_fit`."""

    def end_epoch(self, span: Span) -> None: ...  # noqa: B027

    def end_fit(self, span: Span) -> None: ...  # noqa: B027


def own_copy(batch: Batch) -> Batch:
    """Copies the batch's arrays, since the user's code may fill them again while the batch waits."""
    return tf.nest.map_structure(lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf, batch)
