"""Where the samples lie after a reshape, against NumPy's own reshape of their numbers."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hvdtrain.train.splitting.labels import Split
from hvdtrain.train.splitting.rules.reshaping import split_after_reshape

pytestmark = pytest.mark.usefixtures("tensorflow")


def owners(shape, split, samples):
    """The sample that each entry belongs to."""
    along = np.tile(np.repeat(np.arange(samples), shape[split.axis] // samples // split.groups), split.groups)
    return np.broadcast_to(along.reshape(-1, *[1] * (len(shape) - split.axis - 1)), shape)


@given(st.data(), st.integers(2, 4), st.integers(1, 2), st.lists(st.integers(1, 4), min_size=1, max_size=4))
def test_a_split_that_is_found_is_true_also_where_sizes_are_open(data, samples, groups, sizes):
    split = Split(data.draw(st.integers(0, len(sizes) - 1)), groups)
    factors = data.draw(st.permutations([*sizes, samples, groups]))
    cuts = sorted(data.draw(st.sets(st.integers(1, len(factors) - 1))))
    new = [math.prod(part.tolist()) for part in np.split(np.array(factors), cuts)]
    old = [size * samples * groups if axis == split.axis else size for axis, size in enumerate(sizes)]
    known = [tuple(size if data.draw(st.integers(0, 4)) else None for size in shape) for shape in (old, new)]
    if found := split_after_reshape(known[0], split, known[1], samples):
        assert np.array_equal(owners(old, split, samples).reshape(new), owners(new, found, samples))


@pytest.mark.parametrize(
    ("old", "axis", "new", "found"),
    [
        ((6, 5, 4), 0, (30, 4), Split(0)),
        ((6, None, 4), 0, (None, 4), Split(0)),
        ((2, 6, 4), 1, (12, 4), Split(0, groups=2)),
        ((6, 4), 0, (4, 6), None),
        ((None, 6, 4), 1, (None, 6, 2), None),
    ],
)
def test_the_usual_reshapes(old, axis, new, found):
    assert split_after_reshape(old, Split(axis), new, 6) == found
