"""Loading the compiled kernels, and calling one."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import tensorflow as tf

from hvdtrain.cluster.devices import own_gpu
from hvdtrain.kernels.installing import instruction_set, library_path

OP_TYPE = "HvdtrainKernel"


class OutputSpec(NamedTuple):
    shape: Any  # A list of sizes, some of which may be tensors, or one tensor.
    reuses: int = -1  # The input whose memory it takes if nothing else needs that. They then overlap exactly.
    dtype: tf.DType = tf.float32


@cache
def library() -> Any:
    """The ops, or None if they are not built for this machine, or if it trains on a GPU."""
    name = instruction_set()
    if name is None or not library_path(name).exists() or own_gpu():
        return None
    return tf.load_op_library(str(library_path(name)))


def are_missing() -> bool:
    """Whether they would serve here, if they were built."""
    return bool(instruction_set()) and library() is None and not own_gpu()


def call(
    kernel: str,
    inputs: Sequence[Any],
    outputs: Sequence[OutputSpec],
    integers: Sequence[int] = (),
    reals: Sequence[float] = (),
    name: str | None = None,
) -> list[tf.Tensor]:
    """A pure op without a gradient. In C++ the kernel is `KERNEL(name)`."""
    return library().hvdtrain_kernel(
        inputs=[tf.convert_to_tensor(value) for value in inputs],
        shapes=[_as_sizes(output.shape) for output in outputs],
        kernel=kernel,
        integers=[int(value) for value in integers],
        reals=list(reals),
        reuses=[output.reuses for output in outputs],
        output_types=[output.dtype for output in outputs],
        name=name or kernel,
    )


def sizes_of(tensor: tf.Tensor) -> list[Any]:
    """Numbers where the trace knows them, and otherwise tensors."""
    return [tf.shape(tensor)[axis] if size is None else size for axis, size in enumerate(tensor.shape)]


def _as_sizes(shape: Any) -> tf.Tensor:
    if tf.is_tensor(shape):
        return tf.cast(shape, tf.int64)
    if not any(map(tf.is_tensor, shape)):
        return tf.constant(list(shape), tf.int64)
    return tf.stack([tf.cast(size, tf.int64) for size in shape])
