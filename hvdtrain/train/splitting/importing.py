"""Reads a TensorFlow trace into a `Graph`, in a form that leaves the rules few cases to tell apart.

Plain calls are inlined, identities vanish, a variable is read before it is indexed, loops and branches get
the values of the variables that they only read, and `tf.random` keeps its state in a variable.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from hvdtrain.train.splitting.effects import is_write, keep_in_turn
from hvdtrain.train.splitting.graph import (
    GATE,
    GROUP_SUM,
    UPDATE,
    Graph,
    Op,
    Sizes,
    Value,
    in_order,
    update_number,
)
from hvdtrain.train.splitting.shape_arithmetic import MOST_NUMBERS, note_numbers, work_out
from hvdtrain.train.splitting.stateful_draws import STATEFUL_DRAWS, without_hidden_state
from hvdtrain.upstream.tensorflow_graphs import (
    called_graph,
    has_effects,
    is_direct_call,
    lend_functions,
    make_op,
    sizes_in,
    sources_of,
)

LOOPS = ("While", "StatelessWhile")
CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_BODY_ATTRS = {
    **dict.fromkeys(LOOPS, ("cond", "body")),
    **dict.fromkeys(("If", "StatelessIf"), ("then_branch", "else_branch")),
    **dict.fromkeys(("Case", "StatelessCase"), ("branches",)),
    **dict.fromkeys(CALLS, ("f",)),
}
_IDENTITIES = ("Identity", "IdentityN", "StopGradient", "PreventGradient", "Snapshot")
_DROPPED_ATTRS = ("_class", "_gradient_op_type", "_output_shapes", "_has_manual_control_dependencies")
# TensorFlow counts these as stateful, but the same inputs give the same outputs.
_PURE = ("CudnnRNNV3", "CudnnRNNBackpropV3")
_TABLE_WRITES = {"LookupTableInsertV2", "LookupTableRemoveV2", "LookupTableImportV2"}
_PREDICTABLE_WITHOUT_HANDLES = ("Assert", "PrintV2", "CheckNumerics", "CheckNumericsV2")


def _is_marked(op: tf.Operation, mark: str) -> bool:
    return op.name.rpartition("/")[2].startswith(mark)


def _read(op: Op, resource: tf.Tensor) -> list[tf.Tensor]:
    return [tf.raw_ops.ReadVariableOp(resource=resource, dtype=op.outputs[0].dtype)]


def _read_of(handle: Value, like: Value, name: str) -> Op:
    op = Op("ReadVariableOp", name, [handle], function=_read, has_effects=True)
    op.gives(Value(like.dtype, like.shape))
    return op


def _number(op: Op) -> list[tf.Tensor]:
    return [tf.constant(op.outputs[0].integers, shape=[])]


def _gather(op: Op, values: tf.Tensor, indices: tf.Tensor, axis: tf.Tensor) -> list[tf.Tensor]:
    return [tf.gather(values, indices, axis=axis, batch_dims=op.attr("batch_dims"))]


def _gather_nd(op: Op, values: tf.Tensor, indices: tf.Tensor) -> list[tf.Tensor]:
    return [tf.gather_nd(values, indices)]


def _same(op: Op, value: tf.Tensor) -> list[tf.Tensor]:
    return [value]


def _sum_in_each_row(op: Op, rows: tf.Tensor) -> list[tf.Tensor]:
    return [tf.broadcast_to(tf.reduce_sum(rows, 0), tf.shape(rows))]


def _as_read_and_gather(op: Op) -> list[Op]:
    handle, indices = op.inputs
    read = _read_of(handle, Value(op.outputs[0].dtype, handle.shape), op.name)
    if op.type == "ResourceGatherNd":
        gather = Op("GatherNd", op.name, [read.outputs[0], indices], function=_gather_nd)
        gather.gives(*op.outputs)
        return [read, gather]
    axis = Op("Const", op.name, [], function=_number)
    axis.gives(Value(tf.int32, (), numbers=np.array(float(op.attr("batch_dims")))))
    inputs = [read.outputs[0], indices, axis.outputs[0]]
    gather = Op("GatherV2", op.name, inputs, [], op.attrs, function=_gather)
    gather.gives(*op.outputs)
    return [read, axis, gather]


def _with_values_for_handles(op: Op) -> list[Op]:
    """Makes a loop or a branch that only reads variables pure, by reading them before it."""
    inner = [own for body in op.bodies for own in body.ops if own.has_effects]
    arguments = {value for body in op.bodies for value in body.inputs}
    if not all(own.type == "ReadVariableOp" and own.inputs[0] in arguments for own in inner):
        op.has_effects = True
        op.is_unpredictable = any(own.is_unpredictable for own in inner)
        return [op]
    outer: dict[int, Op] = {}
    for body in op.bodies:
        for read in (own for own in body.ops if own.has_effects):
            place = body.inputs.index(read.inputs[0]) - len(body.inputs)
            if place not in outer:
                outer[place] = _read_of(op.inputs[place], read.outputs[0], op.name)
            read.type, read.function, read.has_effects, read.after = "Identity", _same, False, []
    for place, read in outer.items():
        (value,) = read.outputs
        op.inputs[place] = value
        passed_on = [op.outputs[place]] if op.type in LOOPS else []
        for held in (*(body.inputs[place] for body in op.bodies), *passed_on):
            held.dtype, held.shape = value.dtype, value.shape
    return [*outer.values(), op]


class Importer:
    """Turns the trace of one step into a `Graph`.

    `updated` has, for each marked update, the places of the arguments that the update changes or reads.
    """

    def __init__(self, op_types: set[str], first_draw: int, updated: Sequence[Sequence[int]]) -> None:
        self.seeds: list[tuple[int, int]] = []  # There is a pair for each op of `tf.random` met so far.
        self._first_draw = first_draw
        self._updated = updated
        self._arguments: list[Value] = []
        self._pure = _PURE if op_types & _TABLE_WRITES else (*_PURE, "LookupTableFindV2", "LookupTableSizeV2")

    def whole_step(self, traced: tf.Graph, outputs: Sequence[tf.Tensor]) -> Graph:
        """Returns the graph of the step.

        The graph takes one argument more than the trace: the variable that counts `tf.random`'s draws.
        """
        self._arguments = [_value_like(tensor) for tensor in traced.inputs]
        return self._graph(traced, self._arguments, outputs)

    def _graph(self, traced: tf.Graph, inputs: list[Value], outputs: Sequence[tf.Tensor]) -> Graph:
        counters = Value(tf.resource, None)
        ops: list[Op] = []
        values = self._read(traced, inputs, outputs, counters, ops)
        keep_in_turn(ops)
        roots = [*filter(is_write, ops), *(value.op for value in values if value.op)]
        needed = set(in_order(roots, lambda op: [*(value.op for value in op.inputs if value.op), *op.after]))
        return Graph([*inputs, counters], [op for op in ops if op in needed], values)

    def _read(
        self,
        traced: tf.Graph,
        arguments: Sequence[Value],
        outputs: Sequence[tf.Tensor],
        counters: Value,
        ops: list[Op],
    ) -> list[Value]:
        """Appends the trace's ops to `ops`, and returns its outputs."""
        values = {id(tensor): value for tensor, value in zip(traced.inputs, arguments, strict=True)}
        made: dict[tf.Operation, Op] = {}
        effects = [op for op in traced.get_operations() if has_effects(op) or _is_marked(op, UPDATE)]
        placeholders = {tensor.op for tensor in traced.inputs}
        for source in in_order([*effects, *(tensor.op for tensor in outputs)], sources_of):
            if source in placeholders or (source.type == "NoOp" and not _is_marked(source, GATE)):
                continue
            inputs = [values[id(tensor)] for tensor in source.inputs]
            if _is_marked(source, UPDATE):
                handles = [self._arguments[place] for place in self._updated[update_number(source.name)]]
                ops.append(Op(UPDATE, source.name, [*inputs, *handles], has_effects=True))
                continue
            waits_for = [made[other] for other in sources_of(source)[len(inputs) :] if other in made]
            if source.type == "NoOp":
                made[source] = Op(GATE, source.name, [], after=waits_for)
                ops.append(made[source])
                continue
            count = len(ops)
            results = self._add(source, inputs, counters, ops)
            if len(ops) > count:
                made[source] = ops[-1]
                ops[-1].after += [other for other in waits_for if other.type == GATE]
            values.update(zip(map(id, source.outputs), results, strict=True))
        return [values[id(tensor)] for tensor in outputs]

    def _add(self, source: tf.Operation, inputs: list[Value], counters: Value, ops: list[Op]) -> list[Value]:
        kind = GROUP_SUM if source.type == "Identity" and _is_marked(source, GROUP_SUM) else source.type
        if kind in _IDENTITIES:
            for value, output in zip(inputs, source.outputs, strict=True):
                if value.op and value.is_open and value.dtype != tf.resource:
                    value.shape = _merged(value.shape, output.shape)
            return inputs
        if is_direct_call(source):
            called_directly = called_graph(source, kind)
            return self._read(called_directly, inputs, called_directly.outputs, counters, ops)
        definition = source.node_def
        attrs = {name: held for name, held in definition.attr.items() if name not in _DROPPED_ATTRS}
        called = [
            called_graph(source, function.name)
            for name in _BODY_ATTRS.get(kind, ())
            for function in attrs[name].list.func or [attrs[name].func]
        ]
        if kind in CALLS and not ("_XlaMustCompile" in attrs and attrs["_XlaMustCompile"].b):
            return self._read(called[0], inputs, called[0].outputs, counters, ops)

        op = Op(kind, source.name, inputs, [], attrs, definition.device)
        outputs = op.gives(*map(_value_like, source.outputs))
        if called:
            return self._add_with_bodies(op, called, counters, ops)
        op.has_effects = has_effects(source) and kind not in self._pure
        takes_handle = any(value.dtype == tf.resource for value in inputs)
        op.is_unpredictable = op.has_effects and not (takes_handle or kind in _PREDICTABLE_WITHOUT_HANDLES)
        if kind == "Const":
            _note_numbers(source, outputs[0])
        elif kind == GROUP_SUM:
            op.function = _sum_in_each_row
        elif kind in ("ResourceGather", "ResourceGatherNd"):
            ops += _as_read_and_gather(op)
            return outputs
        elif kind in STATEFUL_DRAWS:
            ops += without_hidden_state(op, self._first_draw + len(self.seeds), counters)
            self.seeds.append((op.attr("seed"), op.attr("seed2")))
            return outputs
        elif any(held.HasField("func") for held in attrs.values()):
            op.function = partial(_with_its_functions, source)
        work_out(op)
        ops.append(op)
        return outputs

    def _add_with_bodies(self, op: Op, called: list[tf.Graph], counters: Value, ops: list[Op]) -> list[Value]:
        draws = len(self.seeds)
        op.bodies = [self._graph(body, [*map(_value_like, body.inputs)], body.outputs) for body in called]
        results = list(op.outputs)
        if op.type in LOOPS:
            # What a loop only passes on is still the same tensor, and above all the same variable.
            body = op.bodies[1]
            for place, (before, after) in enumerate(zip(body.inputs, body.outputs, strict=False)):
                if before is after:
                    results[place] = op.inputs[place]
        if len(self.seeds) == draws:
            for body in op.bodies:
                body.inputs.pop()
        else:
            op.inputs.append(counters)
            if op.type in LOOPS:
                op.bodies[1].outputs.append(op.bodies[1].inputs[-1])
                op.gives(*op.outputs, Value(tf.resource, None))
        ops += _with_values_for_handles(op)
        return results


def _value_like(tensor: tf.Tensor) -> Value:
    """Returns a `Value` with the tensor's type and shape. A handle gets the shape of its variable."""
    return Value(tensor.dtype, sizes_in(tensor))


def _merged(sizes: Sizes | None, shape: tf.TensorShape) -> Sizes | None:
    shape = shape.merge_with(sizes)
    return None if shape.rank is None else tuple(shape)


def _note_numbers(source: tf.Operation, value: Value) -> None:
    sizes: Any = value.shape
    if value.dtype.is_integer and np.prod(sizes) <= MOST_NUMBERS:
        note_numbers(value, tf.make_ndarray(source.get_attr("value")))


def _with_its_functions(source: tf.Operation, op: Op, *inputs: tf.Tensor) -> list[tf.Tensor]:
    """Makes an op again together with its functions, which we do not look into.

    An example is an op that reduces a dataset.
    """
    lend_functions(source.graph)
    return make_op(source.type, inputs, [output.dtype for output in source.outputs], op.attrs)
