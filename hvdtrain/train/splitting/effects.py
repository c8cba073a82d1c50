"""The order that ops with effects must keep. All other ops may run as soon as their inputs are there."""

from collections import defaultdict
from collections.abc import Sequence

import tensorflow as tf

from hvdtrain.train.splitting.graph import UPDATE, Op, Value

READS = {"ReadVariableOp", "VarIsInitializedOp", "VariableShape", "LookupTableFindV2", "LookupTableSizeV2"}


def handles_of(op: Op) -> list[Value]:
    return [value for value in op.inputs if value.dtype == tf.resource]


def is_write(op: Op) -> bool:
    """Returns whether it must run even if nothing uses its outputs."""
    return op.has_effects and op.type not in READS


def written_handles(op: Op) -> list[Value]:
    """Returns the handles of what the op may change."""
    if not op.bodies:
        return handles_of(op) if is_write(op) else []
    places = {
        body.inputs.index(handle) - len(body.inputs)
        for body in op.bodies
        for inner in body.ops
        for handle in written_handles(inner)
        if handle in body.inputs
    }
    return [op.inputs[place] for place in sorted(places)]


def keep_in_turn(ops: Sequence[Op]) -> None:
    """Sets `after` on ops that stand in the order in which they were written.

    An update holds back all later writes, since what its optimizer reads is not in the trace.
    """
    last_write: dict[Value | None, Op] = {}  # None stands for the world outside, which Python sees.
    reads: dict[Value | None, list[Op]] = defaultdict(list)
    update: list[Op] = []
    for op in ops:
        if not op.has_effects:
            continue
        touched: list[Value | None] = [*handles_of(op)]
        if not touched or op.bodies or op.is_unpredictable:
            touched.append(None)
        op.after += [last_write[handle] for handle in touched if handle in last_write]
        if not is_write(op):
            for handle in touched:
                reads[handle].append(op)
            continue
        op.after += update
        for handle in touched:
            op.after += reads.pop(handle, [])
            last_write[handle] = op
        if op.type == UPDATE:
            update = [op]
