"""The order in which a traced graph's ops run. Left alone, TensorFlow puts the weights' gradients last."""

from collections.abc import Callable, Iterable, Sequence

import tensorflow as tf

from hvdtrain.train.splitting.graph import in_order
from hvdtrain.upstream.tensorflow_graphs import has_effects, sources_of, wait_for


def _needed_beyond(known: set[tf.Operation], last: Iterable[tf.Operation]) -> set[tf.Operation]:
    return set(in_order(last, lambda op: [] if op in known else sources_of(op))) - known


def run_in_turn(action: Callable[[tf.Tensor], None], tensors: Sequence[tf.Tensor]) -> None:
    """Makes the graph call `action` with each tensor, before it computes what only later tensors need."""
    if not tensors:
        return
    # TensorFlow keeps ops with effects in the order in which they were written, so they cannot wait for ours.
    ops = tensors[0].graph.get_operations()
    done = _needed_beyond(set(), (op for op in ops if has_effects(op) and op.type != "ReadVariableOp"))
    call = None
    for tensor in tensors:
        own = _needed_beyond(done, [tensor.op])
        for op in ops:
            if call is not None and op in own and done.intersection(sources_of(op)):
                wait_for(op, call)
        done |= own
        call = tf.py_function(action, [tensor], [])
