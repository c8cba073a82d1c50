"""How a batch enters a compiled function: as one tensor for each field, in a fixed order."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import tensorflow as tf

from hvdtrain.data.feeding.loader import Loader
from hvdtrain.formats.selection import nest
from hvdtrain.formats.source import Field, Rows
from hvdtrain.train.task import Task


class Signature(Protocol):
    """The first argument has a row for each sample."""

    def as_arguments(self, rows: Rows) -> list[np.ndarray]: ...

    def shape_key(self, arguments: Sequence[np.ndarray]) -> Any:
        """Batches with one key share a trace."""

    def usual_key(self, size: int) -> Any:
        """Of so many samples that are shaped like the first ones."""

    def specs(self, key: Any, /) -> list[tf.TensorSpec]: ...

    def as_batch(self, arguments: Sequence[tf.Tensor]) -> Any: ...


def samples_in(arguments: Sequence[tf.Tensor]) -> Any:
    """A number where the trace knows it, and otherwise a tensor."""
    known = arguments[0].shape[0]
    return tf.shape(arguments[0])[0] if known is None else known


@dataclass(frozen=True)
class BatchSignature:
    """A size that varies stays open in the trace, so padding to other lengths compiles nothing new."""

    fields: Mapping[str, Field]

    def shape_key(self, arguments: Sequence[np.ndarray]) -> int:
        return len(arguments[0])

    def usual_key(self, size: int) -> int:
        return size

    def specs(self, size: int | None) -> list[tf.TensorSpec]:
        return [tf.TensorSpec((size, *field.shape), field.dtype) for field in self.fields.values()]

    def as_arguments(self, rows: Rows) -> list[np.ndarray]:
        return [rows[key] for key in self.fields]

    def as_batch(self, arguments: Sequence[tf.Tensor]) -> dict[str, Any]:
        """In the arrangement that a task sees."""
        return nest(dict(zip(self.fields, arguments, strict=True)))


def guard_with(task: Task, loader: Loader) -> None:
    """From now on, a sample that the task cannot take is refused with its place in the data."""
    loader.guard = lambda rows: task.first_bad_sample(nest(rows))
