"""Files that are one sample each, and boxes of samples, against nibabel, tifffile, Pillow and NumPy."""

import io

import h5py
import netCDF4
import nibabel
import numpy as np
import psutil
import pytest
import tifffile
import zarr
from PIL import Image

from hvdtrain.errors import InputError
from tests.helpers.boxes import check_boxes, random_box
from tests.helpers.reading import open_data, read_all

VOLUME = np.random.default_rng(0).integers(0, 1000, (9, 40, 35)).astype("i2")
PATCH = {"size": [4, 4]}


def only_sample(path, **config):
    dataset = open_data(path, **{"targets": False, **config})
    check_boxes(dataset)
    assert len(dataset) == 1
    return {key: values[0] for key, values in dataset.gather(np.arange(1)).items()}


def write_hdf5(**options):
    def write(path, **arrays):
        with h5py.File(path, "w") as file:
            for name, values in arrays.items():
                file.create_dataset(name, data=values, **(options if values.ndim == 3 else {}))

    return write


def write_netcdf3(path, **arrays):
    with netCDF4.Dataset(path, "w", format="NETCDF3_CLASSIC") as file:
        for name, values in arrays.items():
            axes = [file.createDimension(f"{name}{axis}", size) for axis, size in enumerate(values.shape)]
            file.createVariable(name, values.dtype, axes)[...] = values


def write_zarr(path, **arrays):
    group = zarr.open_group(path, mode="w")
    for name, values in arrays.items():
        group.create_array(name, data=values, chunks=(4, 16, 16)[: values.ndim])


WRITERS = {
    "npz": (np.savez, [1, 1, 1]),
    "compressed npz": (np.savez_compressed, None),
    "Fortran": (lambda path, x, **others: np.savez(path, x=np.asfortranarray(x), **others), [1, 1, 1]),
    "contiguous": (write_hdf5(), [1, 1, 1]),
    "gzip": (write_hdf5(chunks=(4, 16, 16), compression="gzip"), [4, 16, 16]),
    "lzf": (write_hdf5(chunks=(4, 16, 16), compression="lzf"), [4, 16, 16]),
    "NetCDF-3": (write_netcdf3, [1, 1, 1]),
    "Zarr": (write_zarr, [4, 16, 16]),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_a_file_is_one_sample_or_rows_and_gives_boxes_of_either(tmp_path, kind):
    write, tile = WRITERS[kind]
    (tmp_path / "ill").mkdir()
    arrays = {"x": VOLUME, "age": np.array(61.5), "other": np.arange(5, dtype="i4")}
    write(path := tmp_path / "ill/a.npz", **arrays)
    found = only_sample(path, per_file=True, x=["x", "other"], y="age", targets=True)
    for values, name in zip(found.values(), ["x", "other", "age"], strict=True):
        np.testing.assert_array_equal(values, arrays[name], strict=True)
    by_folder = open_data(tmp_path, per_file=True)
    assert by_folder.origin.schema.classes == ["ill"] and by_folder.parts[0].tiles.get("x") == tile
    check_boxes(by_folder)
    rows = open_data(path, targets=False)
    assert rows.parts[0].tiles.get("x") == (tile and tile[1:])
    check_boxes(rows)
    with pytest.raises(InputError, match=r"data.per_file"):
        open_data(path, y="age")


def test_per_file_is_refused_for_a_table(tmp_path):
    (tmp_path / "a.csv").write_text("x,y\n1,2\n")
    with pytest.raises(InputError, match=r"data.per_file: .*a.csv"):
        open_data(tmp_path, per_file=True)


@pytest.mark.parametrize("kind", ["gzip", "Zarr"])
def test_a_box_reads_only_its_chunks(tmp_path, kind):
    volume = np.random.default_rng(0).integers(-(2**15), 2**15, (16, 64, 64), "i2")
    WRITERS[kind][0](tmp_path / "a", x=volume)
    source = open_data(tmp_path / "a", per_file=True, targets=False).parts[0].source
    source.read(0, 1)
    before = psutil.Process().io_counters().read_chars
    source.read_box(0, {"x": (slice(4, 12), slice(16, 48), slice(0, 32))})
    assert psutil.Process().io_counters().read_chars - before < 1.2 * 8 * 32 * 32 * 2


@pytest.mark.parametrize("kind", [nibabel.Nifti1Image, nibabel.Nifti2Image])
@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
def test_nifti_gives_nibabels_values(tmp_path, kind, name):
    path = tmp_path / name
    kind(VOLUME, np.eye(4), kind.header_class(endianness=">"), dtype="i2").to_filename(path)
    np.testing.assert_array_equal(only_sample(path)["x"], VOLUME[..., None], strict=True)
    assert ("x" in open_data(path).parts[0].tiles) == (name == "a.nii")
    kind(np.stack([VOLUME, -VOLUME], -1) / 7, np.eye(4), dtype="i2").to_filename(path)
    np.testing.assert_allclose(only_sample(path)["x"], nibabel.load(path).get_fdata(), rtol=1e-6)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InputError, match=f"{name} (ends at|is damaged)"):
        read_all(path)


@pytest.mark.parametrize(
    ("options", "tile"),
    [
        ({}, [1, 1, 1, 1]),
        ({"bigtiff": True, "byteorder": ">"}, [1, 1, 1, 1]),
        ({"imagej": True, "truncate": True, "metadata": {"axes": "ZYX"}}, [1, 1, 1, 1]),
        ({"compression": "zlib", "rowsperstrip": 7, "predictor": True}, [1, 7, 35, 1]),
        ({"tile": (16, 32), "metadata": None}, [1, 16, 32, 1]),
        ({"tile": (2, 16, 16), "volumetric": True, "compression": "zlib"}, [2, 16, 16, 1]),
    ],
)
def test_a_tiff_stack_gives_tifffiles_values(tmp_path, options, tile):
    tifffile.imwrite(path := tmp_path / "a.tif", VOLUME, **options)
    np.testing.assert_array_equal(only_sample(path)["x"], VOLUME[..., None], strict=True)
    assert open_data(path).parts[0].tiles["x"] == tile
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(InputError, match=r"a.tif"):
        read_all(path)


def test_tiff_pages_that_were_written_one_by_one_are_a_stack(tmp_path):
    pages = [Image.fromarray(page.astype("u2")) for page in VOLUME]
    pages[0].save(tmp_path / "a.tif", save_all=True, append_images=pages[1:])
    for page in VOLUME:
        tifffile.imwrite(tmp_path / "b.tif", page, append=True, compression="zlib")
    for name in ("a.tif", "b.tif"):
        np.testing.assert_array_equal(only_sample(tmp_path / name)["x"][..., 0], VOLUME)


def test_a_tiffs_channels_come_last(tmp_path):
    path, bands = tmp_path / "a.tif", np.moveaxis(VOLUME, 0, -1) / 3
    tifffile.imwrite(path, bands, photometric="minisblack", planarconfig="contig", tile=(16, 16))
    np.testing.assert_array_equal(only_sample(path)["x"], bands, strict=True)
    assert only_sample(path, image={"size": [8, 6]})["x"].shape == (8, 6, 9)
    tifffile.imwrite(path, VOLUME / 3, photometric="minisblack", planarconfig="separate", compression="zlib")
    np.testing.assert_array_equal(only_sample(path)["x"], bands, strict=True)
    stack = VOLUME[:8].reshape(4, 2, 40, 35)
    tifffile.imwrite(path, stack, ome=True, metadata={"axes": "ZCYX"})
    np.testing.assert_array_equal(only_sample(path)["x"], np.moveaxis(stack, 1, -1))
    with pytest.raises(InputError, match=r"data.image.size: .*not a flat image"):
        open_data(path, image={"size": [8, 6]})


def test_a_flat_tiff_has_tiles_for_patches_and_the_same_pixels(tmp_path):
    pixels = np.moveaxis(VOLUME[:3], 0, -1).astype("u1")
    tifffile.imwrite(path := tmp_path / "a.tif", pixels, tile=(16, 16), compression="zlib", bigtiff=True)
    for config in ({}, {"patch": PATCH}):
        np.testing.assert_array_equal(only_sample(path, **config)["x"], pixels, strict=True)
    assert open_data(path, patch=PATCH).parts[0].tiles["x"] == [16, 16, 3]


@pytest.mark.usefixtures("tensorflow")
@pytest.mark.parametrize("options", [{}, {"subsampling": 0}, {"subsampling": 1}, {"progressive": True}])
@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_a_box_of_a_jpeg_is_decoded_alone_to_pillows_pixels(tmp_path, monkeypatch, mode, options):
    rng = np.random.default_rng(0)
    image = Image.fromarray(rng.integers(0, 256, (75, 101, 3), np.uint8)).convert(mode)
    image.save(path := tmp_path / "a.jpg", **options)
    expected = np.atleast_3d(Image.open(io.BytesIO(path.read_bytes())))
    source = open_data(path).parts[0].source
    monkeypatch.setattr(Image, "open", None)
    for box in (random_box(rng, expected.shape) for _ in range(100)):
        np.testing.assert_array_equal(source.read_box(0, {"x": box})["x"], expected[box], strict=True)
