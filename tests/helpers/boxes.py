"""Checking that a part's boxes are what NumPy cuts from its whole samples."""

import numpy as np


def random_box(rng, shape):
    starts = [int(rng.integers(size)) for size in shape[: rng.integers(len(shape) + 1)]]
    return tuple(
        slice(start, int(rng.integers(start, size)) + 1) for start, size in zip(starts, shape, strict=False)
    )


def check_boxes(dataset, count=8):
    rng = np.random.default_rng(0)
    for part in dataset.parts:
        for key, tile in part.tiles.items():
            assert len(tile) == len(part.fields[key].shape)
        for sample in rng.integers(part.length, size=count).tolist():
            whole = part.source.read(sample, sample + 1)
            boxes = {key: random_box(rng, found.shape) for key, found in part.fields.items()}
            found = part.source.read_box(sample, boxes)
            assert found.keys() == whole.keys()
            for key, values in found.items():
                np.testing.assert_array_equal(values, whole[key][0, ...][*boxes[key], ...], strict=True)
