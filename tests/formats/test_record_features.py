"""Images, ragged lists, words and sequences in TFRecord files, beside tf.io's and Pillow's reading."""

import gzip

import numpy as np
import pytest
import tensorflow as tf

from hvdtrain.errors import InputError
from hvdtrain.formats.records.record_framing import frame
from hvdtrain.formats.source import Field
from tests.helpers.reading import open_data
from tests.helpers.records import assert_same, encoded, noise, pillows, read_samples

pytestmark = pytest.mark.usefixtures("tensorflow")


def feature(values):
    values = values if isinstance(values, list) else [values]
    if values and isinstance(values[0], bytes):
        return tf.train.Feature(bytes_list={"value": values})
    kind = "float_list" if values and isinstance(values[0], float) else "int64_list"
    return tf.train.Feature(**{kind: {"value": values}})


def example(steps=None, **values):
    features = {"feature": {name: feature(value) for name, value in values.items()}}
    if steps is None:
        return tf.train.Example(features=features).SerializeToString()
    lists = {name: tf.train.FeatureList(feature=map(feature, items)) for name, items in steps.items()}
    return tf.train.SequenceExample(
        context=features, feature_lists={"feature_list": lists}
    ).SerializeToString()


def written(folder, records, name="a", pack=bytes):
    (folder / f"{name}.tfrecord").write_bytes(pack(b"".join(map(frame, records))))
    return folder


def test_encoded_images_of_any_size_with_class_names(tmp_path):
    images = [encoded(noise(9, 7, 3), "JPEG"), encoded(noise(5, 8, 3)), encoded(noise(4, 4, 3))]
    written(
        tmp_path,
        [example(x=image, y=name) for image, name in zip(images, [b"dog", b"cat", b"dog"], strict=True)],
    )
    found = read_samples(tmp_path, pad=0)
    assert_same(found["x"], map(pillows, images))
    np.testing.assert_array_equal(found["x"][1], tf.io.decode_png(images[1]))
    assert found["y"] == [1, 0, 1]
    found = read_samples(tmp_path, image={"size": [3, 6], "mode": "gray"})
    assert_same(found["x"], [pillows(image, "L", (3, 6)) for image in images])


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_lists_of_varying_length_are_tensorflows(tmp_path, pack):
    records = [example(x=list(range(number % 200)), y=number / 2) for number in range(1, 1500)]
    written(tmp_path, records, pack=pack)
    expected = tf.io.parse_example(records, {"x": tf.io.RaggedFeature(tf.int64)})["x"].to_list()
    found = read_samples(tmp_path, pad=0, features={"x": {"dtype": "int32"}})
    assert [sample.tolist() for sample in found["x"]] == expected and found["x"][0].dtype == "int32"
    assert found["y"][:2] == [0.5, 1] and open_data(tmp_path, pad=0).sample_bytes > 400


def test_gzipped_files_of_one_record_are_each_looked_at_when_they_may_differ(tmp_path):
    for size in (2, 3):
        raw = np.arange(size, dtype=">i2").tobytes()
        written(tmp_path, [example(x=raw, y=b"class %d" % size)], str(size), gzip.compress)
    found = read_samples(tmp_path, pad=0, features={"x": {"dtype": ">i2"}})
    assert [sample.tolist() for sample in found["x"]] == [[0, 1], [0, 1, 2]] and found["y"] == [0, 1]


def test_sequence_examples_are_tensorflows(tmp_path):
    records = [
        example({"x": [[step + 0.5, 1.0] for step in range(steps)], "tags": list(range(steps))}, y=steps)
        for steps in (0, 3, 1, 2)
    ]
    specs = {
        "x": tf.io.FixedLenSequenceFeature([2], tf.float32),
        "tags": tf.io.FixedLenSequenceFeature([], tf.int64),
    }
    expected = [tf.io.parse_single_sequence_example(record, None, specs)[1] for record in records]
    config = {"x": {"x": "x", "tags": "tags"}, "pad": 0}
    found = read_samples(written(tmp_path, records), **config)
    for name in specs:
        assert_same(found[f"x.{name}"], [parsed[name].numpy() for parsed in expected])
    assert found["y"] == [0, 3, 1, 2] and open_data(tmp_path, **config).fields["x.x"] == Field(
        (None, 2), "float32"
    )


def test_a_feature_list_of_images_is_a_clip(tmp_path):
    clips = [noise(frames, 4, 5, 3) for frames in (2, 3)]
    written(tmp_path, [example({"x": [encoded(image) for image in clip]}, y=0) for clip in clips])
    assert_same(read_samples(tmp_path, pad=0)["x"], clips)


def test_words_and_missing_features(tmp_path):
    written(tmp_path, [example(note="é".encode(), site=7), example(note=b"", site=[], age=3, y=10)])
    config = {"text": "note", "categorical": ["site", "y"], "missing": "mask"}
    assert read_samples(tmp_path, **config) == {
        "words.site": ["7", None],
        "words.note": ["é", ""],
        "y": [-1, 0],
    }
    assert_same(read_samples(tmp_path, x="age", missing=0)["x"], [np.nan, 3])
    with pytest.raises(InputError, match='no feature "ages"'):
        open_data(tmp_path, x="ages", missing=0)


@pytest.mark.parametrize(
    ("first", "second", "config", "message"),
    [
        ({"x": [1, 2]}, {"x": [1]}, {}, r"has the shape \(1,\).*data.pad"),
        ({"x": 1}, {}, {}, "is missing.*data.missing"),
        ({"x": 1}, {"x": 1.5}, {}, "is not stored as in the records before"),
        ({"x": encoded(noise(2, 2))}, {"x": encoded(noise(3, 2))}, {}, "data.image.size"),
        ({"x": encoded(noise(2, 2))}, {"x": b"word"}, {}, "raw bytes.*data.categorical"),
        ({"x": b"a"}, {"x": b"\xff"}, {"text": "x"}, "not UTF-8"),
        ({"x": b"a"}, {"x": b""}, {"categorical": "x"}, "is missing"),
        ({"steps": {"x": [1]}}, {"steps": {"x": [[1], [1, 2]]}}, {"pad": 0}, "steps of different lengths"),
    ],
)
def test_a_refusal_names_the_record_and_the_remedy(tmp_path, first, second, config, message):
    written(tmp_path, [example(**first, y=0), example(**second, y=0)])
    with pytest.raises(InputError, match=f'a.tfrecord: record 1 .*feature "x".*{message}'):
        open_data(tmp_path, **config)
