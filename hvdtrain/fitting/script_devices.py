"""A script's own ways to choose devices. Each rank has its GPU and its cores before the script starts."""

import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import keras
import tensorflow as tf

from hvdtrain.upstream.keras_internals import class_with_fit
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
_made_in_scope: weakref.WeakSet[keras.Model] = weakref.WeakSet()


def _leave_devices(original: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
    warnings.warn(
        f"The script's call of {original.__name__} is left out: each rank already has its GPU and its cores. "
        "Use the setting `threads`, or CUDA_VISIBLE_DEVICES.",
        stacklevel=1,
    )


class _OneReplica:
    """It is TensorFlow's default strategy, which is that of one device. Ranks share out its fits."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        self._default = tf.distribute.get_strategy()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._default, name)

    def scope(self) -> AbstractContextManager[None]:
        def note(make: Callable[..., None], model: keras.Model, *arguments: Any, **keywords: Any) -> None:
            make(model, *arguments, **keywords)
            _made_in_scope.add(model)

        return wrapped(class_with_fit(), "__init__", note)


def peek_as_under_a_strategy(model: keras.Model, x: Any) -> None:
    """There Keras opens a pipeline once more before a fit, and that moves its shuffling on."""
    if model in _made_in_scope and isinstance(x, tf.data.Dataset):
        iter(x)


@contextmanager
def devices_left_to_ranks() -> Iterator[None]:
    with ExitStack() as patches:
        for owner, name in _SETTERS:
            patches.enter_context(wrapped(owner, name, _leave_devices))
        for owner, name in _STRATEGIES:
            patches.enter_context(replaced(owner, name, _OneReplica))
        yield
