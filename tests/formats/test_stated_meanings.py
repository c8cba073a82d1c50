"""What Hugging Face, TFDS and HDF5 say of their numbers is followed. The files are laid out as theirs are."""

import json
import zlib

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hvdtrain.errors import InputError
from tests.formats.test_record_features import example, frame
from tests.formats.test_tar_shards import packed
from tests.helpers.reading import open_data, read_all
from tests.helpers.records import assert_same, encoded, noise, read_samples

pytestmark = pytest.mark.usefixtures("tensorflow")


def write_hugging_face(path, names, numbers):
    features = {"y": {"_type": "ClassLabel", "names": names}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(pa.table({"x": [0.0] * len(numbers), "y": numbers}, metadata=metadata), path)


def write_enum(path, names, numbers):
    classes = h5py.enum_dtype({name: number for number, name in enumerate(names)}, "i1")
    with h5py.File(path, "w") as file:
        file["rows"] = np.array([(0, number) for number in numbers], [("x", "f4"), ("y", classes)])


def write_tfds(folder, features, records):
    folder.mkdir(exist_ok=True)
    (folder / "features.json").write_text(json.dumps({"featuresDict": {"features": features}}))
    (shard := folder / "toy-train.tfrecord-00000-of-00001").write_bytes(b"".join(map(frame, records)))
    return str(shard)


def write_tfds_classes(folder, names, numbers):
    shard = write_tfds(folder, {"y": {"classLabel": {}}}, [example(x=0.0, y=number) for number in numbers])
    (folder / "y.labels.txt").write_text("".join(f"{name}\n" for name in names))
    return shard


WRITERS = [write_hugging_face, write_enum, write_tfds_classes]


def named_files(folder, write, *names_and_numbers):
    paths = [folder / str(number) for number in range(len(names_and_numbers))]
    return [write(path, *given) or str(path) for path, given in zip(paths, names_and_numbers, strict=True)]


@pytest.mark.parametrize("write", WRITERS)
def test_class_numbers_mean_what_their_own_file_says(tmp_path, write):
    files = named_files(tmp_path, write, (["cat", "dog"], [0, 1]), (["dog", "cat"], [0, 0, 1]))
    assert read_all(files, x="x")["y"].tolist() == [0, 1, 1, 1, 0]
    assert open_data(files, x="x").origin.schema.classes == ["cat", "dog"]
    assert read_all(files[0], x="x", classes=["dog", "cat"])["y"].tolist() == [1, 0]
    assert read_all(files[0], x="x", classes=["Katze", "Hund"])["y"].tolist() == [0, 1]


@pytest.mark.parametrize("write", WRITERS)
def test_classes_keep_the_numbers_that_their_file_gives_them(tmp_path, write):
    files = named_files(tmp_path, write, (["neg", "unused", "both"], [2, 0]))
    assert open_data(files, x="x").origin.schema.classes == ["neg", "unused", "both"]
    assert read_all(files, x="x")["y"].tolist() == [2, 0]


@pytest.mark.parametrize("write", WRITERS)
def test_a_label_of_minus_one_is_missing(tmp_path, write):
    files = named_files(tmp_path, write, (["cat", "dog"], [0, 1, -1]))
    with pytest.raises(InputError, match=r"(row|sample|record) 2.*data\.missing"):
        read_all(files, x="x")
    assert read_all(files, x="x", missing="mask")["y"].tolist() == [0, 1, -1]


def test_the_cached_index_holds_only_while_the_files_beside_a_shard_stay(tmp_path, monkeypatch):
    shard = write_tfds_classes(tmp_path, ["cat", "dog"], [0, 1])

    def classes():
        return open_data(shard, x="x").origin.schema.classes

    (tmp_path / "features.json").rename(tmp_path / "later.json")
    assert classes() == []
    (tmp_path / "later.json").rename(tmp_path / "features.json")
    assert classes() == ["cat", "dog"]
    (tmp_path / "y.labels.txt").write_text("wolf\nlynx\n")
    assert classes() == ["wolf", "lynx"]
    monkeypatch.delattr("hvdtrain.data.files.index.probe")
    assert classes() == ["wolf", "lynx"]


def tensor(shape, dtype, encoding="none"):
    return {"tensor": {"shape": {"dimensions": list(map(str, shape))}, "dtype": dtype, "encoding": encoding}}


VALUES = noise(2, 3, 4).astype("f4")
FLAT, RAW = VALUES.ravel().tolist(), VALUES.tobytes()


@pytest.mark.parametrize(
    ("described", "stored", "expected"),
    [
        (tensor([2, 3, 4], "float32"), {"x": FLAT}, VALUES),
        ({"sequence": {"feature": tensor([3, 4], "float32"), "length": "-1"}}, {"x": FLAT}, VALUES),
        (tensor([], "uint64"), {"x": -1}, np.uint64(2**64 - 1)),
        (tensor([2, -1, 4], "float32", "bytes"), {"x": RAW}, VALUES),
        (tensor([2, 3, 4], "float32", "zlib"), {"x": zlib.compress(RAW)}, VALUES),
        (tensor([-1, -1, 4], "float32", "bytes"), {"x/value": RAW, "x/shape": [2, 3, 4]}, VALUES),
        (
            {"image": {"dtype": "float32"}},
            {"x": encoded(VALUES[0, ..., None].view("u1"))},
            VALUES[0, ..., None],
        ),
    ],
)
def test_a_tfds_feature_is_decoded_as_its_description_says(tmp_path, described, stored, expected):
    shard = write_tfds(tmp_path, {"x": described}, [example(**stored, y=0)] * 2)
    np.testing.assert_array_equal(read_samples(shard)["x"][1], expected, strict=True)


def test_tfds_gives_a_gray_image_the_channels_that_it_describes(tmp_path):
    described = {"image": {"shape": {"dimensions": ["-1", "-1", "3"]}, "dtype": "uint8"}}
    images = [noise(2, 2, 3), noise(2, 2)]
    shard = write_tfds(tmp_path, {"x": described}, [example(x=encoded(image), y=0) for image in images])
    assert_same(read_samples(shard)["x"], [images[0], np.dstack([images[1]] * 3)])


def test_long_integers_beside_gaps_are_refused(tmp_path):
    long = 2**53 + 1
    (tmp_path / "a.tfrecord").write_bytes(frame(example(x=long, y=0)) + frame(example(y=0)))
    packed(tmp_path / "a.tar", [("0.x", b"%d" % long), ("0.y", b"0"), ("1.y", b"0")])
    pq.write_table(pa.table({"x": [[long], [None]], "y": [0, 0]}), tmp_path / "a.parquet")
    for path in tmp_path.iterdir():
        with pytest.raises(InputError, match=r"pass 2\*\*53"):
            open_data(path, x="x", missing=0)
