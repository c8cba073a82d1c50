"""How a batch enters a compiled function: as one tensor for each field, in a fixed order."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from hvdtrain.data.loader import Loader
from hvdtrain.data.selection import nest
from hvdtrain.data.source import Field, Rows
from hvdtrain.engine.task import Task


@dataclass(frozen=True)
class BatchSignature:
    fields: Mapping[str, Field]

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
