"""How a batch enters a traced step: as a list of arrays in a fixed order."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from hvdtrain.data.feeding.loader import Loader
from hvdtrain.formats.selection import nest
from hvdtrain.formats.source import Rows
from hvdtrain.train.task import Task

Shape = tuple[int | None, ...]
ShapeKey = tuple[Shape, ...]  # Batches with one key share a trace.


class Slot(NamedTuple):
    """Describes one of the arrays of a batch."""

    name: str
    dtype: np.dtype
    shape: Shape  # This is the usual batch's shape. A size that always varies is None.
    is_per_sample: bool = True
    padding: Any = 0


@dataclass(frozen=True)
class BatchSignature:
    """Describes the arrays of a batch, and which trace a batch of a given shape gets.

    An axis is fixed in a trace where it has its usual size, and open where it has not. So other lengths
    compile little that is new, and a batch's trace does not depend on the batches before it.
    """

    slots: Sequence[Slot]  # The first has a row for each sample.
    as_batch: Callable[[Sequence[tf.Tensor]], Any]
    has_fixed_shapes: bool
    # It joins the arrays of several pieces into one list. It is needed where some are not per sample.
    joined: Callable[[Sequence[Sequence[np.ndarray]]], list[np.ndarray]] | None = None
    is_separable: bool = True  # If not, no piece can be cut from a batch.
    may_open_samples: bool = False  # Whether the step can do without knowing how many there are.

    @property
    def is_dense(self) -> bool:
        return all(slot.is_per_sample for slot in self.slots)

    @property
    def usual_samples(self) -> int:
        return self.slots[0].shape[0] or 0

    def key(self, samples: int | None, shapes: Sequence[Sequence[int | None]] | None = None) -> ShapeKey:
        key = []
        for slot, shape in zip(self.slots, shapes or [slot.shape for slot in self.slots], strict=True):
            fixed = [size if size == usual else None for size, usual in zip(shape, slot.shape, strict=True)]
            key.append((samples, *fixed[1:]) if slot.is_per_sample else tuple(fixed))
        return tuple(key)

    def arrays_in(self, rows: Rows) -> list[Any]:
        return [rows[slot.name] for slot in self.slots]

    def specs(self, key: ShapeKey) -> list[tf.TensorSpec]:
        return [tf.TensorSpec(shape, slot.dtype) for shape, slot in zip(key, self.slots, strict=True)]


def fitted(array: Any, sizes: Sequence[int], padding: Any) -> Any:
    """Returns the array cut or padded to these sizes of a sample."""
    if tuple(array.shape[1:]) == tuple(sizes):
        return array
    array = np.asarray(array)
    made = np.full((len(array), *sizes), b"" if array.dtype == object else padding, array.dtype)
    box = (slice(None), *(slice(min(pair)) for pair in zip(array.shape[1:], sizes, strict=True)))
    made[box] = array[box]
    return made


def padded_end_to_end(parts: Sequence[np.ndarray], padding: Any) -> np.ndarray:
    longest = np.max([part.shape for part in parts], axis=0)[1:]
    return np.concatenate([fitted(part, longest, padding) for part in parts])


def signature_of_fields(loader: Loader, samples: int) -> BatchSignature:
    """Returns the signature for a task, whose batches hold the fields of a data set."""
    padding = loader.padder.values if loader.padder else {}
    slots = [
        Slot(
            name,
            np.dtype(tf.as_dtype(own.dtype).as_numpy_dtype),
            (samples, *own.shape),
            True,
            padding.get(name, 0),
        )
        for name, own in loader.fields.items()
    ]

    def as_batch(arguments: Sequence[tf.Tensor]) -> dict[str, Any]:
        return nest(dict(zip(loader.fields, arguments, strict=True)))

    return BatchSignature(slots, as_batch, not any(own.is_ragged for own in loader.fields.values()))


def guard_with(task: Task, loader: Loader) -> None:
    """Makes the loader refuse any sample that the task cannot take, and name its place in the data."""
    faults_with = getattr(task, "faults_with", lambda batch: ())  # The task of a plain model has it.

    def guard(rows: Rows) -> tuple[int, str] | None:
        batch = nest(rows)
        if bad_sample := task.first_bad_sample(batch):
            return bad_sample
        for fault in faults_with(batch):
            loader.dataset.origin.schema.rules.refuse(fault)
        return None

    loader.guard = guard
