"""What a rank does in a step, as nodes that each add a few ops to a TensorFlow graph."""

from collections.abc import Hashable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

import tensorflow as tf

from hvdtrain.train.splitting.graph import GATE, Op, Value, in_order
from hvdtrain.train.splitting.labels import OWN, Emit, Label, Piece, Split


class Exchange(Enum):
    """How a node makes one value, for all pieces on all ranks, of what they each give it."""

    SUM = "sum"
    GATHER = "gather"
    FIRST = "rank 0's"
    SAME = "any piece's"  # They are equal, so nothing is sent.


class Port(NamedTuple):
    node: "Node"
    place: int


@dataclass(eq=False)
class Node:
    op: Op | None  # The op that it runs, or for whose sake it is there.
    inputs: list[Port]
    results: list[tuple[Value, Label] | None]  # None where an output is no tensor of the trace.
    emit: Emit | None = None  # None for an argument, an exchange or an update.
    after: list["Node"] = field(default_factory=list)
    per_piece: bool = False  # It runs for each piece, and otherwise once in a step.
    has_effects: bool = False
    is_constant: bool = False  # It is made again wherever it is needed.
    content: Hashable = None  # Constants with the same content become one op.
    exchange: Exchange | None = None
    split: Split = field(default_factory=Split)  # Of what it gathers.
    wave: int = 0

    @property
    def ports(self) -> list[Port]:
        return [Port(self, place) for place in range(len(self.results))]

    @property
    def value(self) -> Value:
        """Returns the value of the first output, which is all that an exchange gives."""
        assert self.results[0] is not None
        return self.results[0][0]

    @property
    def sources(self) -> list["Node"]:
        return [*(port.node for port in self.inputs), *self.after]


@dataclass(eq=False)
class UpdateNode(Node):
    """A node at which an optimizer steps. Its one output holds the sums that travelled with the gradients."""

    summed: list[Port] = field(default_factory=list)
    # The ids and rows of each lookup in an embedding, and whether each piece has its own.
    lookups: list[tuple[Port, Port, bool]] = field(default_factory=list)
    riders: list[Port] = field(default_factory=list)

    @property
    def from_pieces(self) -> list[Port]:
        own = [port for ids, rows, is_split in self.lookups if is_split for port in (ids, rows)]
        return [*self.summed, *own, *self.riders]

    @property
    def whole_lookups(self) -> list[Port]:
        return [port for ids, rows, is_split in self.lookups if not is_split for port in (ids, rows)]


def spec_of(value: Value, label: Label, piece: Piece) -> tf.TensorSpec:
    if value.dtype == tf.resource:
        return tf.TensorSpec([], tf.resource)
    if value.dtype == tf.variant:
        return tf.TensorSpec(value.shape, tf.variant)
    return tf.TensorSpec(None if label == OWN else piece.sizes(value.shape, label), value.dtype)


class Emitter:
    """Adds nodes to the graph that is being traced. `known` holds the tensors that it starts from."""

    def __init__(self, known: dict[Port, tf.Tensor], piece: Piece) -> None:
        self.known = known
        self.piece = piece
        self._gates: dict[Node, tf.Operation] = {}
        self._constants: dict[Hashable, tf.Tensor] = {}

    def __getitem__(self, port: Port) -> tf.Tensor:
        if port not in self.known:
            constants = in_order(
                [port.node], lambda node: [s for s in node.sources if Port(s, 0) not in self.known]
            )
            assert all(node.is_constant for node in constants), port.node.op
            self.add(constants)
        return self.known[port]

    def tensors(self, ports: Iterable[Port]) -> list[tf.Tensor]:
        return [self[port] for port in ports]

    def add(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if node.op and node.op.type == GATE:
                self._gates[node] = tf.group(self._ops_of(node.after))
            elif node.content is None:
                self._add(node)
            elif node.content in self._constants:
                self.known[Port(node, 0)] = self._constants[node.content]
            else:
                self._add(node)
                self._constants[node.content] = self.known[Port(node, 0)]

    def _ops_of(self, nodes: Sequence[Node]) -> list[tf.Operation]:
        """Returns the TensorFlow ops of the nodes, but not those of an earlier function, which have run."""
        gates = [self._gates[node] for node in nodes if node in self._gates]
        return [*gates, *(self.known[Port(node, 0)].op for node in nodes if Port(node, 0) in self.known)]

    def _add(self, node: Node) -> None:
        assert node.emit is not None
        inputs = self.tensors(node.inputs)
        with ExitStack() as context:
            if gates := [self._gates[other] for other in node.after if other in self._gates]:
                context.enter_context(tf.control_dependencies(gates))
            if node.op and node.op.device:
                context.enter_context(tf.device(node.op.device))
            outputs = node.emit(self.piece, *inputs)
        for port, output, result in zip(node.ports, outputs, node.results, strict=True):
            if result and output.dtype != tf.resource and not output.shape.is_fully_defined():
                output.set_shape(spec_of(*result, self.piece).shape)
            self.known[port] = output
