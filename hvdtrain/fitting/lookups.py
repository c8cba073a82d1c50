"""Which embeddings' gradients reach the optimizer as rows, one for each lookup.

Keras on TensorFlow does not add up the rows of an id that a batch holds several times: Adam and its like
square each one. To give its result, the rows of all ranks are put end to end instead of being summed.
"""

import math
import warnings
from typing import Any

import tensorflow as tf

_SHAPE_OPS = ("Shape", "ShapeN", "Size", "Rank")
_BYTES_ALWAYS_SENT = 64 << 20


def _looked_up(gradient: tf.IndexedSlices) -> list[tf.Tensor]:
    """The ids, in the shapes that the model gave them."""
    flat = gradient.indices
    parts = flat.op.inputs[:-1] if flat.op.type == "ConcatV2" else [flat]
    return [part.op.inputs[0] if part.op.type == "Reshape" else part for part in parts]


def _follows_the_samples(ids: tf.Tensor) -> bool:
    """Positions do not: they are looked up once for the batch, and their gradient is already its sum."""
    if (ids.shape.rank or 0) > 1 and ids.shape[0] != 1:
        return True
    seen, waiting = set(), [ids.op]
    while waiting:
        op = waiting.pop()
        if op.type == "Placeholder" and op.outputs[0].dtype != tf.resource:
            return True
        if op not in seen and op.type not in _SHAPE_OPS:
            seen.add(op)
            waiting += [tensor.op for tensor in op.inputs]
    return False


def goes_by_rows(gradient: Any, weight: Any, pieces: float, warns: bool) -> bool:
    """For a gradient in a trace, of which `pieces` make a global batch."""
    if not isinstance(gradient, tf.IndexedSlices):
        return False
    lookups = _looked_up(gradient)
    if not any(map(_follows_the_samples, lookups)):
        return False
    rows = round(pieces * sum(ids.shape.num_elements() or 0 for ids in lookups))
    if rows <= 2 * weight.shape[0] or 4 * rows * math.prod(weight.shape[1:]) <= _BYTES_ALWAYS_SENT:
        return True
    if warns:
        warnings.warn(
            f"A batch looks up {rows:,} rows of {getattr(weight, 'path', weight.name)}, too many to send "
            "one by one, so those of an id are added up first, as for a dense gradient. On TensorFlow, "
            "Keras's adaptive optimizers square each lookup by itself.",
            stacklevel=1,
        )
    return False
