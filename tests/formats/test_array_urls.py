"""Arrays and images behind URLs give what they give on a disk."""

import uuid

import fsspec
import h5py
import numpy as np
import pytest
import tifffile

from hvdtrain.errors import InputError
from tests.data.test_pairs import write_pairs
from tests.formats.test_volumes import VOLUME, WRITERS
from tests.helpers.boxes import check_boxes
from tests.helpers.reading import open_data, read_all

MEMORY = fsspec.filesystem("memory")


@pytest.fixture
def upload():
    url = f"memory://{uuid.uuid4().hex}"

    def upload(folder):
        MEMORY.put(f"{folder}/", url, recursive=True)
        return url

    yield upload
    MEMORY.rm(url, recursive=True)


def assert_same(url, folder, stage=None, **config):
    found, expected = read_all(url, stage=stage, **config), read_all(folder, **config)
    assert found.keys() == expected.keys()
    for key, values in found.items():
        np.testing.assert_array_equal(values, expected[key], strict=True)


def test_arrays_in_a_folder_a_glob_or_staged(tmp_path, upload):
    (folder := tmp_path / "data").mkdir()
    for number, (write, _) in enumerate(WRITERS.values()):
        write(folder / f"{number}.npz", x=VOLUME + np.int16(number), y=np.arange(9, dtype="i4"))
    with h5py.File(folder / "block.npz", "w", userblock_size=512) as file:
        file.create_dataset("x", data=VOLUME, chunks=True)
        file["y"] = np.arange(9, dtype="i4")
    for name in ("README.md", ".hidden.npz"):
        (folder / name).write_text("Not data")
    url = upload(folder)
    for pattern in (url, f"{url}/", f"{url}/*.npz", f"{url}/**/*.npz"):
        assert_same(pattern, folder)
    assert open_data(url).files[0] == f"{url}/0.npz"
    check_boxes(open_data(url, per_file=True), count=3)
    for _ in range(2):
        assert_same(url, folder, stage=str(tmp_path / "local"))
    with pytest.raises(InputError, match=f"no data files at {url}/none"):
        open_data(f"{url}/none")


def test_images_and_volumes_in_pairs(tmp_path, upload):
    write_pairs(tmp_path, "images/{}.jpg", "masks/{}.png", numbers=[1])
    write_pairs(tmp_path, "images/{}.nii.gz", "masks/{}.nii", numbers=[2])
    write_pairs(tmp_path, "images/{}.tif", "masks/{}.npy", numbers=[3])
    tifffile.imwrite(tmp_path / "images/3.tif", np.ones((6, 8), "u1"), compression="zlib")
    url = upload(tmp_path)
    assert_same(url, tmp_path, x="images", y="masks")
    check_boxes(open_data(url, x="images", y="masks"), count=3)


def test_hdf5s_links_are_refused(tmp_path, upload):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["z"] = VOLUME
        file["x"] = h5py.ExternalLink("b.h5", "z")
    with pytest.raises(InputError, match="cannot follow behind a URL"):
        open_data(upload(tmp_path), targets=False)
