"""Reads the LoRA adapter of a Keras layer."""

from collections.abc import Sequence
from typing import NamedTuple

import keras
import numpy as np

from hvdtrain.upstream.keras_internals import own_weights


class Factors(NamedTuple):
    """The two factors of an adapter. Their product is what it adds to the layer's weight."""

    first: np.ndarray
    second: np.ndarray

    @classmethod
    def of_rank_0(cls, inputs: Sequence[int], outputs: int) -> "Factors":
        """Returns the factors of a layer that has no adapter."""
        return cls(np.zeros((*inputs, 0), np.float32), np.zeros((0, outputs), np.float32))

    @property
    def rank(self) -> int:
        return len(self.second)

    def widened(self, rank: int) -> "Factors":
        """Returns factors of a higher rank with the same product."""
        more = (0, rank - self.rank)
        first = np.pad(self.first, [*[(0, 0)] * (self.first.ndim - 1), more])
        return Factors(first, np.pad(self.second, [more, (0, 0)]))


def has_adapter(layer: keras.Layer) -> bool:
    return bool(getattr(layer, "lora_enabled", False))


def base_weights(layer: keras.Layer) -> list[keras.Variable]:
    """Returns the layer's own weights, without those of an adapter."""
    return [own for own in own_weights(layer) if not (has_adapter(layer) and own.name.startswith("lora_"))]


def factors_of(layer: keras.Layer, weight: keras.Variable) -> Factors | None:
    """Returns the factors of the adapter on this weight, or None. The second includes the adapter's scale."""
    if not has_adapter(layer) or not hasattr(layer, f"lora_{weight.name}_a"):
        return None
    first, second = (getattr(layer, f"lora_{weight.name}_{end}").numpy() for end in "ab")
    dtype = np.promote_types(first.dtype, np.float32)
    return Factors(first.astype(dtype), second.astype(dtype) * (layer.lora_alpha / layer.lora_rank))


def merged(layer: keras.Layer, weight: keras.Variable) -> np.ndarray:
    """Returns the weight's value with its adapter added.

    The layer's own `kernel` would be rounded to the dtype in which the layer computes.
    """
    value, factors = weight.numpy(), factors_of(layer, weight)
    if factors is None:
        return value
    return (value.astype(factors.first.dtype) + factors.first @ factors.second).astype(value.dtype)
