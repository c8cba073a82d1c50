"""The private parts of TensorFlow's graphs. tests/kernels holds their contracts."""

from collections.abc import Mapping

import tensorflow as tf


def read_instead(op: tf.Operation, replacements: Mapping[int, tf.Tensor]) -> None:
    """Change inputs, which are given by their ids, in a graph that is still being traced."""
    for place, tensor in enumerate(op.inputs):
        if id(tensor) in replacements:
            op._update_input(place, replacements[id(tensor)])


def reroute(old: tf.Tensor, new: tf.Tensor) -> None:
    """Have every op that reads `old` read `new`."""
    for consumer in old.consumers():
        read_instead(consumer, {id(old): new})


def has_effects(op: tf.Operation) -> bool:
    return bool(op._is_stateful)


def wait_for(op: tf.Operation, other: tf.Operation) -> None:
    op._add_control_input(other)
