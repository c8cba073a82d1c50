"""Turning sample numbers into micro-batches: read, transform, cut."""

import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import Any

import numpy as np

from hvdtrain.config.data import DataConfig
from hvdtrain.config.references import resolve, user_fault
from hvdtrain.data.dataset import Dataset
from hvdtrain.data.prefetch import Load, Prefetcher
from hvdtrain.data.seeds import Purpose, derive
from hvdtrain.data.selection import nest, unnest
from hvdtrain.data.source import Field, Rows, field_of, require_numbers
from hvdtrain.errors import InputError


class Loader:
    def __init__(self, dataset: Dataset, config: DataConfig, seed: int, training: bool) -> None:
        self.dataset, self.config, self.seed, self.training = dataset, config, seed, training
        self._transform: Callable[..., Any] | None = resolve(config.transform, "data.transform")
        self._readers = ThreadPoolExecutor(config.readers, "reader") if config.readers > 1 else None

    @cached_property
    def fields(self) -> dict[str, Field]:
        """What a sample holds when it reaches the task."""
        if self._transform is None:
            return self.dataset.fields
        try:
            sample = self._transform_one(self.dataset.gather(np.array([0])), 0, 0, 0)
        except Exception as error:
            raise user_fault(
                "data.transform(sample, rng, training) failed on the first sample", error
            ) from error
        for key, values in sample.items():
            require_numbers(values.dtype, f'data.transform: the result\'s "{key}"')
        return {key: field_of(values.shape, values.dtype) for key, values in sample.items()}

    def _transform_one(self, rows: Rows, place: int, sample: int, epoch: int) -> Rows:
        assert self._transform is not None
        rng = np.random.Generator(np.random.PCG64(derive(self.seed, Purpose.TRANSFORM, epoch, sample)))
        result = self._transform(
            nest({key: values[place] for key, values in rows.items()}), rng, self.training
        )
        if not isinstance(result, dict):
            raise InputError(
                f"data.transform must return the sample, a dict, but returned {type(result).__name__}."
            )
        return {key: np.asarray(values) for key, values in unnest(result).items()}

    def _transformed(self, rows: Rows, samples: np.ndarray, epoch: int) -> Rows:
        out = {key: np.empty((len(samples), *found.shape), found.dtype) for key, found in self.fields.items()}
        for place, sample in enumerate(samples):
            result = self._transform_one(rows, place, sample, epoch)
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
        rows = self.read_stored(samples)
        return self._transformed(rows, samples, 0) if self._transform else rows

    def stream(self, requests: Iterator[tuple[int, np.ndarray, list[int]]], budget: int) -> "Batches":
        """Micro-batches for requests of (epoch, samples read together, micro-batch sizes)."""
        budget = budget if self.config.prefetch else 0
        loads = (
            Load(len(samples) * self.dataset.sample_bytes, partial(self._read_and_cut, epoch, samples, sizes))
            for epoch, samples, sizes in requests
        )
        if self._transform is None:
            return Batches(loads, budget)
        # A second stage, so that a window is not held twice and training need not wait for all of it.
        sample_bytes = sum(found.nbytes for found in self.fields.values())
        stored = Batches(loads, budget * 3 // 4)
        transformed = (
            Load(len(samples) * sample_bytes, partial(self._transform_batch, rows, samples, epoch))
            for rows, samples, epoch in iter(stored.take, None)
        )
        return Batches(transformed, budget // 4, upstream=stored)

    def _read_and_cut(self, epoch: int, samples: np.ndarray, sizes: list[int]) -> Iterator["_Batch"]:
        rows = self.read_stored(samples)
        return (
            ({key: values[start:stop] for key, values in rows.items()}, samples[start:stop], epoch)
            for start, stop in itertools.pairwise(itertools.accumulate(sizes, initial=0))
        )

    def _transform_batch(self, rows: Rows, samples: np.ndarray, epoch: int) -> Iterator["_Batch"]:
        return iter([(self._transformed(rows, samples, epoch), samples, epoch)])


_Batch = tuple[Rows, np.ndarray, int]  # With its sample numbers and epoch, which seed a transform.


class Batches:
    """Micro-batches, loaded ahead from the moment that this is made."""

    def __init__(
        self, loads: Iterator[Load[Iterator[_Batch]]], budget: int, upstream: "Batches | None" = None
    ) -> None:
        self._loads, self._upstream = Prefetcher(loads, budget), upstream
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
        return batch[0]

    def close(self) -> None:
        self._loads.close()
        if self._upstream:
            self._upstream.close()
