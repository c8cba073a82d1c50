"""A PyDataset's batches, made by the ranks in turn. Each gets a copy of the object for every epoch.

A copy must give what the object itself would. So if making a batch changes a copy, or fails, the lead makes
that batch and all later ones with the script's own object.
"""

import io
import pickle
import sys
import threading
import time
from collections.abc import Generator
from contextlib import ExitStack
from functools import cache, partial
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
import keras
import numpy as np
import tensorflow as tf

from hvdtrain.cluster.cluster import Cluster
from hvdtrain.cluster.lead import Lead
from hvdtrain.config.libraries import is_library_module
from hvdtrain.data.feeding.feed import MicroBatch
from hvdtrain.data.seeds import derive
from hvdtrain.fitting.input_feed import EpochFeed
from hvdtrain.fitting.inputs.base import Share, Span, digest, read_ahead
from hvdtrain.fitting.inputs.indexed_reader import IndexedReader, item_of
from hvdtrain.fitting.leading.inbox import CutBatch, Inbox
from hvdtrain.fitting.leading.surroundings import share_surroundings
from hvdtrain.upstream.cloudpickle_classes import as_new_class
from hvdtrain.upstream.tensorflow_internals import global_seed, source_of_op_seeds

_MOST_BYTES = 16 << 20  # An object that holds the samples themselves is to lie in memory once.
_TOO_LARGE = f"it holds more than {_MOST_BYTES >> 20} MiB"
_LEAST_SECONDS = 0.002  # If a batch is made faster, taking turns costs more than it gains.
_PACKING = threading.Lock()
_is_library = cache(is_library_module)


class _Buffer(io.BytesIO):
    def write(self, content: Any) -> int:
        if self.tell() + memoryview(content).nbytes > _MOST_BYTES:
            raise ValueError(_TOO_LARGE)
        return super().write(content)


class _Packer(cloudpickle.Pickler):
    """A pickler that packs the user's modules by value.

    Importing such a module would run it again, without what the script has set.
    """

    def __init__(self, buffer: _Buffer, cleanup: ExitStack) -> None:
        super().__init__(buffer, pickle.HIGHEST_PROTOCOL)
        self._cleanup = cleanup

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, keras.Layer | keras.Variable | tf.Variable):
            raise ValueError("it holds a layer or a variable, which training may change")
        if isinstance(value, np.ndarray) and value.nbytes > _MOST_BYTES:  # A mapped file would be read whole.
            raise ValueError(_TOO_LARGE)
        if isinstance(value, type | FunctionType | ModuleType):
            name = value.__name__ if isinstance(value, ModuleType) else value.__module__
            is_new = name in sys.modules and name not in cloudpickle.list_registry_pickle_by_value()
            if is_new and not _is_library(name):
                cloudpickle.register_pickle_by_value(sys.modules[name])
                self._cleanup.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        reduced = super().reducer_override(value)
        return as_new_class(reduced) if isinstance(value, type) else reduced


def _packed(data: Any) -> bytes:
    with _PACKING, ExitStack() as cleanup:
        _Packer(buffer := _Buffer(), cleanup).dump(data)
    return buffer.getvalue()


class ItemInbox(Inbox):
    def __init__(self, cluster: Cluster, lead: Lead | None = None, feed: EpochFeed | None = None) -> None:
        super().__init__(cluster, lead, feed)
        self._reader: Any = getattr(feed.data, "reader", None) if feed else None
        self._is_shared = getattr(self._reader, "first_seconds", 0) > _LEAST_SECONDS
        self._made: Generator[CutBatch | None, None, None] | None = None
        share_surroundings(cluster)
        seed = cluster.broadcast(global_seed())
        if not lead:
            tf.random.set_seed(seed)
            if op_seeds := source_of_op_seeds():  # This serves items that are not seeded one by one.
                op_seeds.seed(derive(self._reading.seed, cluster.rank))

    def _leave_to_lead(self, reason: str) -> None:
        self._is_shared = False
        self.feed.data.slow_reading = (
            f"Rank 0 alone makes the batches of {self._reading.key}, since {reason}."
        )

    def _copy_for_all(self, reader: IndexedReader) -> bytes | None:
        """Returns the pickled data set, or None if it cannot be copied or copying does not pay.

        The batches are the same whoever makes them, so the clock may choose.
        """
        start = time.perf_counter()
        try:
            content = _packed(reader.data)
        except Exception as error:  # Any object may refuse in its own way.
            self._leave_to_lead(f"the object cannot be copied: {error}")
            return None
        self._is_shared = reader.first_seconds > _LEAST_SECONDS + time.perf_counter() - start
        return content if self._is_shared else None

    def shares(self, span: Span) -> Generator[Share, None, None]:
        reader, done = self._reader, 0
        reader.begin_epoch(span)
        if self._is_shared and (content := self._copy_for_all(reader)):
            indices, length = reader.indices(span)
            own = {"content": content, "indices": indices}
            if not self._lead.on_all_ranks(ItemInbox.start, self, span.number, reader.workers, **own):
                self._leave_to_lead("a copy of the object gives other batches on another rank")
            while self._is_shared and done < len(indices):
                if not self.is_left_alone and self._copy_for_all(reader) != content:
                    self._leave_to_lead(
                        "a callback changes the object within an epoch, or it is slow to compare"
                    )
                    break
                samples, micro_batches = self._lead.on_all_ranks(ItemInbox.collect, self, done)
                if samples:
                    done += 1
                    yield Share(samples, micro_batches, span.first + done == length)
                else:
                    self._leave_to_lead(
                        "making a batch changes the object. Keep no counter or generator in it"
                    )
            if self._is_shared:
                return
        yield from super().shares(
            span._replace(first=span.first + done, limit=span.limit and span.limit - done)
        )

    def _make(self, data: Any, content: bytes, pass_number: int, index: int, workers: int) -> CutBatch | None:
        try:
            made = self._cut_for_all(
                self._leaves_of(item_of(data, self._reading.seed, pass_number, index, workers))
            )
            return made if _packed(data) == content else None
        except Exception:  # The lead then meets the error too, where the script can catch it.
            return None

    def start(self, pass_number: int, workers: int, content: bytes = b"", indices: Any = ()) -> bool:
        """Has each rank start on its batches, and returns whether all copies give the same first batch."""
        cluster, is_first = self._cluster, self._made is None
        self.close()
        sent, indices = cluster.broadcast_arrays(
            [np.frombuffer(content, np.uint8), np.array(indices, np.int64)]
        )
        try:
            data = pickle.loads(sent.data)
            content = _packed(data)
            first = digest(self._leaves_of(item_of(data, self._reading.seed, 0, 0, 1))) if is_first else 0
        except Exception:
            first = None
        if set(cluster.gather(first)) != {first} or first is None:
            return False
        own = indices[cluster.rank :: cluster.size].tolist()
        self._made = read_ahead(
            (partial(self._make, data, content, pass_number, one, workers) for one in own), workers
        )
        return True

    def collect(self, number: int) -> tuple[int, list[MicroBatch]]:
        assert self._made is not None
        turn = number % self._cluster.size
        return self.spread(turn, next(self._made) if turn == self._cluster.rank else None)

    def close(self) -> None:
        if self._made:
            self._made.close()
