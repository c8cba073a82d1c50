"""Collectives on NumPy arrays. This base class serves a single process."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hvdtrain.cluster import pieces


class Transport:
    """Collectives for messages of any size. A subclass provides the private methods, which get small ones."""

    name = "single"
    rank = 0
    size = 1
    local_rank = 0
    local_size = 1
    gpu_link: str | None = None  # What sums a tensor on its GPU. Without one, it goes through the host.
    allows_threads = True  # Whether two threads may be in collectives at once.

    def sum(self, values: np.ndarray) -> np.ndarray:
        return self._piece_by_piece(self._sum, values)

    def max(self, values: np.ndarray) -> np.ndarray:
        return self._piece_by_piece(self._max, values)

    def sum_gradients(self, flat: Any) -> Any:
        """Returns a TensorFlow vector's sum over ranks, as a tensor or array valid until the next call."""
        return flat

    def sum_in_graph(self, tensors: Sequence[Any], dtype: Any, name: str, after: Any) -> tuple[Any, Any]:
        """With a `gpu_link`, adds to a trace the sum of some tensors, which it gives end to end.

        It also returns an end mark. A sum that gets it as `after` waits for this one, and a function that
        returns it takes part in the sum even if it has no use for the result.
        """
        raise NotImplementedError

    def concatenate_on_gpu(self, rows: Any, name: str) -> Any:
        """With a `gpu_link`, returns the rows of all ranks, end to end."""
        raise NotImplementedError

    def broadcast(self, content: np.ndarray) -> np.ndarray:
        """Returns rank 0's bytes. Every rank passes as many."""
        return self._piece_by_piece(self._broadcast, content)

    def broadcast_when_ready(self, content: np.ndarray) -> np.ndarray:
        """Works like `broadcast` for a few bytes, but takes no core while it waits for rank 0."""
        return self.broadcast(content)

    def broadcast_variables(self, variables: Sequence[Any]) -> None:
        """Gives Keras's or TensorFlow's variables the values that they have on rank 0."""
        for variable in variables:
            own = np.asarray(variable.numpy())
            content = self.broadcast(own.ravel().view(np.uint8))
            variable.assign(content.view(own.dtype).reshape(own.shape))

    def all_gather(self, content: np.ndarray, counts: Sequence[int]) -> np.ndarray:
        """Returns every rank's bytes, end to end."""
        if self._fits(sum(counts)):
            return self._all_gather(content, counts)
        return pieces.gather_in_rounds(self._all_gather, content, counts)

    def all_to_all(
        self, content: np.ndarray, sent: Sequence[int], received: Sequence[int], most: int
    ) -> np.ndarray:
        """Sends consecutive pieces of bytes to the ranks in turn, and returns theirs, end to end.

        `most`, the same on all ranks, bounds the bytes that any of them sends or gets.
        """
        if self._fits(most):
            return self._all_to_all(content, sent, received)
        return pieces.exchange_in_rounds(self._all_to_all, content, sent, received, self._largest(max(sent)))

    def _fits(self, size: int) -> bool:
        return size <= pieces.MOST_BYTES or self.name == "single"

    def _largest(self, own: int) -> int:
        return int(self.max(np.array([own], np.float64))[0])

    def _piece_by_piece(
        self, collective: Callable[[np.ndarray], np.ndarray], values: np.ndarray
    ) -> np.ndarray:
        if self._fits(values.nbytes):
            return collective(values)
        flat = values.ravel()
        result = np.empty_like(flat)
        for piece in pieces.slices(len(flat), flat.itemsize):
            result[piece] = collective(flat[piece])
        return result.reshape(values.shape)

    def _sum(self, values: np.ndarray) -> np.ndarray:
        return values

    def _max(self, values: np.ndarray) -> np.ndarray:
        return values

    def _broadcast(self, content: np.ndarray) -> np.ndarray:
        return content

    def _all_gather(self, content: np.ndarray, counts: Sequence[int]) -> np.ndarray:
        return content

    def _all_to_all(self, content: np.ndarray, sent: Sequence[int], received: Sequence[int]) -> np.ndarray:
        return content

    def abort(self, status: int) -> None:
        """Has the launcher end every rank, which srun would not do when this rank exits."""
