"""Rank, size and collectives, whatever is behind them."""

import itertools
import json
import math
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from hvdtrain.cluster import array_messages
from hvdtrain.cluster.array_messages import json_bytes
from hvdtrain.cluster.failure import Failure
from hvdtrain.cluster.ranks import Ranks
from hvdtrain.cluster.transport import Transport
from hvdtrain.cluster.watchdog import Watchdog
from hvdtrain.config.settings import WatchdogConfig

T = TypeVar("T")

_FIRST_BYTES = 512  # Most messages that the ranks sleep for fit in this, and need no second broadcast.


class Cluster(Ranks):
    """The ranks of a job and their collectives. Every rank must make the same calls, in the same order."""

    def __init__(self, control: Transport) -> None:
        self.control = control
        self.backend = control  # It carries the gradients.
        self.rank, self.size = control.rank, control.size
        self.local_rank, self.local_size = control.local_rank, control.local_size
        self.threads = 0
        self.watchdog: Watchdog | None = None
        self.hosts: list[str] = self.gather(socket.gethostname())
        self.job = self  # All ranks, also where the user's code sees only its own.

    @property
    def is_waited_for(self) -> bool:
        """Whether an error here may leave other ranks in a collective for ever."""
        return self.size > 1

    def on_all_ranks(self, function: Callable[..., T], *arguments: Any, **own: Any) -> T:
        """Calls one of our functions on every rank of the job, whether or not each runs the user's code.

        The arguments are JSON values, this cluster, or what has been made on all ranks. Only ranks that
        run the user's code pass the keywords.
        """
        return function(*arguments, **own)

    def made_on_all_ranks(self, make: Callable[..., T], *arguments: Any, **own: Any) -> T:
        """Works like `on_all_ranks`, but makes an object that later calls can take as an argument."""
        return make(*arguments, **own)

    def tick(self) -> None:
        if self.watchdog:
            self.watchdog.ticks += 1

    @contextmanager
    def watched(
        self, limits: WatchdogConfig, on_failure: Callable[[Failure], None] | None = None
    ) -> Iterator[None]:
        """Applies the watchdog's time limits within the block, so they hold only for our own work."""
        watchdog = self.watchdog
        if watchdog is None:
            yield
            return
        watchdog.timeout = limits.timeout
        watchdog.stall = limits.stall
        watchdog.on_failure = on_failure
        try:
            yield
        finally:
            watchdog.timeout = watchdog.stall = None

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Marks a collective, so that the watchdog can tell who waits for whom."""
        if self.watchdog is None:
            yield
            return
        self.watchdog.waiting = True
        try:
            yield
        finally:
            self.watchdog.waiting = False
            self.watchdog.ticks += 1

    def _reduce(self, reduction: Callable[[np.ndarray], np.ndarray], values: ArrayLike) -> np.ndarray:
        array = np.asarray(values, np.float64)
        with self.waiting():
            return reduction(array.ravel()).reshape(array.shape)

    def sum(self, values: ArrayLike) -> np.ndarray:
        """Returns the element-wise sum over ranks, in float64."""
        return self._reduce(self.control.sum, values)

    def max(self, values: ArrayLike) -> np.ndarray:
        return self._reduce(self.control.max, values)

    def broadcast_array(self, values: np.ndarray) -> np.ndarray:
        """Returns rank 0's array. Every rank passes one of the same shape and dtype."""
        with self.waiting():
            content = self.control.broadcast(values.ravel().view(np.uint8))
        return content.view(values.dtype).reshape(values.shape)

    def broadcast(self, value: Any) -> Any:
        content = json_bytes(value if self.rank == 0 else None)
        size = int(self.broadcast_array(np.array(len(content))))
        if self.rank != 0:
            content = np.empty(size, np.uint8)
        return json.loads(self.broadcast_array(content).tobytes())

    def broadcast_when_ready(self, value: Any) -> Any:
        """Works like `broadcast`, but the other ranks sleep if rank 0 is long in coming."""
        content = json_bytes(value if self.rank == 0 else None)
        content = np.concatenate([np.array([len(content)], np.int64).view(np.uint8), content])
        with self.waiting():
            first = self.control.broadcast_when_ready(np.resize(content, _FIRST_BYTES))
        size = 8 + int(first[:8].view(np.int64)[0])
        if size > _FIRST_BYTES:
            first = self.broadcast_array(np.resize(content, size))
        return json.loads(first[8:size].tobytes())

    def broadcast_arrays(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Returns rank 0's list. What the other ranks pass does not matter."""
        pieces = array_messages.encoded(arrays if self.rank == 0 else [])
        size = int(self.broadcast_array(np.array(sum(map(len, pieces)))))
        if self.rank == 0:
            self.broadcast_array(array_messages.joined(pieces))
            return list(arrays)
        return array_messages.decoded(self.broadcast_array(np.empty(size, np.uint8)))

    def _byte_counts(self, content: np.ndarray) -> list[int]:
        own = np.array([len(content)], np.int64)
        everyones = self.control.all_gather(own.view(np.uint8), [own.nbytes] * self.size)
        return everyones.view(np.int64).tolist()

    def gather(self, value: Any) -> list[Any]:
        return [json.loads(piece.tobytes()) for piece in self._gather_bytes(json_bytes(value))]

    def gather_arrays(self, arrays: Sequence[np.ndarray]) -> list[list[np.ndarray]]:
        """Returns every rank's list. The lists may differ in length, shapes and dtypes."""
        if self.size == 1:
            return [list(arrays)]
        content = array_messages.joined(array_messages.encoded(arrays))
        return [array_messages.decoded(piece) for piece in self._gather_bytes(content)]

    def _gather_bytes(self, content: np.ndarray) -> list[np.ndarray]:
        with self.waiting():
            counts = self._byte_counts(content)
            joined = self.control.all_gather(content, counts)
        return np.split(joined, np.cumsum(counts)[:-1])

    def scatter(
        self, header: Sequence[int], messages: Sequence[Sequence[np.ndarray]], sender: int = 0
    ) -> tuple[list[int], np.ndarray]:
        """Returns the sender's `header`, and its pieces of bytes for this rank, joined.

        The other ranks pass as many numbers, and no messages.
        """
        sizes = [sum(map(len, pieces)) for pieces in messages] or [0] * self.size
        own = np.array([*header, *sizes], np.int64) * (self.rank == sender)
        numbers = (self.sum(own).astype(np.int64) if sender else self.broadcast_array(own)).tolist()
        content = array_messages.joined(itertools.chain(*messages))
        received = [numbers[len(header) + self.rank] * (rank == sender) for rank in range(self.size)]
        total = sum(numbers[len(header) :])
        with self.waiting():
            return numbers[: len(header)], self.control.all_to_all(content, sizes, received, total)

    def concatenate(self, rows: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Returns all ranks' rows in rank order, on every rank. `counts` says how many each has."""
        row_bytes = rows.itemsize * math.prod(rows.shape[1:])
        with self.waiting():
            joined = self.control.all_gather(rows.ravel().view(np.uint8), (counts * row_bytes).tolist())
        return joined.view(rows.dtype).reshape(-1, *rows.shape[1:])

    def concatenate_on_chief(self, rows: np.ndarray) -> np.ndarray:
        """Returns all ranks' rows in rank order on rank 0, and no rows elsewhere."""
        content = rows.ravel().view(np.uint8)
        sent = [len(content) if rank == 0 else 0 for rank in range(self.size)]
        with self.waiting():
            counts = self._byte_counts(content)
            received = counts if self.rank == 0 else [0] * self.size
            joined = self.control.all_to_all(content, sent, received, sum(counts))
        return joined.view(rows.dtype).reshape(-1, *rows.shape[1:])
