"""Collectives on NumPy arrays. This base class serves a single process."""

from collections.abc import Sequence
from typing import Any

import numpy as np


class Transport:
    name = "single"
    rank = 0
    size = 1
    local_rank = 0
    local_size = 1

    def sum(self, values: np.ndarray) -> np.ndarray:
        return values

    def max(self, values: np.ndarray) -> np.ndarray:
        return values

    def sum_gradients(self, flat: Any) -> Any:
        """The sum of a TensorFlow vector, as a tensor or an array that is valid until the next call."""
        return flat

    def sum_in_graph(self, flat: Any, name: str) -> Any:
        """The sum of a vector as a TensorFlow op. All ranks give one sum the same name."""
        return flat

    def broadcast(self, content: np.ndarray) -> np.ndarray:
        """Rank 0's bytes. Every rank passes as many."""
        return content

    def all_gather(self, content: np.ndarray, counts: Sequence[int]) -> np.ndarray:
        """Every rank's bytes, end to end."""
        return content

    def all_to_all(self, content: np.ndarray, sent: Sequence[int], received: Sequence[int]) -> np.ndarray:
        """Send consecutive pieces of bytes to the ranks in turn; get theirs, end to end."""
        return content

    def abort(self, status: int) -> None:
        """Have the launcher end every rank, which srun would not when this one exits."""
