"""Runs a plan where a rank takes its pieces one after the other, and keeps nothing of one for the next.

Each wave is a round over the pieces. A round computes again what it needs of the earlier ones, and no more.
Most steps have one round, and a loss that is divided by a mask's sum adds one that only counts.
"""

import itertools
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import tensorflow as tf

from hvdtrain.train.splitting.exchanging import Collection
from hvdtrain.train.splitting.graph import in_order
from hvdtrain.train.splitting.labels import Piece
from hvdtrain.train.splitting.nodes import Emitter, Exchange, Node, Port
from hvdtrain.train.splitting.segments import (
    OwnPiece,
    Segment,
    Setting,
    UpdateStandIn,
    add_work_of_piece,
    argument_specs,
    argument_values,
    as_riders,
    kept_past,
    packed_for,
    ports_from_outside,
    whole_lookups_of,
)
from hvdtrain.train.splitting.waves import Plan, Wave


def _is_work_of_piece(node: Node) -> bool:
    return node.per_piece and not node.is_constant and bool(node.emit or not node.results)


class _Round:
    def __init__(self, wave: Wave, results: list[Port]) -> None:
        self.update = wave.update
        self.same = [node for node in wave.exchanges if node.exchange == Exchange.SAME]
        self.sent = [node for node in wave.exchanges if node.exchange != Exchange.SAME]
        self.once = [node for node in wave.nodes if not node.per_piece]
        self.once_inputs = ports_from_outside(self.once, results)
        self.wanted = [node.inputs[0] for node in (*self.same, *self.sent)]
        self.wanted += self.update.from_pieces if self.update else []
        last = [port.node for port in self.wanted if _is_work_of_piece(port.node)]
        self.for_pieces = in_order(last, lambda node: filter(_is_work_of_piece, node.sources))
        self.piece_inputs = ports_from_outside(self.for_pieces, self.wanted)
        self.late = self.update.whole_lookups if self.update else []
        self.results = results
        self.kept: list[Port] = []
        self.needed_later: set[Port] = set()
        self.once_segment: Segment | None = None
        self.piece_segments: dict[tuple[int, bool], Segment] = {}


class ManyPieces:
    def __init__(self, plan: Plan, updates: Sequence[UpdateStandIn], setting: Setting) -> None:
        self._plan = plan
        self._updates = dict(zip(plan.updates, updates, strict=True))
        self._setting = setting
        self._rounds = [_Round(wave, plan.results if wave is plan.waves[-1] else []) for wave in plan.waves]
        needed: set[Port] = set()
        for own in reversed(self._rounds):
            own.needed_later = set(needed)
            needed.update(own.piece_inputs, own.late)
            own.kept = [port for node in own.once for port in node.ports if port in needed]
            own.kept += [port for port in own.late if port.node.is_constant]
            needed.update(own.once_inputs)
        self._specs: dict[Port, tf.TensorSpec] = {}
        self._takes_pieces_once = sum(bool(own.wanted) for own in self._rounds) <= 1

    def _build_once(self, own: _Round, emitter: Emitter) -> Any:
        emitter.add(own.once)
        later = [update for update in self._plan.updates if update.wave >= self._rounds.index(own)]
        kept = [
            kept_past(later if port in own.needed_later else [], port, emitter[port]) for port in own.kept
        ]
        return kept, emitter.tensors(own.results)

    def _build_for_piece(self, own: _Round, emitter: Emitter) -> Any:
        add_work_of_piece(emitter, own.for_pieces, own.wanted, self._setting.xla)
        same, sent = ([emitter[node.inputs[0]] for node in nodes] for nodes in (own.same, own.sent))
        return same, sent, packed_for(own.update, self._updates[own.update], emitter) if own.update else None

    def prepare(self, piece: Piece) -> None:
        if (piece.size, piece.counts) in self._rounds[0].piece_segments:
            return
        specs = self._specs
        specs.update(argument_specs(self._plan.arguments, piece))
        for own in self._rounds:
            if own.once_segment is None and (own.once or own.results or own.kept):
                own.once_segment = Segment(own.once_inputs, specs, piece, partial(self._build_once, own))
                specs.update(
                    zip(own.kept, map(tf.TensorSpec.from_tensor, own.once_segment.outputs[0]), strict=True)
                )
            segment = Segment(own.piece_inputs, specs, piece, partial(self._build_for_piece, own))
            own.piece_segments[piece.size, piece.counts] = segment
            for node in (*own.same, *own.sent):
                specs[node.ports[0]] = tf.TensorSpec(node.value.shape, node.value.dtype)
            if own.update:
                specs[own.update.ports[0]] = tf.TensorSpec([None], tf.float32)

    def _round(
        self, own: _Round, values: dict[Port, Any], pieces: Iterable[OwnPiece], late: list[Any]
    ) -> Iterator[Any]:
        """Yields what each piece has packed. By its end the exchanges are done, and `late` is filled."""
        collection = Collection(own.sent, self._setting.cluster, self._setting.in_fixed_order)
        for piece, arguments in pieces:
            self.prepare(piece)
            values.update(argument_values(self._plan.arguments, arguments))
            same, sent, *packed = own.piece_segments[piece.size, piece.counts](values, piece.start)
            values.update((node.ports[0], value) for node, value in zip(own.same, same, strict=True))
            collection.add([value.numpy() for value in sent], piece.counts)
            if piece.counts:
                yield packed.pop()  # No name here holds the gradients then, so the update can free them.
        start = time.perf_counter()
        values.update(
            (node.ports[0], value) for node, value in zip(own.sent, collection.finish(), strict=True)
        )
        self._setting.on_exchange(time.perf_counter() - start)
        late += [values[port] for port in own.late]
        for port in values.keys() - own.needed_later:
            del values[port]

    def __call__(self, given: Iterable[OwnPiece]) -> list[tf.Tensor]:
        """Runs the step on the pieces, of which there must be at least one, and returns its results.

        With one round, each piece is read only when its turn has come.
        """
        pieces = iter(given)
        first = next(pieces)
        self.prepare(first.piece)
        values = argument_values(self._plan.arguments, first.arguments)
        all_pieces: Iterable[OwnPiece] = itertools.chain([first], pieces)
        if not self._takes_pieces_once:
            all_pieces = list(all_pieces)
        results: list[tf.Tensor] = []
        for own in self._rounds:
            if own.once_segment:
                kept, results = own.once_segment(values, 0)
                values.update(zip(own.kept, kept, strict=True))
                del kept
            late: list[Any] = []
            packed = self._round(own, values, all_pieces if own.wanted else (), late)
            if own.update:
                sums = self._updates[own.update](packed, partial(whole_lookups_of, own.update, late))
                values[own.update.ports[0]] = as_riders(sums)
            else:
                deque(packed, maxlen=0)
        deque(all_pieces, maxlen=0)  # The feed goes on only once all have been taken.
        return results
