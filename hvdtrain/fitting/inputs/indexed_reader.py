"""Reading an object whose `__getitem__` gives a batch, such as a PyDataset."""

import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from hvdtrain.data.seeds import Purpose, derive
from hvdtrain.errors import InputError
from hvdtrain.fitting.batch import Batch, standardized
from hvdtrain.fitting.inputs.base import Span, read_ahead
from hvdtrain.fitting.inputs.readers import Reader, own_copy
from hvdtrain.fitting.inputs.reading import Reading
from hvdtrain.upstream.global_generators import global_generators_borrowed, seed_globally
from hvdtrain.upstream.keras_internals import BatchOrders
from hvdtrain.upstream.tensorflow_internals import source_of_op_seeds


@contextmanager
def _seeded(key: int) -> Iterator[None]:
    """Seeds the global generators for the user's code within, and puts them back afterwards."""
    with global_generators_borrowed(), ExitStack() as cleanup:
        seed_globally(key)
        if op_seeds := source_of_op_seeds():
            cleanup.callback(op_seeds.setstate, op_seeds.getstate())
            op_seeds.seed(key)
        yield


def item_of(data: Any, seed: int, pass_number: int, index: int, workers: int) -> Batch:
    """Returns a copy of `data[index]`, made with the global generators seeded for that item and pass.

    With several workers the generators are not seeded, since the workers would have to take turns with them.
    """
    with _seeded(derive(seed, Purpose.TRANSFORM, pass_number, index)) if workers == 1 else nullcontext():
        return own_copy(standardized(data[index]))


class IndexedReader(Reader):
    """Reads a PyDataset, or any object whose `__getitem__` gives a batch."""

    def __init__(self, data: Any, reading: Reading) -> None:
        self.data = data
        self.reading = reading
        self.seeds_hooks = False
        self.around_hook: Callable[[Callable[[], None]], None] | None = None
        # Keras calls `on_epoch_end` first: once in training, and otherwise before every pass.
        self._cycle = 2 if reading.is_training else 3
        self._hooks_called = 0
        self._looks = 0
        self._orders = BatchOrders(data, reading.steps)
        self.length = self._current_length()
        self.is_endless = self.length is None
        self.workers = max(1, data.workers) if isinstance(data, keras.utils.PyDataset) else 1
        start = time.perf_counter()
        self.first = self._batch(0, 0) if self.length != 0 else None
        self.first_seconds = time.perf_counter() - start

    def _current_length(self) -> int | None:
        return self.data.num_batches if hasattr(self.data, "num_batches") else len(self.data)

    def _batch(self, pass_number: int, index: int) -> Batch:
        return self.reading.prepared(item_of(self.data, self.reading.seed, pass_number, index, self.workers))

    def _call_hook(self, number: int) -> None:
        begins_epoch = number % self._cycle == 1
        hook = getattr(self.data, "on_epoch_begin" if begins_epoch else "on_epoch_end", lambda: None)
        seed = derive(self.reading.seed, Purpose.EPOCH_HOOK, number)
        with _seeded(seed) if self.seeds_hooks else nullcontext():
            if begins_epoch and self.reading.shuffle:
                self._orders.begin_epoch(hook, self._current_length)
            else:
                hook()

    def call_hooks(self, count: int) -> None:
        """Calls the data's epoch hooks until `count` calls have been made in all."""
        for number in range(self._hooks_called, count):
            call = partial(self._call_hook, number)
            if self.around_hook:
                self.around_hook(call)
            else:
                call()
            self._hooks_called = number + 1

    def begin_epoch(self, span: Span) -> None:
        self.call_hooks(self._cycle * span.epoch + 2)

    def end_epoch(self, span: Span) -> None:
        self.call_hooks(self._cycle * span.epoch + 3)

    def end_fit(self, span: Span) -> None:
        self.call_hooks(self._cycle * span.epoch + self.reading.is_training)

    def indices(self, span: Span) -> tuple[list[int], int | None]:
        """Returns the indices of the span's batches, and the length of the whole pass."""
        length = self._current_length()
        if length is None:
            assert span.limit is not None
            order: Any = range(span.first + span.limit)
        elif (
            self.reading.shuffle
            and not span.has_own_order
            and (of_keras := self._orders.of_pass(span.number, length))
        ):
            order = of_keras
        elif self.reading.shuffle is True:
            order = self.reading.seeded_order(length, span.number).tolist()
        else:
            order = range(length)
        return list(order[span.first : span.stop(len(order))]), length

    def read(self, span: Span) -> Generator[tuple[Batch, bool], None, None]:
        indices, length = self.indices(span)
        jobs = (partial(self._batch, span.number, index) for index in indices)
        batches = read_ahead(jobs, self.workers) if self.reading.data.prefetch else (job() for job in jobs)
        with closing(batches):
            for step, batch in enumerate(batches, span.first):
                yield batch, step + 1 == length

    def extra_pass(self) -> Iterable[Batch]:
        # Each pass has other seeds, so that what is random shows.
        self._looks += 1
        yield from (self._batch(-self._looks, index) for index in range(self.length or 0))


def kept_in_memory(generator: Iterator[Batch], reading: Reading) -> list[Batch]:
    """Returns all of a generator's batches, since validation goes over the same ones again and again."""
    batches, size = [], 0
    for batch in generator:
        batches.append(own_copy(reading.prepared(batch)))
        size += sum(getattr(leaf, "nbytes", 0) + 1024 for leaf in tf.nest.flatten(batches[-1]))
        if size > reading.data.memory:
            raise InputError(
                f"{reading.key}: the generator gives more than fits in data.memory. If it is endless, give "
                "validation_steps; otherwise make it a keras.utils.PyDataset."
            )
    return batches
