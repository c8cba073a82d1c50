"""The parts that both ways to run a plan share: compiled stretches of nodes, and the hand-over to updates."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import tensorflow as tf

from hvdtrain.cluster.cluster import Cluster
from hvdtrain.cluster.devices import own_gpu
from hvdtrain.cluster.garbage import without_garbage_collection
from hvdtrain.train.splitting.compiled_draws import is_drawn_by_xla
from hvdtrain.train.splitting.graph import Op, in_order
from hvdtrain.train.splitting.labels import Piece
from hvdtrain.train.splitting.nodes import Emitter, Node, Port, UpdateNode, spec_of
from hvdtrain.train.splitting.rules.sliced_draws import is_draw
from hvdtrain.train.splitting.shape_arithmetic import takes_varying_sizes
from hvdtrain.upstream.tensorflow_internals import PASSES_FOR_CPUS, Compiled

Lookup = tuple[Any, Any]  # Ids, and the gradient's row for each.
_SHARING_MEMORY = ("Reshape", "Squeeze", "ExpandDims", "Identity", "Transpose", "Slice", "StridedSlice")


class Contribution(NamedTuple):
    """What one piece gives to an update."""

    summed: list[tf.Tensor]
    lookups: list[Lookup | None]  # A lookup of the whole batch is None here.
    riders: list[tf.Tensor]


class UpdateStandIn(Protocol):
    """The object that does the work where the trace has an update."""

    @property
    def sums_in_pass(self) -> bool: ...

    def pack(self, contribution: Contribution) -> Any:
        """Returns the contribution in the form that travels. It is traced into the piece's function."""

    def send(self, packed: Any) -> Any:
        """Sums what `pack` gave over the ranks. It is traced too, and used only if `sums_in_pass`."""

    def __call__(self, packed: Iterable[Any], whole_lookups: Callable[[], list[Lookup | None]]) -> Any:
        """Applies what this rank's pieces packed. Returns a vector that starts with the riders' sums."""


class OwnPiece(NamedTuple):
    piece: Piece
    arguments: Sequence[Any]  # There is one for each of the plan's arguments.


@dataclass(frozen=True)
class Setting:
    cluster: Cluster
    in_fixed_order: bool = False
    xla: bool = False
    on_exchange: Callable[[float], None] = lambda seconds: None


class Segment:
    """A compiled function of some ports. `build` adds its nodes, and returns what it is to give."""

    def __init__(
        self,
        ports: list[Port],
        specs: dict[Port, tf.TensorSpec],
        piece: Piece,
        build: Callable[[Emitter], Any],
    ) -> None:
        def run(start: tf.Tensor, *tensors: tf.Tensor) -> Any:
            return build(Emitter(dict(zip(ports, tensors, strict=True)), piece._replace(start=start)))

        self._ports = ports
        arguments = [tf.TensorSpec([], tf.int32), *(specs[port] for port in ports)]
        with without_garbage_collection():
            self.compiled = Compiled(run, arguments, passes=None if own_gpu() else PASSES_FOR_CPUS)
        self.outputs = self.compiled.concrete.structured_outputs

    def __call__(self, values: dict[Port, Any], start: int) -> Any:
        return self.compiled(np.array(start, np.int32), *(values[port] for port in self._ports))


def ports_from_outside(nodes: Iterable[Node], wanted: Iterable[Port]) -> list[Port]:
    inside = dict.fromkeys(nodes)
    ports = [*(port for node in inside for port in node.inputs), *wanted]
    return [port for port in dict.fromkeys(ports) if port.node not in inside and not port.node.is_constant]


def _suits_xla(op: Op) -> bool:
    return is_drawn_by_xla(op) if is_draw(op) else not takes_varying_sizes(op)


def add_work_of_piece(emitter: Emitter, nodes: Sequence[Node], wanted: Sequence[Port], xla: bool) -> None:
    """Adds a piece's nodes, compiled by XLA if `xla`. `wanted` are the ports that anything else reads.

    A draw stays out of XLA unless it is to have XLA's numbers. So do ops that XLA would compile anew in
    each step.
    """
    if not xla:
        emitter.add(nodes)
        return
    own = set(nodes)
    unsuited = [node for node in nodes if node.op and not _suits_xla(node.op)]
    outside = in_order(unsuited, lambda node: [source for source in node.sources if source in own])
    emitter.add(outside)
    inside = own.difference(outside)
    if outputs := [port for port in dict.fromkeys(wanted) if port.node in inside]:
        ordered = [node for node in nodes if node in inside]
        inputs = ports_from_outside(ordered, [])

        start = emitter.piece.start
        known_start = tf.get_static_value(start)

        def run(*tensors: tf.Tensor) -> list[tf.Tensor]:
            # An argument would be copied from the host in each step, for which the host waits.
            piece = emitter.piece._replace(start=start if known_start is None else tf.constant(known_start))
            inner = Emitter(dict(zip(inputs, tensors, strict=True)), piece)
            inner.add(ordered)
            return inner.tensors(outputs)

        compiled = tf.function(run, jit_compile=True, autograph=False)
        emitter.known.update(zip(outputs, compiled(*emitter.tensors(inputs)), strict=True))


def packed_for(update: UpdateNode, updating: UpdateStandIn, emitter: Emitter) -> Any:
    def part(port: Port) -> tf.Tensor:
        return emitter[port] if emitter.piece.counts else tf.zeros_like(emitter[port])

    def rows(port: Port) -> tf.Tensor:
        return emitter[port] if emitter.piece.counts else emitter[port][:0]

    lookups = [(rows(ids), rows(values)) if is_split else None for ids, values, is_split in update.lookups]
    packed = updating.pack(Contribution([*map(part, update.summed)], lookups, [*map(part, update.riders)]))
    return updating.send(packed) if updating.sums_in_pass else packed


def as_riders(vector: Any) -> Any:
    """Returns an update's vector as float32, which its riders' port takes. A tensor stays on its device."""
    if isinstance(vector, np.ndarray):
        with np.errstate(all="ignore"):
            return vector.astype(np.float32, copy=False)
    return vector if vector.dtype == tf.float32 else tf.cast(vector, tf.float32)


def whole_lookups_of(update: UpdateNode, values: Sequence[Any]) -> list[Lookup | None]:
    """Returns the ids and rows of each lookup of the whole batch, and None for each split lookup.

    `values` are those of the update's `whole_lookups`.
    """
    given = iter(values)
    return [None if is_split else (next(given), next(given)) for _, _, is_split in update.lookups]


def kept_past(updates: Sequence[UpdateNode], port: Port, tensor: tf.Tensor) -> tf.Tensor:
    """Returns the tensor, or a copy if it is a weight that the updates will change, perhaps in place."""
    node = port.node
    while node.op and node.op.type in _SHARING_MEMORY and node.inputs and not node.exchange:
        node = node.inputs[0].node
    is_read = node.op is not None and node.op.type == "ReadVariableOp"
    changes = is_read and node.op and any(own.op and node.op.inputs[0] in own.op.inputs for own in updates)
    return tf.raw_ops.DeepCopy(x=tensor) if changes else tensor


def argument_specs(arguments: Sequence[Node], piece: Piece) -> dict[Port, tf.TensorSpec]:
    return {node.ports[0]: spec_of(*own, piece) for node in arguments for own in node.results if own}


def argument_values(arguments: Sequence[Node], values: Sequence[Any]) -> dict[Port, Any]:
    return {node.ports[0]: value for node, value in zip(arguments, values, strict=False)}
