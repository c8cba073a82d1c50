"""The plain route with Horovod as the backend, in the two calls that every Horovod script has."""

from collections.abc import Sequence

import horovod.tensorflow as hvd
import keras
import tensorflow as tf


def start_alike(variables: Sequence[keras.Variable]) -> None:
    """Gives every rank the values of rank 0, at the start of a run and after a resume."""
    hvd.broadcast_variables(list(variables), root_rank=0)


def summed_gradient(own: tf.Tensor) -> tf.Tensor:
    """Returns the whole batch's gradient, from the part that this rank's samples give.

    The split step has taken the backward pass already, since the ranks may have to meet inside it. So the
    tape is left with the last link of the chain: from the flat weights to a loss whose slope is `own`.
    """
    weights = tf.zeros_like(own)
    with tf.GradientTape() as tape:
        tape.watch(weights)
        same = tf.identity(weights)
    tape = hvd.DistributedGradientTape(tape, op=hvd.Sum)
    return tape.gradient(same, [weights], output_gradients=own)[0]
