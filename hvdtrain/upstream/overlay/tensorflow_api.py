"""Replaces `horovod.tensorflow.DistributedOptimizer`, which drops `op` and `groups` for a Keras optimizer."""

import functools
import inspect
from typing import Any

import horovod.tensorflow as hvd
import tensorflow as tf

_for_tensorflow_1 = hvd.DistributedOptimizer


@functools.wraps(_for_tensorflow_1)
def DistributedOptimizer(optimizer: Any, *arguments: Any, **options: Any) -> Any:
    if isinstance(optimizer, tf.compat.v1.train.Optimizer):
        return _for_tensorflow_1(optimizer, *arguments, **options)
    from horovod.tensorflow.keras import DistributedOptimizer as for_keras

    named = inspect.signature(_for_tensorflow_1).bind(optimizer, *arguments, **options).arguments
    named.pop("use_locking", None)  # Only TensorFlow 1's optimizers lock.
    return for_keras(**named)
