"""The ops of a trace that only the lead can run, such as calls of the script's Python.

Their inputs are gathered, and their outputs sent to the helpers, whose graphs hold stand-ins for them.
"""

from collections.abc import Collection
from dataclasses import replace
from functools import partial

import tensorflow as tf

from hvdtrain.kernels.library import OP_TYPE
from hvdtrain.train.splitting.effects import written_handles
from hvdtrain.train.splitting.graph import GATE, PYTHON_CALLS, UNSENDABLE, UPDATE, Graph, Op, Value


def runs_anywhere(op: Op) -> bool:
    """Returns whether a helper can run the op.

    Calls of Python and prints need the lead. An op of another library is known only where the script has
    imported that library.
    """
    if op.function:
        return not isinstance(op.function, partial)
    is_known = op.type in (UPDATE, GATE, OP_TYPE) or hasattr(tf.raw_ops, op.type)
    return is_known and op.type not in (*PYTHON_CALLS, "PrintV2")


def leave_to_lead(graph: Graph, unsent: Collection[Value]) -> None:
    """Marks the ops that only the lead can run as unpredictable.

    `unsent` are the graph's inputs that the helpers lack.
    """
    for op in graph.ops:
        inside = (inner for body in op.bodies for inner in body.all_ops())
        if any(value in unsent for value in op.inputs) or not all(map(runs_anywhere, (op, *inside))):
            op.has_effects = op.is_unpredictable = True


def op_in_the_way(graph: Graph, unsent: Collection[Value]) -> Op | None:
    """Returns an op that is left to the lead, but that changes variables or gives what cannot be sent."""
    used = {value for op in graph.ops for value in op.inputs}
    for op in graph.ops:
        if op.is_unpredictable and (
            any(handle not in unsent for handle in written_handles(op))
            or any(value.dtype in UNSENDABLE and value in used for value in op.outputs)
        ):
            return op
    return None


def _made_up_outputs(op: Op, *inputs: tf.Tensor) -> list[tf.Tensor]:
    return [
        tf.raw_ops.FakeParam(dtype=value.dtype, shape=[size or 0 for size in value.shape or ()])
        for value in op.outputs
    ]


def for_helpers(op: Op) -> Op:
    return replace(op, attrs={}, bodies=[], function=_made_up_outputs) if op.is_unpredictable else op
