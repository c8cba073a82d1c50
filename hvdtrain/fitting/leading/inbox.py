"""How each rank gets its share of a batch, when only the lead has the data that the script has given."""

from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from hvdtrain.cluster.cluster import Cluster
from hvdtrain.cluster.lead import Lead
from hvdtrain.cluster.transport import Transport
from hvdtrain.config.data_settings import DataConfig
from hvdtrain.config.settings import plain
from hvdtrain.data.feeding.feed import MicroBatch, StepData
from hvdtrain.data.feeding.shares import BatchShare
from hvdtrain.fitting.batch import Batch, BatchLayout, Leaves, leaves_of, samples_of
from hvdtrain.fitting.division import Division
from hvdtrain.fitting.input_feed import EpochFeed
from hvdtrain.fitting.inputs.base import Input, Share, Span
from hvdtrain.fitting.inputs.reading import Reading
from hvdtrain.fitting.inputs.scattering import scattered

_OF_READING = ("key", "seed", "class_weight")


class CutBatch(NamedTuple):
    samples: int
    by_rank: list[list[MicroBatch]]


def _kind(leaf: Any) -> list[Any]:
    if isinstance(leaf, tf.RaggedTensor):
        return ["ragged", 1 + leaf.ragged_rank]
    return ["sparse", 3] if isinstance(leaf, tf.SparseTensor) else ["dense", 1]


def _leaf_from(kind: str, parts: Sequence[np.ndarray]) -> Any:
    if kind == "ragged":
        return tf.RaggedTensor.from_nested_row_splits(parts[0], parts[1:], validate=False)
    return tf.SparseTensor(*parts) if kind == "sparse" else parts[0]


class _Received(Input):
    """What a helper knows of the lead's data: its first batch, without the nesting."""

    def __init__(self, layout: BatchLayout, batch_size: int, has_fixed_shapes: bool) -> None:
        self.layout, self.batch_size, self.has_fixed_shapes = layout, batch_size, has_fixed_shapes

    def describe(self) -> str:
        raise NotImplementedError("Only the lead describes the data.")

    def shares(self, span: Span, division: Division) -> Generator[Share, None, None]:
        raise NotImplementedError("Only the lead reads the data.")


def _as_on_lead(cluster: Cluster, feed: EpochFeed | None) -> EpochFeed:
    facts, arrays = None, []
    if feed:
        data, layout = feed.data, feed.data.layout
        kinds = list(map(_kind, layout.example))
        facts = [
            kinds,
            data.batch_size,
            data.has_fixed_shapes,
            vars(feed.division.share),
            feed.division.is_whole,
        ]
        arrays = list(layout.rows(layout.example).values())[1:]
    kinds, batch_size, has_fixed_shapes, share, is_whole = cluster.broadcast(facts)
    given = iter(cluster.broadcast_arrays(arrays))
    if feed:
        return feed
    leaves = tuple(_leaf_from(kind, [next(given) for _ in range(count)]) for kind, count in kinds)
    division = Division(replace(BatchShare(**share), rank=cluster.rank), is_whole)
    return EpochFeed(
        _Received(BatchLayout(leaves, "x"), batch_size, has_fixed_shapes), division, None, cluster.rank
    )


class Inbox:
    """Brings each rank its share of every batch. Every rank has an inbox.

    In this class the lead reads whole batches and deals them out; subclasses share that work.
    `feed` is the lead's, which from now on gets its batches from here.
    """

    def __init__(self, cluster: Cluster, lead: Lead | None = None, feed: EpochFeed | None = None) -> None:
        alone = Cluster(Transport())
        self.feed = _as_on_lead(cluster, feed)
        self.feed.reader = self.shares
        self.is_left_alone = True  # If so, no callback or setting acts between the steps of an epoch.
        self.signature = self.feed.data.signature(alone)
        self._cluster = cluster
        self._lead: Any = lead
        self._received: deque[Iterator[MicroBatch]] = deque(maxlen=2)
        facts = feed and plain({name: getattr(feed.data.reading, name) for name in _OF_READING})
        self._reading = Reading(cluster=alone, data=DataConfig(), **cluster.broadcast(facts))

    def shares(self, span: Span) -> Generator[Share, None, None]:
        """Reads each batch on the lead, deals it out, and yields the lead's share.

        The lead reads before it gives the order, so an error in the script's code can be caught.
        """
        data = self.feed.data
        with closing(data.shares(span, Division(BatchShare(data.batch_size), is_whole=True))) as batches:
            for batch in batches:
                ((rows, _),) = batch.micro_batches
                made = self._cut_for_all(data.layout.leaves_in(rows))
                _, own = self._lead.on_all_ranks(Inbox.spread, self, 0, made=made)
                yield batch._replace(micro_batches=own)

    def _leaves_of(self, batch: Batch) -> Leaves:
        return leaves_of(self._reading.prepared(batch))

    def _cut_for_all(self, leaves: Leaves) -> CutBatch:
        samples, division = samples_of(leaves), self.feed.division
        pieces = (division.pieces(samples, rank) for rank in range(self._cluster.size))
        return CutBatch(samples, [self.feed.data.micro_batches(leaves, own) for own in pieces])

    def _keep(self, micro_batches: list[MicroBatch]) -> list[MicroBatch]:
        """Keeps a helper's micro-batches for `take`. The lead's reach its step through its feed."""
        if not self._lead:
            self._received.append(self.feed.arriving(micro_batches))
        return micro_batches

    def spread(self, maker: int, made: CutBatch | None = None) -> tuple[int, list[MicroBatch]]:
        """Deals out the batch that rank `maker` has made, and returns its size and this rank's share.

        The size is 0 if that rank has made no batch.
        """
        samples, by_rank = made or (0, [[]] * self._cluster.size)
        (samples,), own = scattered(self._cluster, self.feed.data.layout, [samples], by_rank, maker)
        return samples, self._keep(own) if samples else own

    def take(self, samples: int, has_read_ahead: bool = False) -> StepData:
        """Returns a helper's share of the batch that came last, or of the one before that."""
        while len(self._received) > 1 + has_read_ahead:
            self._received.popleft()
        return StepData(samples, self._received.popleft())
