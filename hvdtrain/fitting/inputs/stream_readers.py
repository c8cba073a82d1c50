"""Reading batches that come only one after the other, as from a generator or a `tf.data` pipeline."""

import copy
import itertools
import threading
import warnings
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import lru_cache, partial
from typing import Any

import tensorflow as tf

from hvdtrain.cluster.placement import usable_cores
from hvdtrain.fitting.batch import Batch, leaves_of
from hvdtrain.fitting.inputs.base import Span, quick_digests, read_ahead
from hvdtrain.fitting.inputs.readers import Reader
from hvdtrain.fitting.inputs.reading import Reading
from hvdtrain.train.step.kernel_choice import unrepeatable_ops_refused
from hvdtrain.upstream.tensorflow_datasets import unseeded_ops

_END = object()
_NOTABLE_REPLAY = 10_000


class _Cursor:
    """An iterator that knows how far it has come, and whether there is more."""

    def __init__(self, batches: Iterator[Batch]) -> None:
        self._batches = batches
        self._held: list[Batch] = []
        self.position = 0
        self.origin = 0  # The fit under way began at this position, in a generator that several fits share.

    def peek(self) -> Batch:
        if not self._held:
            self._held.append(next(self._batches, _END))
        return self._held[0]

    def take(self) -> Batch:
        self.peek()
        self.position += 1
        return self._held.pop()


def _next_copy(iterator: Iterator[Batch]) -> Batch:
    batch = next(iterator, _END)
    return batch if batch is _END else copy.deepcopy(batch)


def _on_a_thread(iterator: Iterator[Batch]) -> Iterator[Batch]:
    return read_ahead(itertools.repeat(partial(_next_copy, iterator)))


@lru_cache(maxsize=8)
def _cursor_of(generator: Iterator[Batch], prefetch: bool) -> _Cursor:
    """Returns the cursor that all fits share for a generator, so that no batch read ahead is lost."""
    return _Cursor(_on_a_thread(generator) if prefetch else iter(partial(_next_copy, generator), None))


class StreamReader(Reader):
    """Reads batches that come only one after the other. A resume reads past those that were trained on."""

    def __init__(self, open_pass: Callable[[], Iterator[Batch]], reading: Reading) -> None:
        self._open_pass = open_pass
        self.reading = reading
        self._number = 0
        self._cursor = self._first_cursor()
        first = self._cursor.peek()
        self.first = None if first is _END else reading.prepared(first)

    def _first_cursor(self) -> _Cursor:
        return _Cursor(self._open_pass())

    def _after_pass(self) -> None:
        """Is called before the next pass is opened."""

    def _go_to_pass(self, span: Span) -> None:
        if self.can_restart and (self._number != span.number or self._cursor.position > span.first):
            # Every pass is opened, since a pipeline's shuffling follows the number of its iterators.
            for _ in range(max(1, span.number - self._number)):
                self._after_pass()
                self._cursor = _Cursor(self._open_pass())
            self._number = span.number

    def _read_past(self, span: Span) -> None:
        cursor, reading = self._cursor, self.reading
        target = cursor.origin + span.first
        if cursor.position >= target or not reading.data.replay:
            cursor.position = target
            return
        if target - cursor.position > _NOTABLE_REPLAY:
            warnings.warn(
                f"{reading.key}: reading past the {target - cursor.position:,} batches that were trained on. "
                "If the pipeline draws at random for ever, data.replay=false spares that.",
                stacklevel=1,
            )
        while cursor.position < target and cursor.peek() is not _END:
            last = cursor.take()
            reading.cluster.tick()
        if cursor.position == target and span.digests:
            leaves = leaves_of(reading.prepared(last))
            # One array that is the same will do: images may be augmented anew, while their labels stay.
            if not any(now == then for now, then in zip(quick_digests(leaves), span.digests, strict=False)):
                warnings.warn(
                    f"{reading.key}: the pipeline gives other batches than before the stop, so the epoch "
                    "under way may see some samples twice and miss others. It repeats only if it is seeded, "
                    "and nothing else goes over it meanwhile.",
                    stacklevel=1,
                )

    def read(self, span: Span) -> Generator[tuple[Batch, bool], None, None]:
        self._go_to_pass(span)
        self._read_past(span)
        cursor = self._cursor
        for _ in itertools.repeat(None) if span.limit is None else range(span.limit):
            if cursor.peek() is _END:
                return
            batch = self.reading.prepared(cursor.take())
            if self.length is None and not self.is_endless:
                yield batch, cursor.peek() is _END
            else:
                yield batch, cursor.position == self.length

    def extra_pass(self) -> Iterable[Batch]:
        return map(
            self.reading.prepared, itertools.takewhile(lambda batch: batch is not _END, self._open_pass())
        )

    def end_fit(self, span: Span) -> None:
        last = span.number if span.first else span.number - 1
        if last > self._number:
            self._go_to_pass(span._replace(number=last))


class GeneratorReader(StreamReader):
    can_restart = False

    def __init__(self, generator: Any, reading: Reading) -> None:
        self._generator = generator
        super().__init__(lambda: generator, reading)

    def _first_cursor(self) -> _Cursor:
        return _cursor_of(self._generator, self.reading.data.prefetch)

    def end_fit(self, span: Span) -> None:
        self._cursor.origin += span.first


class IterableReader(StreamReader):
    """Reads an object that can be iterated again and again, such as a PyTorch DataLoader."""

    def __init__(self, data: Iterable[Batch], reading: Reading) -> None:
        super().__init__(lambda: _on_a_thread(iter(data)) if reading.data.prefetch else iter(data), reading)


def _is_fixed(spec: Any) -> bool:
    """Returns whether the spec is dense, and its shape is known apart from the number of samples."""
    return isinstance(spec, tf.TensorSpec) and bool(spec.shape.rank) and spec.shape[1:].is_fully_defined()


def has_fixed_samples(dataset: tf.data.Dataset) -> bool:
    return all(map(_is_fixed, tf.nest.flatten(dataset.element_spec)))


def _let_go(held: list[Any]) -> None:
    """Drops the held iterator on another thread.

    An iterator that is dropped before its end waits for its autotuner to wake, for up to a minute.
    """
    threading.Thread(target=held.clear, name="dropping an iterator", daemon=True).start()


class DatasetPass(Iterator[Batch]):
    def __init__(self, dataset: tf.data.Dataset) -> None:
        with unrepeatable_ops_refused("the pipeline", lambda: unseeded_ops(dataset)):
            self._held = [iter(dataset)]
        weakref.finalize(self, _let_go, self._held)

    def __next__(self) -> Batch:
        return next(self._held[0])


class DatasetReader(StreamReader):
    def __init__(self, dataset: tf.data.Dataset, reading: Reading) -> None:
        cardinality = int(dataset.cardinality())
        self.length = cardinality if cardinality >= 0 else None
        self.is_endless = cardinality == tf.data.INFINITE_CARDINALITY
        self.has_fixed_shapes = has_fixed_samples(dataset)
        if not dataset.options().threading.private_threadpool_size:
            # The pipeline would otherwise share the one thread on which the step's ops take turns.
            options = tf.data.Options()
            options.threading.private_threadpool_size = len(usable_cores())
            dataset = dataset.with_options(options)
        super().__init__(
            partial(DatasetPass, dataset.prefetch(2) if reading.data.prefetch else dataset), reading
        )

    def stand_by(self) -> None:
        self._cursor = _Cursor(iter(()))  # This frees the pipeline's buffers.

    def _after_pass(self) -> None:
        """Opens the unused iterator that Keras makes after a pass, since each one changes the shuffling."""
        steps = self.reading.steps
        if self.length and (not steps or (not self.reading.is_training and steps >= self.length)):
            self._open_pass()

    def end_fit(self, span: Span) -> None:
        super().end_fit(span)
        if span.number and not span.first:
            is_opened_for_more = self.reading.is_training and self.reading.steps and self.length
            if is_opened_for_more:
                self._open_pass()
            else:
                self._after_pass()
