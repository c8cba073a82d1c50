"""Samples whose parts lie apart: in an unsorted tar file, or in several TIFF files."""

import gzip

import numpy as np
import pytest
import tifffile

from hvdtrain.errors import InputError
from hvdtrain.formats.schema import Schema
from hvdtrain.runs.migrations.format_2_reading import Format2Rules
from tests.formats.test_tar_shards import packed
from tests.helpers.boxes import check_boxes
from tests.helpers.reading import open_data, read_all
from tests.helpers.records import noise

CELLS = noise(2, 3, 6, 7)  # Its axes are channel, depth, row and column.
OME = '<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="{}">{}</OME>'


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("config", [{}, {"missing": "mean"}])
def test_members_that_lie_apart_are_one_sample(tmp_path, pack, config):
    order = ["0.x", "0.y", "1.x", "2.x", "3.y", "2.y", "1.y", "3.x"]
    members = [(name, name[0].encode() + (b"0" if "y" in name else b"")) for name in order]
    path = packed(tmp_path / "a.tar", members)
    path.write_bytes(pack(path.read_bytes()))
    found = read_all(path, **config)
    assert found["x"].tolist() == [0, 1, 2, 3] and found["y"].tolist() == [0, 10, 20, 30]


def test_a_name_that_comes_back_whole_is_another_sample(tmp_path):
    members = [(f"{name}.{key}", b"%d" % number) for number, name in enumerate("aba") for key in "xy"]
    assert read_all(packed(tmp_path / "a.tar", members))["y"].tolist() == [0, 1, 2]


def image_element(files, depth):
    planes = "".join(
        f'<TiffData FirstC="{channel}" PlaneCount="{depth}"><UUID FileName="{name}">{name}</UUID></TiffData>'
        for channel, name in enumerate(files)
    )
    sizes = f'SizeX="7" SizeY="6" SizeZ="{depth}" SizeC="{len(files)}" SizeT="1"'
    return f'<Image><Pixels DimensionOrder="XYZCT" Type="uint8" {sizes}>{planes}</Pixels></Image>'


def write_ome(folder, images, depth=3, described_in=None, **options):
    """Each image is a list of files, and each file holds one channel."""
    whole = "".join(image_element(files, depth) for files in images)
    if described_in and described_in.endswith(".ome"):
        (folder / described_in).write_text(OME.format(described_in, whole))
    for name, values in zip((name for files in images for name in files), CELLS, strict=True):
        body = whole if described_in in (None, name) else f'<BinaryOnly MetadataFile="{described_in}"/>'
        text = OME.format(name, body)
        tifffile.imwrite(
            folder / name,
            values[:depth],
            photometric="minisblack",
            description=text,
            metadata=None,
            **options,
        )
    return folder


@pytest.mark.parametrize("described_in", [None, "a_red.ome.tif", "a.companion.ome"])
@pytest.mark.parametrize(("depth", "options"), [(1, {}), (3, {}), (3, {"compression": "zlib"})])
def test_an_image_in_several_files_is_one_sample(tmp_path, depth, options, described_in):
    files = write_ome(tmp_path, [["a_red.ome.tif", "a_green.ome.tif"]], depth, described_in, **options)
    expected = np.moveaxis(CELLS[:, :depth].squeeze(), 0, -1)
    np.testing.assert_array_equal(read_all(files)["x"], [expected])
    dataset = open_data(files)
    check_boxes(dataset)
    assert str(tmp_path / "a_green.ome.tif") in dataset.origin.linked_files


@pytest.mark.parametrize(
    ("late", "described_in"), [("a_green.ome.tif", None), ("a.companion.ome", "a.companion.ome")]
)
def test_a_file_that_completes_an_indexed_image_is_seen(tmp_path, late, described_in):
    (folder := tmp_path / "data").mkdir()
    write_ome(folder, [["a_red.ome.tif", "a_green.ome.tif"]], 1, described_in)
    (folder / late).rename(tmp_path / late)
    assert read_all(folder)["x"].shape[-1] == 1
    (tmp_path / late).rename(folder / late)
    np.testing.assert_array_equal(read_all(folder)["x"], [np.moveaxis(CELLS[:, 0], 0, -1)])


def test_files_that_the_config_or_their_description_tells_apart_stay_apart(tmp_path):
    files = write_ome(tmp_path, [["a_red.ome.tif", "a_green.ome.tif"]])
    found = read_all(files, x="red", y="green")
    np.testing.assert_array_equal([found["x"][0, ..., 0], found["y"][0]], CELLS)
    write_ome(tmp_path, [["a_green.ome.tif"], ["a_red.ome.tif"]])
    np.testing.assert_array_equal(read_all(files)["x"][..., 0], CELLS)


def test_a_released_run_keeps_each_plane_as_a_sample(tmp_path):
    files = write_ome(tmp_path, [["a.ome.tif", "b.ome.tif"]], depth=1)
    np.testing.assert_array_equal(
        read_all(files, schema=Schema(rules=Format2Rules()))["x"][..., 0], CELLS[:, 0]
    )


def test_an_image_that_lacks_a_file_is_refused(tmp_path):
    text = OME.format("a.tif", image_element(["a.tif", "b.tif", "c.tif"], 1))
    tifffile.imwrite(tmp_path / "a.tif", CELLS[0, 0], description=text, metadata=None)
    tifffile.imwrite(tmp_path / "b.tif", CELLS[1, 0])
    with pytest.raises(InputError, match=r"a.tif is one image with .*b.tif, and some .* are missing"):
        open_data(tmp_path)


def test_a_file_of_several_positions_is_refused(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as writer:
        for values in CELLS:
            writer.write(values, photometric="minisblack", metadata={"axes": "ZYX"})
    with pytest.raises(InputError, match="several images of one size"):
        open_data(tmp_path)
