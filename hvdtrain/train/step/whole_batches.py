"""Runs a function of the whole batch, when each rank holds some pieces of that batch."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from hvdtrain.cluster.cluster import Cluster
from hvdtrain.cluster.devices import own_gpu
from hvdtrain.cluster.garbage import without_garbage_collection
from hvdtrain.data.feeding.feed import Batching, StepData
from hvdtrain.errors import InputError
from hvdtrain.train.splitting.labels import PARTIAL, WHOLE, Label, Piece, Split
from hvdtrain.train.splitting.many_pieces import ManyPieces
from hvdtrain.train.splitting.nodes import Node
from hvdtrain.train.splitting.one_piece import OnePiece
from hvdtrain.train.splitting.segments import OwnPiece, Setting, UpdateStandIn
from hvdtrain.train.splitting.waves import Plan, UpdateRequest, let_sums_ride, plan_for
from hvdtrain.train.step.batch_signature import BatchSignature, ShapeKey, fitted, padded_end_to_end
from hvdtrain.train.step.batchnorm import Statistics
from hvdtrain.train.step.tracing import Controls, Manner, Trace, Traces
from hvdtrain.upstream.tensorflow_graphs import captured

# It returns what does the update, and how many values may ride along.
UpdateFor = Callable[[Trace, UpdateRequest], tuple[UpdateStandIn, int]]


class Program(NamedTuple):
    trace: Trace
    plan: Plan
    run: OnePiece | ManyPieces


class _Given(NamedTuple):
    start: int
    arrays: list[Any]


def _own_pieces(signature: BatchSignature, data: StepData) -> Iterator[_Given]:
    return (_Given(start, signature.arrays_in(rows)) for rows, start in data.micro_batches)


def whole_batch(signature: BatchSignature, pieces: Sequence[Sequence[Any]], cluster: Cluster) -> list[Any]:
    """Returns the arrays of the whole batch on every rank."""
    count = len(signature.slots)
    arrays = [
        array
        for rank in cluster.gather_arrays([np.asarray(own) for piece in pieces for own in piece])
        for array in rank
    ]
    if len(arrays) == count:
        return arrays
    everyones = [arrays[start : start + count] for start in range(0, len(arrays), count)]
    if signature.joined:
        return signature.joined(everyones)
    by_slot = zip(*everyones, strict=True)
    return [
        padded_end_to_end(parts, slot.padding) for parts, slot in zip(by_slot, signature.slots, strict=True)
    ]


def _no_updates(trace: Trace, request: UpdateRequest) -> tuple[UpdateStandIn, int]:
    raise InputError("model: its test_step applies gradients. Do that in train_step, or in a callback.")


class WholeBatches:
    """Runs a traced function on batches whose pieces are spread over the ranks.

    All ranks call it alike, since a batch of a new shape makes them all trace and plan again.
    """

    def __init__(
        self,
        tracer: Traces,
        batching: Batching,
        cluster: Cluster,
        statistics: Statistics = Statistics.BATCH,
        update_for: UpdateFor = _no_updates,
        on_exchange: Callable[[float], None] = lambda seconds: None,
    ) -> None:
        self.tracer = tracer
        self.signature = tracer.signature
        self.statistics = statistics
        self.xla = False
        self.ranks = cluster.size
        self._batching = batching
        self._cluster = cluster
        self._update_for = update_for
        self._on_exchange = on_exchange
        self._programs: dict[tuple[ShapeKey, bool], Program] = {}
        self._made_up: list[Any] | None = None

    def is_cut(self, samples: int) -> bool:
        share = self._batching.share
        has_pieces = self._cluster.size > 1 or share.exact or samples > (share.micro_batch_size or samples)
        return has_pieces and samples > 1 and self.signature.is_separable

    def takes_rounds(self, samples: int) -> bool:
        """Returns whether some rank may have several pieces. An exact run's bits must not depend on that."""
        share = self._batching.share
        most = (share.micro_batch_size or math.inf) * share.ranks
        return self.is_cut(samples) and (share.exact or max(samples, share.batch_size) > most)

    def _key(self, samples: int, shapes: Sequence[Sequence[int]] | None) -> ShapeKey:
        signature = self.signature
        # A batch may fit into a GPU only under XLA, which needs to know its size.
        needs_size = self.is_cut(samples) or (self.xla and own_gpu())
        is_open = signature.may_open_samples and samples != signature.usual_samples and not needs_size
        return signature.key(None if is_open else samples, shapes)

    def _manner(self, samples: int, xla: bool) -> Manner:
        is_cut = self.is_cut(samples)
        return Manner(self.statistics if is_cut else Statistics.BATCH, is_cut, xla)

    def usual_trace(self) -> Trace:
        samples = self.signature.usual_samples
        return self.tracer(self._key(samples, None), self._manner(samples, False))

    def program(self, samples: int, shapes: Sequence[Sequence[int]] | None = None) -> Program:
        key = self._key(samples, shapes)
        # XLA would compile an open shape anew for each value that it takes.
        xla = self.xla and not any(None in shape for shape in key)
        if (key, xla) not in self._programs:
            trace = self.tracer(key, self._manner(samples, xla))
            self._programs[key, xla] = self._planned(trace, samples, xla)
        return self._programs[key, xla]

    @without_garbage_collection()
    def _planned(self, trace: Trace, samples: int, xla: bool) -> Program:
        is_cut, in_rounds = self.is_cut(samples), self.takes_rounds(samples)
        inputs, count = trace.graph.inputs, len(self.signature.slots)
        of_samples = inputs[len(Controls._fields) :][:count]
        of_batch: Label = Split() if is_cut and self.signature.is_dense else WHOLE
        labels = [PARTIAL if is_cut else WHOLE, WHOLE, *[of_batch] * count]
        arguments = [
            Node(None, [], [(value, label)], per_piece=label != WHOLE or (value in of_samples and not is_cut))
            for value, label in zip(inputs, labels, strict=False)
        ]
        constants = [
            Node(None, [], [(value, WHOLE)], partial(_captured, tensor), is_constant=True)
            for value, tensor in zip(inputs[len(arguments) :], trace.captured, strict=True)
        ]
        plan = plan_for(
            trace.graph, arguments, constants, of_samples, samples if is_cut else None, in_rounds or xla
        )
        updates: list[UpdateStandIn] = []

        def room_for(request: UpdateRequest) -> int:
            updating, room = self._update_for(trace, request)
            updates.append(updating)
            return room

        let_sums_ride(plan, room_for)
        setting = Setting(self._cluster, self._batching.share.exact, xla, self._on_exchange)
        return Program(trace, plan, (ManyPieces if in_rounds else OnePiece)(plan, updates, setting))

    def _made_up_arrays(self) -> list[Any]:
        if self._made_up is None:
            self._made_up = self.signature.arrays_in(self._batching.example(1))
        return self._made_up

    def _agreed_sizes(self, pieces: Sequence[_Given]) -> list[list[int]]:
        """Returns the sizes of a sample in each array, as they would be in the whole batch."""
        counts = [len(slot.shape) - 1 for slot in self.signature.slots]
        own = [[size for array in piece.arrays for size in array.shape[1:]] for piece in pieces]
        longest = np.max([[0] * sum(counts), *own], axis=0)
        if self._cluster.size > 1:
            longest = self._cluster.max(longest)
        return [part.tolist() for part in np.split(longest.astype(int), np.cumsum(counts)[:-1])]

    def _dense_pieces(self, data: StepData, controls: Controls) -> tuple[Iterator[OwnPiece], Any]:
        paddings = [slot.padding for slot in self.signature.slots]
        given: Iterable[_Given] = _own_pieces(self.signature, data)
        sizes = None
        if not self.signature.has_fixed_shapes:
            given = list(given)
            sizes = self._agreed_sizes(given)

        def own(start: int, arrays: list[Any], counts: bool) -> OwnPiece:
            if sizes is not None:
                arrays = list(map(fitted, arrays, sizes, paddings))
            return OwnPiece(Piece(data.samples, len(arrays[0]), start, counts), [*controls, *arrays])

        def pieces() -> Iterator[OwnPiece]:
            has_any = False
            for start, arrays in given:
                has_any = True
                yield own(start, arrays, True)
                self._cluster.tick()
            if not has_any:
                yield own(0, self._made_up_arrays(), False)

        return pieces(), sizes and [[data.samples, *own] for own in sizes]

    def _joined_pieces(self, data: StepData, controls: Controls) -> tuple[Iterator[OwnPiece], Any]:
        """Gives every rank the whole batch, and returns this rank's pieces and the arrays' shapes.

        The costly ops are still split, if the batch has rows of samples.
        """
        given = list(_own_pieces(self.signature, data))
        arrays = whole_batch(self.signature, [piece.arrays for piece in given], self._cluster)
        pieces = [Piece(data.samples, len(own[0]), start) for start, own in given]
        if not self.is_cut(data.samples):
            pieces = [Piece(1, 1, 0, self._cluster.rank == 0)]
        pieces = pieces or [Piece(data.samples, 1, 0, False)]
        return (OwnPiece(piece, [*controls, *arrays]) for piece in pieces), [array.shape for array in arrays]

    def __call__(self, data: StepData, controls: Controls) -> Any:
        """Returns the function's results for the whole batch."""
        if self._cluster.size == 1 and not self.is_cut(data.samples):
            ((_, arrays),) = _own_pieces(self.signature, data)
            pieces: Iterator[OwnPiece] = iter([OwnPiece(Piece(1, 1, 0), [*controls, *arrays])])
            shapes = [tuple(array.shape) for array in arrays]
        elif self.is_cut(data.samples) and self.signature.is_dense:
            pieces, shapes = self._dense_pieces(data, controls)
        else:
            pieces, shapes = self._joined_pieces(data, controls)
        program = self.program(data.samples, shapes)
        return tf.nest.pack_sequence_as(program.trace.results, program.run(pieces))


def _captured(tensor: tf.Tensor, piece: Piece) -> list[tf.Tensor]:
    return [captured(tensor)]
