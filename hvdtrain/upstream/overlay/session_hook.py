"""Supplies the hook for TensorFlow 1 scripts, which Horovod leaves out where there is no `tf.estimator`."""

from typing import Any

import horovod.tensorflow as hvd
import tensorflow as tf


class BroadcastGlobalVariablesHook(tf.compat.v1.train.SessionRunHook):
    """Gives every rank the global variables of `root_rank` when the session starts."""

    def __init__(self, root_rank: int, device: str = "") -> None:
        self.root_rank = root_rank
        self.device = device

    def begin(self) -> None:
        with tf.device(self.device):
            self.bcast_op = hvd.broadcast_global_variables(self.root_rank)

    def after_create_session(self, session: Any, coord: Any) -> None:
        session.run(self.bcast_op)
