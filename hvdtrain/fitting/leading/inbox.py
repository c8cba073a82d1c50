"""How each rank gets its share of a batch. It reads files itself, and the lead deals out all else."""

from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from hvdtrain.cluster.cluster import Cluster
from hvdtrain.cluster.lead import Lead
from hvdtrain.cluster.transport import Transport
from hvdtrain.data.feeding.feed import MicroBatch, StepData
from hvdtrain.data.feeding.shares import BatchShare
from hvdtrain.fitting.batch import BatchLayout
from hvdtrain.fitting.division import Division
from hvdtrain.fitting.input_feed import EpochFeed
from hvdtrain.fitting.inputs.base import Input, Share, Span
from hvdtrain.fitting.inputs.scattering import scattered
from hvdtrain.fitting.leading import own_reading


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
    """Every rank has one. `feed` is the lead's, which from now on gives the lead's share of each batch."""

    def __init__(self, cluster: Cluster, lead: Lead | None = None, feed: EpochFeed | None = None) -> None:
        self.feed = _as_on_lead(cluster, feed)
        self.signature = self.feed.data.signature(Cluster(Transport()))
        self._cluster = cluster
        self._lead: Any = lead
        self._micro_batches: list[MicroBatch] = []
        self._own: Input | None = None
        self._shares: Generator[Share, None, None] | None = None
        recipe, surroundings = cluster.broadcast(
            [own_reading.recipe_for(feed.data), own_reading.surroundings()] if feed else None
        )
        if recipe:
            own_reading.adopt(**surroundings)
            self._own = own_reading.opened(recipe, cluster)
        self.feed.shares = self._read_by_each if recipe else self._dealt  # type: ignore[method-assign]

    def _read_by_each(self, span: Span) -> Generator[Share, None, None]:
        self._lead.on_all_ranks(Inbox.open, self, span)
        while share := self._lead.on_all_ranks(Inbox.read, self):
            yield share

    def open(self, span: Sequence[Any]) -> None:
        assert self._own is not None
        if self._shares:
            self._shares.close()
        self._shares = self._own.shares(Span(*span), self.feed.division)

    def read(self) -> Share | None:
        assert self._shares is not None
        share = next(self._shares, None)
        self._micro_batches = share.micro_batches if share and not self._lead else []
        return share

    def _dealt(self, span: Span) -> Generator[Share, None, None]:
        """The lead reads before it gives the order, so an error in the script's code can be caught."""
        data, division = self.feed.data, self.feed.division
        with closing(data.shares(span, Division(BatchShare(data.batch_size), is_whole=True))) as batches:
            for batch in batches:
                ((rows, _),) = batch.micro_batches
                leaves = data.layout.leaves_in(rows)
                ranks = range(self._cluster.size)
                by_rank = [data.micro_batches(leaves, division.pieces(batch.samples, rank)) for rank in ranks]
                self._lead.on_all_ranks(Inbox.receive, self, by_rank=by_rank)
                yield batch._replace(micro_batches=by_rank[0])

    def receive(self, by_rank: Sequence[list[MicroBatch]] = ()) -> None:
        _, own = scattered(self._cluster, self.feed.data.layout, [], by_rank)
        self._micro_batches = [] if self._lead else own

    def take(self, samples: int) -> StepData:
        """Returns a helper's share of the batch that came last."""
        micro_batches, self._micro_batches = self._micro_batches, []
        return StepData(samples, iter(micro_batches))

    def close(self) -> None:
        for own in (self._shares, self._own):
            if own:
                own.close()
