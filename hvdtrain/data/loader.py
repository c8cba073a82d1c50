"""Turning sample numbers into micro-batches: read, transform, cut."""

import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from hvdtrain.config.data import DataConfig
from hvdtrain.config.references import resolve, user_fault
from hvdtrain.data.dataset import Dataset
from hvdtrain.data.prefetch import Load, Prefetcher
from hvdtrain.data.seeds import Purpose, derive
from hvdtrain.data.selection import nest, unnest
from hvdtrain.data.source import Field, Rows, field_of, require_numbers
from hvdtrain.errors import InputError


class Request(NamedTuple):
    """Samples that are read together."""

    epoch: int
    samples: np.ndarray
    sizes: list[int]  # Of the micro-batches that they are cut into.


class _Batch(NamedTuple):
    rows: Rows
    # These two seed a transform.
    samples: np.ndarray
    epoch: int


class Loader:
    def __init__(self, dataset: Dataset, config: DataConfig, seed: int, training: bool) -> None:
        self.dataset = dataset
        self.config = config
        self.seed = seed
        self.training = training
        # Finds a sample that must not reach the task, as (its row, what is wrong). It may be set at any time.
        self.guard: Callable[[Rows], tuple[int, str] | None] | None = None
        self._transform: Callable[..., Any] | None = resolve(config.transform, "data.transform")
        self._readers = ThreadPoolExecutor(config.readers, "reader") if config.readers > 1 else None

    @cached_property
    def fields(self) -> dict[str, Field]:
        """What a sample holds when it reaches the task."""
        if self._transform is None:
            return self.dataset.fields
        samples = np.array([0])
        first = _Batch(self.dataset.gather(samples), samples, epoch=0)
        try:
            sample = self._transform_one(first, place=0)
        except Exception as error:
            raise user_fault(
                "data.transform(sample, rng, training) failed on the first sample", error
            ) from error
        for key, values in sample.items():
            require_numbers(values.dtype, f'data.transform: the result\'s "{key}"')
        return {key: field_of(values.shape, values.dtype) for key, values in sample.items()}

    def _transform_one(self, batch: _Batch, place: int) -> Rows:
        assert self._transform is not None
        key = derive(self.seed, Purpose.TRANSFORM, batch.epoch, batch.samples[place])
        sample = nest({name: values[place] for name, values in batch.rows.items()})
        result = self._transform(sample, np.random.Generator(np.random.PCG64(key)), self.training)
        if not isinstance(result, dict):
            raise InputError(
                f"data.transform must return the sample, a dict, but returned {type(result).__name__}."
            )
        return {key: np.asarray(values) for key, values in unnest(result).items()}

    def _transformed(self, batch: _Batch) -> Rows:
        count = len(batch.samples)
        out = {key: np.empty((count, *found.shape), found.dtype) for key, found in self.fields.items()}
        for place, sample in enumerate(batch.samples):
            result = self._transform_one(batch, place)
            for key, target in out.items():
                found = field_of(result[key].shape, result[key].dtype) if key in result else None
                if found != self.fields[key]:
                    raise InputError(
                        f'data.transform gave "{key}" as {found} for sample {sample}, and as '
                        f"{self.fields[key]} for the first. Give every sample the same shape and dtype."
                    )
                target[place] = result[key]
        return out

    def read_stored(self, samples: np.ndarray) -> Rows:
        return self.dataset.gather(samples, self._readers)

    def read(self, samples: np.ndarray) -> Rows:
        batch = _Batch(self.read_stored(samples), samples, epoch=0)
        if self._transform:
            batch = batch._replace(rows=self._transformed(batch))
        return self._guarded(batch)

    def _guarded(self, batch: _Batch) -> Rows:
        if self.guard is not None and (fault := self.guard(batch.rows)):
            row, text = fault
            raise InputError(f"{self.dataset.locate(int(batch.samples[row]))}: {text}")
        return batch.rows

    def stream(self, requests: Iterator[Request], budget: int) -> "Batches":
        """The requests' micro-batches, read ahead within `budget` bytes."""
        if not self.config.prefetch:
            budget = 0
        loads = (
            Load(len(request.samples) * self.dataset.sample_bytes, partial(self._read_and_cut, request))
            for request in requests
        )
        if self._transform is None:
            return Batches(loads, budget, self._guarded)
        # A second stage, so that a window is not held twice and training need not wait for all of it.
        sample_bytes = sum(found.nbytes for found in self.fields.values())
        stored = Batches(loads, budget * 3 // 4, self._guarded)
        transformed = (
            Load(len(batch.samples) * sample_bytes, partial(self._transform_batch, batch))
            for batch in iter(stored.take, None)
        )
        return Batches(transformed, budget // 4, self._guarded, upstream=stored)

    def _read_and_cut(self, request: Request) -> Iterator[_Batch]:
        rows = self.read_stored(request.samples)
        edges = itertools.accumulate(request.sizes, initial=0)
        return (
            _Batch({key: values[cut] for key, values in rows.items()}, request.samples[cut], request.epoch)
            for cut in itertools.starmap(slice, itertools.pairwise(edges))
        )

    def _transform_batch(self, batch: _Batch) -> Iterator[_Batch]:
        return iter([batch._replace(rows=self._transformed(batch))])


class Batches:
    """Micro-batches, loaded ahead from the moment that this is made."""

    def __init__(
        self,
        loads: Iterator[Load[Iterator[_Batch]]],
        budget: int,
        hand_out: Callable[[_Batch], Rows],
        upstream: "Batches | None" = None,
    ) -> None:
        self._loads = Prefetcher(loads, budget)
        self._hand_out = hand_out
        self._upstream = upstream
        self._current: Iterator[_Batch] = iter(())

    def take(self) -> _Batch | None:
        while (batch := next(self._current, None)) is None:
            self._current = iter(())  # Frees the last load before its bytes are handed out again.
            if (loaded := next(self._loads, None)) is None:
                return None
            self._current = loaded
        return batch

    def __next__(self) -> Rows:
        if (batch := self.take()) is None:
            raise StopIteration
        return self._hand_out(batch)

    def close(self) -> None:
        self._loads.close()
        if self._upstream:
            self._upstream.close()
