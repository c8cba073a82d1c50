"""Outputs for padded batches: cut back to each sample's size, and sent to rank 0 whatever their shapes."""

import math
from collections.abc import Mapping

import numpy as np

from hvdtrain.cluster.cluster import Cluster
from hvdtrain.data.preparing.padding import true_sizes
from hvdtrain.data.selection import PRESENT
from hvdtrain.data.source import Field, as_objects


def input_mask_key(fields: Mapping[str, Field]) -> str | None:
    """Outputs are taken to follow the first input that is padded."""
    return next((key for key in fields if key.startswith(f"{PRESENT}x")), None)


def cropped(outputs: np.ndarray, found: Field, masks: np.ndarray) -> np.ndarray:
    """An output that is smaller than its input, as after a stride, keeps the same share."""
    samples = []
    for output, mask in zip(outputs, masks, strict=True):
        axes = zip(found.shape, output.shape, true_sizes(mask), mask.shape, strict=False)
        stops = [
            math.ceil(size * true / padded) if fixed is None else size for fixed, size, true, padded in axes
        ]
        samples.append(output[tuple(map(slice, stops))])
    return as_objects(samples)


def ragged_on_chief(samples: np.ndarray, found: Field, cluster: Cluster) -> np.ndarray:
    own_shapes = np.array([sample.shape for sample in samples], np.int64).reshape(-1, len(found.shape))
    shapes = cluster.concatenate_on_chief(own_shapes)
    values = cluster.concatenate_on_chief(np.concatenate([np.empty(0, found.dtype), *map(np.ravel, samples)]))
    pieces = np.split(values, np.cumsum(shapes.prod(axis=1)))
    return as_objects(piece.reshape(shape) for piece, shape in zip(pieces, shapes, strict=False))
