"""Zarr against zarr and xarray."""

import os
import shutil
import time

import numcodecs
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr

from hvdtrain.errors import InputError, RunError
from tests.helpers.boxes import check_boxes
from tests.helpers.reading import open_data, read_all

pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning")
X = np.random.default_rng(0).normal(size=(11, 6, 5)).astype("f4")
Y = np.arange(11) % 3


def write_group(path, version=3, **options):
    group = zarr.open_group(path, mode="w", zarr_format=version)
    group.create_array("x", data=X.astype(options.pop("dtype", "f4")), **{"chunks": (4, 4, 2), **options})
    group.create_array("y", data=Y, chunks=(2,))
    return path


@pytest.mark.parametrize(
    ("version", "options"),
    [
        (2, {}),
        (2, {"dtype": ">f8", "order": "F", "compressors": None}),
        (2, {"compressors": {"id": "zlib"}, "chunk_key_encoding": {"name": "v2", "separator": "/"}}),
        (2, {"filters": [numcodecs.Shuffle(4)]}),
        (3, {}),
        (3, {"compressors": zarr.codecs.BloscCodec(), "serializer": zarr.codecs.BytesCodec(endian="big")}),
        (3, {"compressors": zarr.codecs.GzipCodec()}),
        (3, {"filters": zarr.codecs.TransposeCodec(order=(2, 0, 1))}),
        (3, {"shards": (8, 4, 4)}),
    ],
)
def test_a_group_gives_zarrs_values(tmp_path, version, options):
    path = write_group(tmp_path / "a.zarr", version, **options)
    found = read_all(path)
    np.testing.assert_array_equal(found["x"], X)
    np.testing.assert_array_equal(found["y"], Y)  # The fill value 0 marks nothing here.
    dataset = open_data(path)
    assert dataset.parts[0].chunks == 4 and dataset.parts[0].tiles["x"] == [4, 2]
    check_boxes(dataset, count=4)


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("consolidated", [True, False])
def test_attributes_mean_what_they_mean_to_xarray(tmp_path, version, consolidated):
    gappy = X.copy()
    gappy[4:8] = np.nan  # Whole chunks, which are then not written.
    times = pd.date_range("2020-01-01 00:00:00.000000001", periods=11, freq="37D")
    axes = ("time", "lat", "lon")
    written = xr.Dataset(
        {"packed": (axes, gappy), "plain": (axes, gappy), "full": (axes, X)}, {"time": times}
    )
    packing = {
        "dtype": "i2",
        "scale_factor": 0.01,
        "add_offset": 5.0,
        "_FillValue": -999,
        "chunks": (4, 6, 5),
    }
    encoding = {
        "packed": packing,
        "plain": {"_FillValue": -1e30, "chunks": (4, 6, 5)},
        "time": {"units": "nanoseconds since 1970-01-01", "dtype": "i8"},
    }
    written.to_zarr(
        path := tmp_path / "a.zarr", zarr_format=version, consolidated=consolidated, encoding=encoding
    )
    expected = xr.open_zarr(path, consolidated=consolidated, chunks=None)
    config = {
        "x": {name: name for name in [*expected.data_vars, "time"]},
        "targets": False,
        "missing": "mean",
    }
    found = read_all(path, **config)
    for name in expected.data_vars:
        np.testing.assert_allclose(found[f"x.{name}"], expected[name], atol=1e-6)
    np.testing.assert_array_equal(found["x.time"], times.as_unit("ns").asi8, strict=True)
    origin = open_data(path, **config).origin
    assert origin.axes["x.full"] == list(axes)
    assert origin.time_units(0, "x.time") == ("nanoseconds since 1970-01-01", "proleptic_gregorian")
    np.testing.assert_array_equal(read_all(path, x="full", targets=False)["x"], X)
    with pytest.raises(InputError, match=r'"packed" has a missing value \(-999\) in sample 4.*median.*mask'):
        read_all(path, x="packed", targets=False)


def test_a_store_is_one_file_in_a_folder_or_a_glob(tmp_path):
    write_group(tmp_path / "a.zarr")
    write_group(tmp_path / "deep/b", version=2)
    zarr.save_array(tmp_path / "c_x.zarr", X)
    zarr.save_array(tmp_path / "c_y.zarr", Y, zarr_format=2)
    for pattern in (tmp_path, tmp_path / "*", tmp_path / "**"):
        assert len(open_data(pattern).files) == 4
        np.testing.assert_array_equal(read_all(pattern)["y"], np.tile(Y, 3))
    with pytest.raises(InputError, match=r'no array "z" in .*a.zarr. It holds: x \(11, 6, 5\), y'):
        open_data(tmp_path, x="z")


def test_numpys_dates_are_counted_from_1970(tmp_path):
    zarr.open_group(tmp_path, mode="w").create_array("x", data=np.array(["1970-01-03"], "M8[h]"))
    assert read_all(tmp_path, targets=False)["x"].tolist() == [48]
    assert open_data(tmp_path, targets=False).origin.time_units(0, "x")[0] == "hours since 1970-01-01"


@pytest.mark.parametrize("options", [{}, {"compressors": zarr.codecs.BloscCodec()}, {"shards": (8, 4, 4)}])
def test_a_store_that_changes_or_is_damaged_is_named(tmp_path, options):
    path = write_group(tmp_path / "a.zarr", **options)
    dataset = open_data(path)
    time.sleep(0.02)
    zarr.open_array(path / "x")[0] = 7
    with pytest.raises(RunError, match=r"a.zarr/x/c/0/0/0 was written to"):
        dataset.gather(np.arange(11))
    chunk = path / "x/c/0/0/0"
    chunk.write_bytes(chunk.read_bytes()[:-9])
    with pytest.raises(InputError, match=r"a.zarr/x.* damaged"):
        read_all(path)
    shutil.rmtree(path)
    with pytest.raises(RunError, match="was deleted"):
        dataset.gather(np.arange(11))


@pytest.mark.parametrize("options", [{}, {"shards": (8, 4, 4)}])
def test_a_chunk_that_is_deleted_or_rewritten_under_its_old_date_ends_the_reading(tmp_path, options):
    dataset = open_data(write_group(tmp_path / "a.zarr", **options))
    chunk = tmp_path / "a.zarr/x/c/0/0/0"
    time.sleep(0.02)
    before = chunk.stat()
    chunk.write_bytes(chunk.read_bytes())
    os.utime(chunk, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(RunError, match="was written to, or"):
        dataset.gather(np.arange(11))
    chunk.unlink()
    with pytest.raises(RunError, match=r"x/c/0/0 gained or lost a file"):
        dataset.gather(np.arange(11))


def test_staging_copies_the_arrays_in_use_and_follows_changes(tmp_path):
    path, config = write_group(tmp_path / "a.zarr"), {"stage": str(tmp_path / "local"), "targets": False}
    dataset = open_data(path, **config)
    assert [folder.name for folder in (tmp_path / "local").glob("*/*/*")] == ["x"]
    zarr.open_array(path / "x")[:4] = 0  # Which deletes those chunks.
    np.testing.assert_array_equal(dataset.gather(np.arange(11))["x"], X)
    np.testing.assert_array_equal(read_all(path, **config)["x"], zarr.open_array(path / "x"))
