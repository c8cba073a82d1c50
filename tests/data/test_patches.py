"""Patches and their stitching, against NumPy's slices."""

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hvdtrain.data.views.stitching import Stitcher
from hvdtrain.errors import InputError
from hvdtrain.formats.source import Field
from tests.helpers.reading import new_folder
from tests.helpers.views import epoch_of, everything, splits_of


def write_volumes(folder, shapes, chunks=None):
    """Each value is its own number, so a patch shows where it is from."""
    volumes, first = [], 0
    for number, shape in enumerate(shapes):
        values = np.arange(first, first + np.prod(shape), dtype="f4").reshape(shape)
        first += values.size
        with h5py.File(folder / f"{number}.h5", "w") as file:
            own = chunks and tuple(map(min, chunks, shape))
            file.create_dataset("x", data=values[..., None], chunks=own and (*own, 1))
            file.create_dataset("y", data=-values, chunks=own)
        volumes += list(values)
    return volumes


def is_a_slice(patch, volumes):
    volume = next(volume for volume in volumes if patch.flat[0] in volume)
    corner = np.argwhere(volume == patch.flat[0])[0]
    return np.array_equal(patch, volume[tuple(map(slice, corner, corner + patch.shape))])


sides = st.integers(4, 11)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.integers(1, 3), sides, sides), min_size=1, max_size=3),
    st.none() | st.tuples(st.integers(1, 2), st.integers(1, 9), st.integers(1, 9)),
    st.integers(1, 3),
)
def test_patches_cover_every_sample_and_stitch_back(tmp_path_factory, shapes, chunks, stride):
    folder = new_folder(tmp_path_factory)
    volumes = write_volumes(folder, shapes, chunks)
    splits = splits_of(folder, patch={"size": [3, 4], "stride": stride}, window=2000)
    patches = splits.dataset("train")
    found = everything(patches)
    assert all(is_a_slice(patch[..., 0], volumes) for patch in found["x"])
    np.testing.assert_array_equal(found["y"], -found["x"][..., 0])
    assert sorted(epoch_of(splits.train_feed(), "y")[:, 0, 0]) == sorted(found["y"][:, 0, 0])

    stitch = Stitcher(patches, {"out": Field((3, 4), "float32"), "score": Field((), "float32")})
    pieces = ({"out": piece, "score": np.ones(len(piece), "f4")} for piece in np.array_split(found["y"], 3))
    for whole, volume in zip(stitch(pieces), volumes, strict=True):
        np.testing.assert_allclose(whole["out"][0], -volume, rtol=1e-6)
        assert whole["score"] == 1


def test_random_patches_move_each_epoch_and_validation_keeps_the_grid(tmp_path):
    volumes = write_volumes(tmp_path, [(1, 30, 40), (2, 25, 25), (1, 40, 20)], (1, 8, 8))
    splits = splits_of(tmp_path, patch={"size": [10, 10], "random": 5}, valid_fraction=0.25)
    first, again, second = (epoch_of(splits.train_feed(), "x", epoch)[..., 0] for epoch in (0, 0, 1))
    assert len(first) == 15 and all(is_a_slice(patch, volumes) for patch in [*first, *second])
    assert np.array_equal(first, again) and len(np.intersect1d(first[:, 0, 0], second[:, 0, 0])) < 3
    held = everything(splits.dataset("valid"))["x"]
    assert any(np.array_equal(np.unique(held), volume.ravel()) for volume in volumes)
    assert not len(np.intersect1d(held, [first, second]))


def test_a_label_goes_whole_with_each_patch():
    images = np.arange(2 * 4 * 4, dtype="u1").reshape(2, 4, 4, 1)
    found = everything(splits_of((images, np.array([7, 9])), patch={"size": [2, 4]}).training_samples())
    assert list(found["y"]) == [7, 7, 9, 9]
    np.testing.assert_array_equal(found["x"], images.reshape(4, 2, 4, 1))


def test_what_cannot_be_cut_is_named(tmp_path):
    write_volumes(tmp_path, [(1, 9, 9), (1, 9, 5)])
    with pytest.raises(InputError, match=r"size is \[6, 6\], but .*1.h5 is only \(9, 5\)"):
        splits_of(tmp_path, patch={"size": [6, 6]}).training_samples()
    with pytest.raises(InputError, match=r'the input is \(8, 8\) and "y" is \(4, 4\)'):
        splits_of((np.zeros((2, 8, 8)), np.zeros((2, 4, 4))), patch={"size": [2, 2]}).training_samples()
    with pytest.raises(InputError, match="would leave gaps"):
        splits_of(tmp_path, patch={"size": [2, 2], "stride": 3})
