"""The private parts of TensorFlow's graphs. tests/test_convolution_kernels.py holds their contracts."""

import tensorflow as tf


def reroute(old: tf.Tensor, new: tf.Tensor) -> None:
    """Have every op that reads `old` read `new`, in a graph that is still being traced."""
    for consumer in old.consumers():
        for place, tensor in enumerate(consumer.inputs):
            if tensor is old:
                consumer._update_input(place, new)


def has_effects(op: tf.Operation) -> bool:
    return bool(op._is_stateful)
