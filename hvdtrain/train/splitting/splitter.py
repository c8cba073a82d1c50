"""Labels every tensor of a graph, and turns each op into the work of one piece.

An op runs split if a rule lets it, passes a partial sum on if it is linear, and otherwise runs whole on
what has been gathered or summed for it. So a missing rule costs time, and never changes a result.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import tensorflow as tf

from hvdtrain.kernels.batch_normalization import WITHIN_PIECE
from hvdtrain.kernels.library import OP_TYPE
from hvdtrain.train.splitting import conversions
from hvdtrain.train.splitting.effects import is_write
from hvdtrain.train.splitting.graph import GATE, GROUP_SUM, UNSENDABLE, UPDATE, Graph, Op, Value, in_order
from hvdtrain.train.splitting.labels import (
    OWN,
    PARTIAL,
    WHOLE,
    Anchor,
    Emit,
    Label,
    Piece,
    ShapeOf,
    Split,
    Way,
)
from hvdtrain.train.splitting.nodes import Exchange, Node, Port, UpdateNode
from hvdtrain.train.splitting.rules.linear import linear_way
from hvdtrain.train.splitting.rules.lookup import way_for
from hvdtrain.train.splitting.rules.sliced_draws import is_draw
from hvdtrain.train.splitting.rules.table import run_as_it_is
from hvdtrain.train.splitting.shape_arithmetic import MOST_NUMBERS

_DEEPEST_RESPLIT = 40
# Ops that are worth splitting even if their input is whole, as a generator's noise is, and that input.
_COSTLY = {
    **dict.fromkeys(("Conv", "Conv2D", "Conv3D", "DepthwiseConv2dNative", OP_TYPE), 0),
    **dict.fromkeys(("MatMul", "BatchMatMulV2", "Einsum"), 0),
    **dict.fromkeys(("Conv2DBackpropInput", "Conv3DBackpropInputV2"), 2),
}


class MustRunWholeError(Exception):
    """Says that an op which was split must run whole after all, as when it has a list or a body.

    A list can be neither gathered nor sliced, and a body cannot exchange.
    """

    def __init__(self, op: Op | None) -> None:
        self.op = op


class MustBeSplitError(Exception):
    """Says that a body needs the list that it is given to be split already."""

    def __init__(self, argument: Value, split: Split) -> None:
        self.argument, self.split = argument, split


@dataclass
class Terms:
    """What holds for a graph and for the bodies inside it."""

    samples: int | None  # None if the batch is not cut, and every tensor is whole.
    way_for_bodies: Callable[[Op, Sequence[Any], "Terms"], Way]
    # Whether the work of the pieces is compiled apart from what runs once. Values must then be handed over.
    keeps_apart: bool = False
    is_outermost: bool = True  # Ranks cannot exchange anything inside a loop or a branch.
    barred: set[Op] = field(default_factory=set)  # They run whole.


def _content_of(value: Value) -> Hashable:
    """Returns a key that is equal for values that hold the same known integers."""
    assert value.numbers is not None
    return value.dtype, value.numbers.shape, value.numbers.tobytes()


def _is_small_constant(op: Op) -> bool:
    return op.type == "Const" and not op.function and op.outputs[0].rough_size <= MOST_NUMBERS


def _only_asserts(op: Op) -> bool:
    effects = [inner for body in op.bodies for inner in body.all_ops() if inner.has_effects]
    is_guard = bool(effects) and all(output.dtype == tf.bool and not output.shape for output in op.outputs)
    return op.type == "Assert" or (
        is_guard and op.type == "If" and {inner.type for inner in effects} == {"Assert"}
    )


def _is_grouped(op: Op) -> bool:
    return op.type == GROUP_SUM or (op.type == OP_TYPE and WITHIN_PIECE in op.name)


class Splitter:
    """Chooses how each op of a graph runs, and makes the nodes for that.

    `arguments` has a node for each input of the graph. The inputs in `of_samples` are the batch.
    """

    def __init__(
        self, graph: Graph, arguments: Sequence[Node], terms: Terms, of_samples: Sequence[Value] = ()
    ) -> None:
        self._terms = terms
        self._labels: dict[Value, Label] = {}
        self._ports: dict[tuple[Value, Label | ShapeOf], Port] = {}
        self._nodes: dict[Op, Node] = {}
        self._varying = set(of_samples)
        self._handed_over: dict[Port, Port] = {}
        self._current: Op | None = None
        for node in arguments:
            self._note(node, is_first=True)
        for op in graph.ops:
            self._current = op
            self._place(op)
        self._current = None
        self._writes = [self._nodes[op] for op in graph.ops if is_write(op)]

    def label_of(self, value: Value) -> Label:
        label = self._labels[value]
        return WHOLE if label == PARTIAL and (value, WHOLE) in self._ports else label

    def result(self, value: Value) -> Port:
        """Returns the port of the whole value, in a place where the code that runs once can read it."""
        return self._once(self.port(value, WHOLE))

    def needed_for(self, ports: Sequence[Port]) -> list[Node]:
        return in_order([*self._writes, *(port.node for port in ports)], lambda node: node.sources)

    # Choosing how an op runs

    def _place(self, op: Op) -> None:
        if op.type == UPDATE:
            self._nodes[op] = self._update(op)
        elif op.type == GATE:
            waited_for = [node for other in op.after if (node := self._nodes[other]).per_piece]
            self._nodes[op] = Node(op, [], [], after=waited_for, per_piece=True)
        elif op.inputs and op.outputs and all(value.integers is not None for value in op.outputs):
            for value in op.outputs:
                self._nodes[op] = self._node(
                    op, [], [(value, WHOLE)], partial(conversions.constant_like, value)
                )
                self._nodes[op].content = _content_of(value)
                self._note(self._nodes[op], is_first=True)
        elif op.type in conversions.ABOUT_SHAPES:
            self._nodes[op] = self._about_shapes(op)
        else:
            if is_draw(op) or not self._varying.isdisjoint(op.inputs):
                self._varying.update(op.outputs)
            self._nodes[op] = self._run(op, self._way(op), is_first=True)

    def _way(self, op: Op) -> Way:
        whole = Way([WHOLE] * len(op.inputs), [WHOLE] * len(op.outputs))
        labels = [self.label_of(value) for value in op.inputs]
        may_split = self._terms.samples is not None and not op.has_effects and op not in self._terms.barred
        if op.bodies:
            whole = self._terms.way_for_bodies(op, labels if may_split else whole.inputs, self._terms)
        if _only_asserts(op):  # What a failed check shows of its tensors need not be the whole.
            return whole._replace(inputs=[label if isinstance(label, Split) else WHOLE for label in labels])
        if op.bodies or not may_split:
            return whole
        if any(isinstance(label, Split) for label in labels):
            return self._split_way(op, labels) or (_is_grouped(op) and self._first_split(op)) or whole
        if way := self._first_split(op):
            return way
        partial_places = [place for place, label in enumerate(labels) if label in (PARTIAL, OWN)]
        return (partial_places and linear_way(op, partial_places)) or whole

    def _split_way(self, op: Op, labels: Sequence[Label]) -> Way | None:
        """Returns the way that gathers least."""
        assert self._terms.samples is not None
        splits = [(place, label) for place, label in enumerate(labels) if isinstance(label, Split)]
        best, least = None, math.inf
        for place, split in splits:
            if way := way_for(op, Anchor(False, place, split, self._terms.samples)):
                gathered = sum(
                    op.inputs[other].rough_size for other, own in splits if way.inputs[other] != own
                )
                if gathered == 0:
                    return way
                if gathered < least:
                    best, least = way, gathered
        return best

    def _first_split(self, op: Op) -> Way | None:
        samples, place = self._terms.samples, 0 if _is_grouped(op) else _COSTLY.get(op.type)
        if samples is None or place is None or not (_is_grouped(op) or op.inputs[place] in self._varying):
            return None
        sizes = op.inputs[place].shape or ()
        # BatchNorm's kernel may get [1, rows, 1, C].
        axis = 1 if _is_grouped(op) and sizes[:1] == (1,) else 0
        if len(sizes) < 2 or (size := sizes[axis]) is None or size % samples:
            return None
        return way_for(op, Anchor(False, place, Split(axis), samples))

    # Making nodes

    def _node(self, op: Op | None, inputs: list[Port], results: list[Any], emit: Emit) -> Node:
        node = Node(op, inputs, results, emit)
        is_whole = all(result and result[1] == WHOLE for result in results)
        node.per_piece = not is_whole or any(port.node.per_piece for port in inputs)
        node.is_constant = is_whole and all(port.node.is_constant for port in inputs)
        return node

    def _note(self, node: Node, is_first: bool) -> None:
        for port, result in zip(node.ports, node.results, strict=True):
            assert result is not None
            self._ports.setdefault(result, port)
            if is_first:
                self._labels[result[0]] = result[1]

    def _run(self, op: Op, way: Way, is_first: bool, depth: int = 0) -> Node:
        inputs = [
            self.port(value, needed, depth) for value, needed in zip(op.inputs, way.inputs, strict=True)
        ]
        if op.has_effects:
            inputs = [self._once(port) for port in inputs]
        emit = way.emit or (lambda piece, *given: run_as_it_is(op, *given))
        results: list[Any] = list(zip(op.outputs, way.outputs, strict=True))
        node = self._node(op, inputs, [None] if way.finish else results, emit)
        node.after = [self._nodes[other] for other in op.after if other in self._nodes]
        node.has_effects = op.has_effects
        node.is_constant &= not (op.has_effects or op.bodies or op.after or is_draw(op))
        if node.is_constant and _is_small_constant(op):
            node.content = op.device, op.attrs["value"].SerializeToString()
        if not op.has_effects:
            node.per_piece |= any(other.per_piece for other in node.after)
            node.per_piece |= is_draw(op) and self._terms.samples is None
        if way.finish:
            self._finish(op, way, node)
        elif op.is_unpredictable:
            self._note_as_on_rank_0(node)
        else:
            self._note(node, is_first)
        return node

    def _finish(self, op: Op, way: Way, within_samples: Node) -> None:
        (value,), finish = op.outputs, way.finish
        (split,) = way.outputs
        assert finish is not None and isinstance(split, Split)
        of_samples = Value(value.dtype, (None,) * len(op.inputs[0].shape or ()))
        gathered = self._exchanged(within_samples.ports[0], of_samples, Exchange.GATHER, split)
        gathered.node.op = None  # It is one number for each sample, which is not worth a mention.
        self._note(
            self._node(op, [gathered], [(value, WHOLE)], lambda piece, own: finish(own)), is_first=True
        )

    def _note_as_on_rank_0(self, node: Node) -> None:
        for port, result in zip(node.ports, node.results, strict=True):
            assert result is not None
            value = result[0]
            self._labels[value] = WHOLE
            is_sent = self._terms.is_outermost and value.dtype not in UNSENDABLE
            self._ports[value, WHOLE] = self._exchanged(port, value, Exchange.FIRST) if is_sent else port

    def _about_shapes(self, op: Op) -> Node:
        labels = [self._labels[value] for value in op.inputs]

        def emit(piece: Piece, *inputs: tf.Tensor) -> list[tf.Tensor]:
            found = zip(labels, run_as_it_is(op, *inputs), strict=True)
            return [conversions.of_whole_batch(op.type, label, piece, own) for label, own in found]

        inputs = [self._ports[value, label] for value, label in zip(op.inputs, labels, strict=True)]
        node = self._node(op, inputs, [(value, WHOLE) for value in op.outputs], emit)
        self._note(node, is_first=True)
        return node

    def _update(self, op: Op) -> Node:
        """Returns the node of an update.

        The op's inputs are what is to be summed, then the ids and rows of lookups, then the variables.
        """
        node = UpdateNode(op, [], [None], after=[self._nodes[other] for other in op.after], has_effects=True)
        values = iter(value for value in op.inputs if value.dtype != tf.resource)
        for value in values:
            if not value.dtype.is_integer:
                node.summed.append(self.port(value, PARTIAL))
                continue
            pair = (value, next(values))
            splits = [own for own in map(self.label_of, pair) if isinstance(own, Split) and own.axis == 0]
            if splits or self._terms.samples is None:
                ids, rows = (self.port(own, splits[0] if splits else WHOLE) for own in pair)
            else:
                ids, rows = map(self.result, pair)
            node.lookups.append((ids, rows, bool(splits) or self._terms.samples is None))
        node.inputs = [*node.from_pieces, *node.whole_lookups]
        return node

    # Giving a value another label

    def port(self, value: Value, needed: Label | ShapeOf, depth: int = 0) -> Port:
        if (value, needed) not in self._ports:
            self._ports[value, needed] = self._converted(value, needed, depth)
        return self._ports[value, needed]

    def _converted(self, value: Value, needed: Label | ShapeOf, depth: int) -> Port:
        label = self._labels[value]
        if isinstance(needed, ShapeOf):
            return self._own_shape(value, needed.split)
        if isinstance(needed, Split):
            return self._split_anew(value, needed, depth)
        if label == OWN and needed == PARTIAL:
            return self._changed(self._ports[value, OWN], value, PARTIAL, conversions.part_of_average)
        if needed == OWN or (needed == PARTIAL and self._terms.samples is None):
            return self.port(value, WHOLE)
        if value.dtype in UNSENDABLE:
            raise MustRunWholeError(value.op if label != WHOLE else self._current)
        if needed == PARTIAL:
            return self._changed(self.port(value, WHOLE), value, PARTIAL, conversions.in_first_piece)
        if isinstance(label, Split):
            return self._exchanged(self._ports[value, label], value, Exchange.GATHER, label)
        return self._exchanged(self.port(value, PARTIAL), value, Exchange.SUM)

    def _changed(self, port: Port, value: Value, label: Label, emit: Emit) -> Port:
        return self._node(None, [port], [(value, label)], emit).ports[0]

    def _own_shape(self, shape: Value, split: Split) -> Port:
        if shape.integers is None:
            node = self._node(None, [self.port(shape, WHOLE)], [None], partial(conversions.own_shape, split))
        else:
            node = Node(
                None, [], [None], partial(conversions.own_known_shape, shape, split), is_constant=True
            )
            node.per_piece, node.content = True, (_content_of(shape), split)
        return node.ports[0]

    def _split_anew(self, value: Value, split: Split, depth: int) -> Port:
        """Returns a port of the value with this split.

        Where possible, the piece computes its part itself, so that masks and noise are never whole.
        """
        op, samples = value.op, self._terms.samples
        assert samples is not None
        is_sized = value.dtype == tf.variant or (
            value.shape is not None and value.shape[split.axis] is not None
        )
        is_whole = self._labels[value] == WHOLE
        if op and is_sized and is_whole and depth < _DEEPEST_RESPLIT:
            place = op.outputs.index(value)
            may_split = not (op.has_effects or op.bodies or op in self._terms.barred or _is_grouped(op))
            way = way_for(op, Anchor(True, place, split, samples)) if may_split else None
            if way and way.outputs[place] == split and not way.finish:
                return self._run(op, way, is_first=False, depth=depth + 1).ports[place]
        is_argument_of_body = op is None and not self._terms.is_outermost
        if value.dtype == tf.variant and is_argument_of_body and is_whole:
            raise MustBeSplitError(value, split)
        if value.dtype in UNSENDABLE:
            raise MustRunWholeError(self._current)
        return self._changed(self.port(value, WHOLE), value, split, partial(conversions.own_slice, split))

    def _exchanged(self, port: Port, value: Value, kind: Exchange, split: Split | None = None) -> Port:
        return Node(self._current, [port], [(value, WHOLE)], exchange=kind, split=split or Split()).ports[0]

    def _once(self, port: Port) -> Port:
        if not (self._terms.keeps_apart and port.node.per_piece):
            return port
        if port not in self._handed_over:
            result = port.node.results[port.place]
            assert result is not None
            shape = result[0].shape if result[1] == WHOLE else None
            self._handed_over[port] = self._exchanged(port, Value(result[0].dtype, shape), Exchange.SAME)
        return self._handed_over[port]
