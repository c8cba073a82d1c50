"""The flat vector in which a piece's contribution travels, so that one addition sums all of it.

| gradients | riders, such as the sums of metrics | divisor, loss, stop votes |
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from hvdtrain.train.splitting.segments import Contribution


class Totals(NamedTuple):
    divisor: Any  # The gradients are divided by it.
    loss: Any
    stop_votes: Any


TOTALS_SIZE = len(Totals._fields)


def shaped_like(flat: tf.Tensor, weights: Sequence[keras.Variable]) -> list[tf.Tensor]:
    """Returns a section of the vector as one tensor for each weight."""
    pieces = []
    start = 0
    for weight in weights:
        size = math.prod(weight.shape)
        # Slices share the vector's memory where tf.split would copy.
        pieces.append(tf.reshape(tf.slice(flat, [start], [size]), weight.shape))
        start += size
    return pieces


def flattened(pieces: Sequence[Any], dtype: tf.DType) -> tf.Tensor:
    tensors = (tf.cast(tf.convert_to_tensor(piece), dtype) for piece in pieces)
    return tf.concat([piece if piece.shape.rank == 1 else tf.reshape(piece, [-1]) for piece in tensors], 0)


@dataclass(frozen=True)
class Layout:
    trained: Sequence[keras.Variable]
    by_rows: Sequence[keras.Variable]  # Their gradients travel beside the vector instead.
    rider_size: int

    @property
    def weights(self) -> list[keras.Variable]:
        return [*self.trained, *self.by_rows]

    @cached_property
    def dtype(self) -> tf.DType:
        is_wide = any(weight.dtype == "float64" for weight in self.weights)
        return tf.float64 if is_wide else tf.float32

    @cached_property
    def array_sizes(self) -> list[int]:
        """Returns the sizes of the arrays that `pack_apart` gives."""
        return [*(math.prod(weight.shape) for weight in self.trained), self.rider_size + TOTALS_SIZE]

    @cached_property
    def gradient_size(self) -> int:
        return sum(self.array_sizes[:-1])

    @cached_property
    def size(self) -> int:
        return sum(self.array_sizes)

    def _rest(self, contribution: Contribution) -> list[tf.Tensor]:
        unused = self.rider_size - sum(rider.shape.num_elements() for rider in contribution.riders)
        return [*contribution.riders, tf.zeros([unused]), *contribution.summed[-TOTALS_SIZE:]]

    def pack(self, contribution: Contribution) -> tf.Tensor:
        return flattened([*contribution.summed[:-TOTALS_SIZE], *self._rest(contribution)], self.dtype)

    def pack_apart(self, contribution: Contribution) -> list[tf.Tensor]:
        """Returns each gradient as it is, and then the rest of the vector."""
        gradients = [tf.cast(gradient, self.dtype) for gradient in contribution.summed[:-TOTALS_SIZE]]
        return [*gradients, flattened(self._rest(contribution), self.dtype)]

    def arrays_in(self, vector: np.ndarray) -> list[np.ndarray]:
        return np.split(vector, np.cumsum(self.array_sizes[:-1], dtype=int))

    def vote_alone(self, stop: bool) -> tf.Tensor:
        """Returns the vector of a rank that has no samples."""
        return tf.pad(tf.constant([float(stop)], self.dtype), [[self.size - 1, 0]])

    def with_stop_votes(self, vector: np.ndarray, votes: np.ndarray) -> np.ndarray:
        return np.concatenate([vector[:-1], votes])
