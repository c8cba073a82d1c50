"""Puts a step's nodes in waves. Between two waves the ranks exchange once, or an optimizer steps.

Work is done as early as it can be and exchanged as late, so that exchanges meet and travel together.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import tensorflow as tf

from hvdtrain.train.splitting.bodies import way_for_bodies
from hvdtrain.train.splitting.graph import Graph, Value, update_number
from hvdtrain.train.splitting.labels import Piece
from hvdtrain.train.splitting.nodes import Exchange, Node, Port, UpdateNode
from hvdtrain.train.splitting.splitter import MustRunWholeError, Splitter, Terms

_MOST_RIDING_VALUES = 1 << 20  # A larger sum does not ride with the gradients.


@dataclass
class Wave:
    nodes: list[Node] = field(default_factory=list)
    exchanges: list[Node] = field(default_factory=list)
    update: UpdateNode | None = None  # It comes after the exchanges.


@dataclass
class Plan:
    arguments: list[Node]
    waves: list[Wave]
    results: list[Port]

    @property
    def updates(self) -> list[UpdateNode]:
        return [wave.update for wave in self.waves if wave.update]

    @property
    def exchanges(self) -> list[Node]:
        return [node for wave in self.waves for node in wave.exchanges if node.exchange != Exchange.SAME]


def _gap(source: Node, node: Node) -> int:
    """Returns how many waves after its source a node can run."""
    if isinstance(node, UpdateNode) and source.exchange:
        return int(any(port.node is source for port in node.from_pieces))
    return int(source.exchange is not None or isinstance(source, UpdateNode))


def _as_early_as_possible(nodes: Sequence[Node]) -> None:
    for node in nodes:
        node.wave = max([node.wave, *(source.wave + _gap(source, node) for source in node.sources)])


def _number(nodes: Sequence[Node]) -> int:
    """Gives each node its wave, and returns the last wave's number. That wave has no exchange or update."""
    _as_early_as_possible(nodes)
    last = max((node.wave + (node.emit is None and bool(node.inputs)) for node in nodes), default=0)
    latest = {node: last - (node.exchange is not None) for node in nodes}
    for node in reversed(nodes):
        if isinstance(node, UpdateNode):
            latest[node] = node.wave
        for source in node.sources:
            latest[source] = min(latest[source], latest[node] - _gap(source, node))
    for node in nodes:
        if node.exchange:
            node.wave = latest[node]
    _as_early_as_possible(nodes)
    return last


def plan_for(
    graph: Graph,
    arguments: list[Node],
    constants: list[Node],
    of_samples: Sequence[Value],
    samples: int | None,
    keeps_apart: bool,
) -> Plan:
    """Splits the graph, and returns its nodes in waves.

    The graph's inputs are the `arguments`, which each call gives anew, and then the `constants`.
    """
    terms = Terms(samples, way_for_bodies, keeps_apart)
    while True:
        try:
            splitter = Splitter(graph, [*arguments, *constants], terms, of_samples)
            results = [splitter.result(value) for value in graph.outputs]
            break
        except MustRunWholeError as error:
            if terms.barred.issuperset(graph.ops):
                raise
            terms.barred.update(graph.ops if error.op is None or error.op in terms.barred else [error.op])
    nodes = splitter.needed_for(results)
    waves = [Wave() for _ in range(_number(nodes) + 1)]
    for node in nodes:
        if isinstance(node, UpdateNode):
            waves[node.wave].update = node
        elif node.exchange:
            waves[node.wave].exchanges.append(node)
        elif node.emit and not node.is_constant:
            waves[node.wave].nodes.append(node)
    return Plan(arguments, waves, results)


def _exact_size(value: Value) -> int:
    return math.prod(size or 0 for size in value.shape or ())


def _can_ride(node: Node) -> bool:
    value = node.value
    is_small = not value.is_open and _exact_size(value) <= _MOST_RIDING_VALUES
    return node.exchange == Exchange.SUM and value.dtype == tf.float32 and is_small


def _from_vector(start: int, value: Value, piece: Piece, vector: tf.Tensor) -> list[tf.Tensor]:
    return [tf.cast(tf.reshape(vector[start : start + _exact_size(value)], value.shape), value.dtype)]


class UpdateRequest(NamedTuple):
    """What a plan tells the code that is to carry out an update."""

    number: int  # It counts among the marks of the trace.
    riders: int  # How many values wish to travel with the gradients.
    has_other_exchanges: bool
    has_varying_lookups: bool  # The number of an embedding's rows may change from step to step.


def _has_open_shape(port: Port) -> bool:
    result = port.node.results[port.place]
    return result is None or result[0].is_open


def let_sums_ride(plan: Plan, room_for: Callable[[UpdateRequest], int]) -> None:
    """Lets the sums that are due with an update travel in its vector, so that they need no extra message.

    `room_for` returns how many values may travel there.
    """
    for update in plan.updates:
        assert update.op is not None
        wave, following = plan.waves[update.wave : update.wave + 2]
        sizes = {
            node: _exact_size(node.value)
            for node in wave.exchanges
            if _can_ride(node) and node.ports[0] not in update.whole_lookups
        }
        has_others = any(node not in sizes and node.wave <= update.wave for node in plan.exchanges)
        varies = any(_has_open_shape(ids) for ids, _, _ in update.lookups)
        request = UpdateRequest(update_number(update.op.name), sum(sizes.values()), has_others, varies)
        room, start = room_for(request), 0
        for node, size in sizes.items():
            if start + size <= room:
                update.riders += node.inputs
                wave.exchanges.remove(node)
                following.nodes.insert(0, node)
                node.op, node.exchange, node.inputs, node.wave = None, None, update.ports, node.wave + 1
                node.emit = partial(_from_vector, start, node.value)
                start += size
        update.inputs = [*update.from_pieces, *update.whole_lookups]
