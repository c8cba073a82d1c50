"""The flat vector in which a contribution travels, so that one addition sums all of it.

| gradients | changes of statistics | tallies | sum, weight | sum, weight | ... | samples | stop votes |
                                              |<------------------------ totals ---------------------->|
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import keras
import numpy as np
import tensorflow as tf

from hvdtrain.train.step.gradients import Contribution
from hvdtrain.train.step.objective import Pair


class Totals(NamedTuple):
    pairs: dict[str, Pair]
    samples: Any
    stop_votes: Any


class Sections(NamedTuple):
    gradients: tf.Tensor
    changes: tf.Tensor
    tallies: tf.Tensor
    totals: tf.Tensor


def _size_of(weights: Sequence[keras.Variable]) -> int:
    return sum(math.prod(weight.shape) for weight in weights)


def shaped_like(flat: tf.Tensor, weights: Sequence[keras.Variable]) -> list[tf.Tensor]:
    """A section of the vector, as one tensor for each weight."""
    pieces = []
    start = 0
    for weight in weights:
        size = math.prod(weight.shape)
        # Slices share the vector's memory where tf.split would copy.
        pieces.append(tf.reshape(tf.slice(flat, [start], [size]), weight.shape))
        start += size
    return pieces


def dense(gradient: Any, weight: keras.Variable) -> tf.Tensor:
    if not isinstance(gradient, tf.IndexedSlices):
        return gradient
    # Not by the gradient's own dense_shape. XLA needs a constant here, and to get that one out of the traced
    # pass it would take the whole batch for a constant, and compile again at every step.
    return tf.math.unsorted_segment_sum(gradient.values, gradient.indices, weight.shape[0])


def flattened(pieces: Sequence[Any], dtype: tf.DType) -> tf.Tensor:
    tensors = (tf.cast(tf.convert_to_tensor(piece), dtype) for piece in pieces)
    return tf.concat([piece if piece.shape.rank == 1 else tf.reshape(piece, [-1]) for piece in tensors], 0)


def add_changes(changes: tf.Tensor, variables: Sequence[Any]) -> None:
    """A section of a vector, onto Keras's or TensorFlow's variables."""
    sizes = [math.prod(variable.shape) for variable in variables]
    for variable, piece in zip(variables, tf.split(changes, sizes) if sizes else (), strict=True):
        stored = variable.value if isinstance(variable, keras.Variable) else variable
        change = piece if piece.shape == stored.shape else tf.reshape(piece, stored.shape)
        if not stored.dtype.is_floating:
            change = tf.round(change)
        stored.assign_add(tf.cast(change, stored.dtype), read_value=False)


@dataclass(frozen=True)
class Layout:
    trained: dict[int, keras.Variable]  # The weights that get a gradient, by their place in the model.
    by_rows: dict[int, keras.Variable]  # Those whose gradient travels beside the vector instead.
    assigned: dict[int, keras.Variable]
    tallied: dict[int, keras.Variable]  # The state of running metrics.
    names: list[str]  # "loss", then its named terms.
    dtype: tf.DType

    @classmethod
    def of(
        cls,
        contribution: Contribution,
        weights: Sequence[keras.Variable],
        tallied: Sequence[keras.Variable],
        by_rows: Collection[int],
    ) -> Self:
        return cls(
            trained={
                place: weights[place] for place in sorted(contribution.gradients) if place not in by_rows
            },
            by_rows={place: weights[place] for place in sorted(by_rows)},
            assigned={place: weights[place] for place in sorted(contribution.changes)},
            tallied={place: tallied[place] for place in sorted(contribution.tallies)},
            names=list(contribution.pairs),
            dtype=contribution.samples.dtype,
        )

    @cached_property
    def gradient_size(self) -> int:
        return _size_of(list(self.trained.values()))

    @cached_property
    def _tallies_start(self) -> int:
        return self.gradient_size + _size_of(list(self.assigned.values()))

    @cached_property
    def totals_size(self) -> int:
        return 2 * len(self.names) + 2

    @cached_property
    def size(self) -> int:
        return self._tallies_start + _size_of(list(self.tallied.values())) + self.totals_size

    @cached_property
    def array_sizes(self) -> list[int]:
        """Of what `pack_apart` gives."""
        return [
            *(math.prod(weight.shape) for weight in self.trained.values()),
            self.size - self.gradient_size,
        ]

    def _pieces(self, contribution: Contribution) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
        gradients = [dense(contribution.gradients[place], weight) for place, weight in self.trained.items()]
        changes = [contribution.changes[place] for place in self.assigned]
        tallies = [contribution.tallies[place] for place in self.tallied]
        totals = [number for name in self.names for number in contribution.pairs[name]]
        totals += [contribution.samples, contribution.stop_votes]
        return gradients, [*changes, *tallies, tf.stack(totals)]

    def pack(self, contribution: Contribution) -> tf.Tensor:
        gradients, rest = self._pieces(contribution)
        return flattened([*gradients, *rest], self.dtype)

    def pack_apart(self, contribution: Contribution) -> list[tf.Tensor]:
        """Each gradient as it is, and then the rest of the vector."""
        gradients, rest = self._pieces(contribution)
        for gradient, weight in zip(gradients, self.trained.values(), strict=True):
            gradient.set_shape(weight.shape)
        return [*(tf.cast(gradient, self.dtype) for gradient in gradients), flattened(rest, self.dtype)]

    def arrays_in(self, vector: np.ndarray) -> list[np.ndarray]:
        return np.split(vector, np.cumsum(self.array_sizes[:-1], dtype=int))

    def vote_alone(self, stop: bool) -> tf.Tensor:
        """The vector of a rank that has no samples."""
        return tf.pad(tf.constant([float(stop)], self.dtype), [[self.size - 1, 0]])

    def with_stop_votes(self, vector: np.ndarray, votes: np.ndarray) -> np.ndarray:
        return np.concatenate([vector[:-1], votes])

    def sections(self, vector: tf.Tensor, has_gradients: bool = True) -> Sections:
        gradient_size = self.gradient_size if has_gradients else 0
        tallies_start = self._tallies_start - self.gradient_size + gradient_size
        return Sections(
            gradients=tf.slice(vector, [0], [gradient_size]),
            changes=vector[gradient_size:tallies_start],
            tallies=vector[tallies_start : -self.totals_size],
            totals=vector[-self.totals_size :],
        )

    def read_totals(self, numbers: Sequence[Any]) -> Totals:
        *sums, samples, stop_votes = numbers
        pairs = zip(sums[::2], sums[1::2], strict=True)
        return Totals(dict(zip(self.names, pairs, strict=True)), samples, stop_votes)
