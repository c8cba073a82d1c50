"""For tests of formats whose samples may be images, or differ in shape."""

import io

import numpy as np
from PIL import Image

from tests.helpers.reading import open_data


def read_samples(files, **config):
    """Each key's samples as a list, read both in order and scattered."""
    dataset = open_data(files, **config)
    whole = dataset.gather(np.arange(len(dataset)))
    some = np.random.default_rng(0).permutation(len(dataset))[: len(dataset) // 2 + 1][:200]
    for key, values in dataset.gather(some).items():
        assert_same(values, whole[key][some])
    return {key: list(values) for key, values in whole.items()}


def assert_same(found, expected):
    for sample, wanted in zip(found, expected, strict=True):
        assert np.shape(sample) == np.shape(wanted)
        np.testing.assert_array_equal(sample, wanted)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def encoded(image, kind="PNG", **options):
    image = image if isinstance(image, Image.Image) else Image.fromarray(image)
    image.save(content := io.BytesIO(), kind, **options)
    return content.getvalue()


def pillows(content, mode="RGB", size=None):
    image = Image.open(io.BytesIO(content)).convert(mode)
    return np.atleast_3d(np.asarray(image.resize(size[::-1], Image.Resampling.BILINEAR) if size else image))
