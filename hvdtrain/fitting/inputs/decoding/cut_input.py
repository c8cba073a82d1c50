"""A script's pipeline whose costly maps run apart from its head. A resume skips batches without them."""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple, TypeVar

import tensorflow as tf

from hvdtrain.cluster.placement import usable_cores
from hvdtrain.data.feeding.shares import BatchShare
from hvdtrain.data.seeds import Purpose, derive
from hvdtrain.fitting.batch import BatchLayout, Leaves, samples_of
from hvdtrain.fitting.division import Division
from hvdtrain.fitting.inputs.base import Input, Share, Span
from hvdtrain.fitting.inputs.decoding.cutting_pipelines import Cut
from hvdtrain.fitting.inputs.decoding.decoder import Decoder, recipe_of
from hvdtrain.fitting.inputs.pipelines import PipelineInput, batches_described
from hvdtrain.fitting.inputs.reading import Reading
from hvdtrain.fitting.inputs.stream_readers import DatasetReader, has_fixed_samples

T = TypeVar("T")

BATCHES_AHEAD = 2


class HeadBatch(NamedTuple):
    key: int  # The batch's random draws follow from this key.
    leaves: Leaves
    share: Share


def started_ahead(items: Iterable[T], start: Callable[[T], None], ahead: int) -> Iterator[T]:
    """Yields each item once `start` has been called for it, and for `ahead` items after it."""
    started: deque[T] = deque()
    for item in items:
        start(item)
        started.append(item)
        if len(started) > ahead:
            yield started.popleft()
    yield from started


class CutInput(Input):
    is_replayed = True

    def __init__(self, dataset: tf.data.Dataset, cut: Cut, reading: Reading) -> None:
        self.reading = reading
        self.recipe, self.arrays = recipe_of(cut, dataset.element_spec)
        self.has_fixed_shapes = has_fixed_samples(dataset)
        # Otherwise one rank makes each batch whole, since its samples may depend on each other.
        self.goes_by_sample = self.has_fixed_shapes and not cut.of_batches
        self._dataset = dataset  # The head shares its generators and its Python functions.
        of_head = replace(reading, class_weight=None, batch_size=None)
        self._head = head = PipelineInput(DatasetReader(cut.head, of_head), of_head)
        self.first_of_head = head.layout.example
        self.length, self.is_endless = head.length, head.is_endless
        self.slow_reading = (
            cut.in_the_way and f"Rank 0 alone runs the start of {reading.key}: {cut.in_the_way}."
        )
        self._submit(HeadBatch(self._key(0, 0), head.layout.example, Share(head.batch_size, [], False)))
        self.layout = BatchLayout(reading.prepared(self._decoder.result()), reading.key)
        self.batch_size = samples_of(self.layout.example)
        reading.warn_of_unused_batch_size(self.batch_size)
        self.close()

    @cached_property
    def _decoder(self) -> Decoder:
        return Decoder(self.recipe, self.arrays, len(usable_cores()))

    def _key(self, pass_number: int, position: int) -> int:
        return derive(
            self.reading.seed, Purpose.TRANSFORM, int(self.reading.is_training), pass_number, position
        )

    def _submit(self, batch: HeadBatch) -> None:
        self._decoder.submit(batch.key, range(batch.share.samples), batch.leaves)

    def describe(self) -> str:
        return batches_described(self)

    def head_batches(self, span: Span) -> Generator[HeadBatch, None, None]:
        head = self._head
        with closing(head.shares(span, Division(BatchShare(head.batch_size), is_whole=True))) as shares:
            for position, share in zip(itertools.count(span.first), shares):
                ((rows, _),) = share.micro_batches
                yield HeadBatch(self._key(span.number, position), head.layout.leaves_in(rows), share)

    def shares(self, span: Span, division: Division) -> Generator[Share, None, None]:
        self._decoder.discard()
        with closing(self.head_batches(span)) as batches:
            for batch in started_ahead(batches, self._submit, BATCHES_AHEAD):
                leaves = self.layout.leaves(self.reading.prepared(self._decoder.result()))
                samples = samples_of(leaves)
                own = self.micro_batches(leaves, division.pieces(samples, 0))
                yield batch.share._replace(samples=samples, micro_batches=own)

    def end_fit(self, span: Span) -> None:
        self._head.end_fit(span)

    def close(self) -> None:
        if decoder := vars(self).pop("_decoder", None):
            decoder.close()
