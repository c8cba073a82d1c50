"""Runs a plan where no rank has more than one piece, with one function for all between two updates."""

import time
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from hvdtrain.train.splitting.exchanging import Collection, add_sums_on_gpu, can_stay_on_gpu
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
from hvdtrain.upstream.tensorflow_internals import weakly


class _Marks(NamedTuple):
    """The tokens that chain the exchanges on the host and on the GPU.

    Each exchange takes the mark of the one before, so that all ranks make them all, in one order.
    """

    on_host: tf.Tensor
    on_gpu: tf.Tensor | None = None


class _Stage:
    """The waves up to an update, or up to the end."""

    def __init__(self, waves: list[Wave], results: list[Port]) -> None:
        self.waves = waves
        self.update = waves[-1].update
        self.nodes = [node for wave in waves for node in (*wave.nodes, *wave.exchanges)]
        self.wanted = self.update.inputs if self.update else results
        self.inputs = ports_from_outside(self.nodes, self.wanted)
        self.needed_later: set[Port] = set()
        self.kept: list[Port] = []


class OnePiece:
    def __init__(self, plan: Plan, updates: Sequence[UpdateStandIn], setting: Setting) -> None:
        self._plan = plan
        self._updates = updates
        self._setting = setting
        ends = [*(update.wave + 1 for update in plan.updates), len(plan.waves)]
        self._stages = [
            _Stage(plan.waves[start:end], plan.results) for start, end in zip([0, *ends], ends, strict=False)
        ]
        for number, stage in enumerate(self._stages):
            stage.needed_later = {port for later in self._stages[number + 1 :] for port in later.inputs}
            stage.kept = [port for node in stage.nodes for port in node.ports if port in stage.needed_later]
        self._called_by_graphs: list[Any] = []
        self._segments: dict[tuple[int, bool, int | None], list[Segment]] = {}

    def prepare(self, piece: Piece) -> list[Segment]:
        fixed_start = piece.start if self._setting.xla else None
        key = piece.size, piece.counts, fixed_start
        if key not in self._segments:
            specs = argument_specs(self._plan.arguments, piece)
            segments = []
            for number, stage in enumerate(self._stages):
                segments.append(
                    Segment(stage.inputs, specs, piece, partial(self._build, number, fixed_start))
                )
                specs.update(
                    zip(stage.kept, map(tf.TensorSpec.from_tensor, segments[-1].outputs[0]), strict=True)
                )
                if stage.update:
                    specs[stage.update.ports[0]] = tf.TensorSpec([None], tf.float32)
            self._segments[key] = segments
        return self._segments[key]

    def _build(self, number: int, fixed_start: int | None, emitter: Emitter) -> Any:
        stage = self._stages[number]
        across = [
            port
            for node in stage.nodes
            for port in node.inputs
            if node.exchange or node.wave != port.node.wave
        ]
        wanted = [*across, *stage.kept, *stage.wanted]
        marks = _Marks(emitter.piece.start)
        if fixed_start is not None:
            emitter.piece = emitter.piece._replace(start=tf.constant(fixed_start))
        for wave in stage.waves:
            if self._setting.xla:
                emitter.add(node for node in wave.nodes if not node.per_piece)
                add_work_of_piece(emitter, [node for node in wave.nodes if node.per_piece], wanted, xla=True)
            else:
                emitter.add(wave.nodes)
            marks = self._add_exchanges(emitter, wave.exchanges, marks)
        kept = [kept_past(self._plan.updates[number:], port, emitter[port]) for port in stage.kept]
        if stage.update is None:
            return kept, emitter.tensors(self._plan.results), None, marks
        packed = packed_for(stage.update, self._updates[number], emitter)
        return kept, emitter.tensors(stage.update.whole_lookups), packed, marks

    def _add_exchanges(self, emitter: Emitter, nodes: list[Node], marks: _Marks) -> _Marks:
        sent = []
        for node in nodes:
            if node.exchange == Exchange.SAME or self._setting.cluster.size == 1:
                emitter.known[node.ports[0]] = emitter[node.inputs[0]]
            else:
                sent.append(node)
        if not sent:
            return marks
        if self._setting.cluster.backend.gpu_link and all(map(can_stay_on_gpu, sent)):
            return marks._replace(on_gpu=add_sums_on_gpu(emitter, sent, self._setting.cluster, marks.on_gpu))
        # An exchange on the host blocks the one thread for ops, so a rank must first have joined the sums
        # that others wait for.
        with tf.control_dependencies([] if marks.on_gpu is None else [marks.on_gpu]):
            return marks._replace(on_host=self._add_exchange_on_host(emitter, sent, marks.on_host))

    def _add_exchange_on_host(self, emitter: Emitter, sent: list[Node], token: tf.Tensor) -> tf.Tensor:
        self._called_by_graphs.append(partial(self._exchange, sent, emitter.piece.counts))
        exchange = weakly(self._called_by_graphs[-1])
        inputs = [emitter[node.inputs[0]] for node in sent]
        dtypes = [tf.int32, *(node.value.dtype for node in sent)]
        token, *outputs = tf.nest.flatten(
            tf.numpy_function(exchange, [token, *inputs], dtypes, stateful=False)
        )
        for node, output in zip(sent, outputs, strict=True):
            output.set_shape(node.value.shape)
            emitter.known[node.ports[0]] = output
        return token

    def _exchange(self, nodes: list[Node], counts: bool, token: np.ndarray, *values: Any) -> list[np.ndarray]:
        start = time.perf_counter()
        collection = Collection(nodes, self._setting.cluster, in_fixed_order=False)
        collection.add(values, counts)
        whole = collection.finish()
        self._setting.on_exchange(time.perf_counter() - start)
        return [token, *whole]

    def __call__(self, pieces: Iterable[OwnPiece]) -> list[tf.Tensor]:
        ((piece, arguments),) = pieces
        values = argument_values(self._plan.arguments, arguments)
        *segments, last = self.prepare(piece)
        for stage, segment, updating in zip(self._stages, segments, self._updates, strict=False):
            assert stage.update is not None
            kept, lookups, *packed, _ = segment(values, piece.start)
            values = {port: value for port, value in values.items() if port in stage.needed_later}
            values.update(zip(stage.kept, kept, strict=True))
            if not (piece.counts or updating.sums_in_pass):
                packed.clear()
            # `packed` has at most one item. It is popped, so that the update alone holds the gradients, and
            # can free them.
            sums = updating(
                (packed.pop() for _ in range(len(packed))), partial(whole_lookups_of, stage.update, lookups)
            )
            values[stage.update.ports[0]] = as_riders(sums)
        return last(values, piece.start)[1]
