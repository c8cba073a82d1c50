"""A script's own ways to choose devices. Each rank has its GPU and its cores before the script starts."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import tensorflow as tf

from hvdtrain.upstream.patching import replaced, wrapped

_SETTERS = [
    (tf.config, "set_visible_devices"),
    (tf.config.experimental, "set_visible_devices"),
    (tf.config.experimental, "set_memory_growth"),
    (tf.config.threading, "set_intra_op_parallelism_threads"),
    (tf.config.threading, "set_inter_op_parallelism_threads"),
]
_STRATEGIES = [
    (tf.distribute, "MirroredStrategy"),
    (tf.distribute, "MultiWorkerMirroredStrategy"),
    (tf.distribute, "OneDeviceStrategy"),
    (tf.distribute.experimental, "MultiWorkerMirroredStrategy"),
]


def _leave_devices(original: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
    warnings.warn(
        f"The script's call of {original.__name__} is left out: each rank already has its GPU and its cores. "
        "Use the setting `threads`, or CUDA_VISIBLE_DEVICES.",
        stacklevel=1,
    )


class _OneReplica:
    """A script gets TensorFlow's default strategy, which is that of one device. Ranks share out its fits."""

    def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
        return tf.distribute.get_strategy()


@contextmanager
def devices_left_to_ranks() -> Iterator[None]:
    with ExitStack() as patches:
        for owner, name in _SETTERS:
            patches.enter_context(wrapped(owner, name, _leave_devices))
        for owner, name in _STRATEGIES:
            patches.enter_context(replaced(owner, name, _OneReplica))
        yield
