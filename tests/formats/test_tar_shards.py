"""WebDataset shards, beside the webdataset library's reading."""

import io
import tarfile

import numpy as np
import pytest
import webdataset
from PIL import Image

from hvdtrain.errors import InputError
from hvdtrain.formats.storage import streams
from tests.helpers.reading import open_data
from tests.helpers.records import assert_same, encoded, noise, pillows, read_samples

IMAGE = encoded(noise(4, 4, 3))


def written(path, samples):
    with webdataset.TarWriter(str(path)) as writer:
        for number, sample in enumerate(samples):
            writer.write({"__key__": f"v1.0/{number:04}", **sample})
    return path


def packed(path, members, **options):
    with tarfile.open(path, "w", **options) as archive:
        for name, content in members:
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return path


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz"])
def test_members_are_what_webdataset_decodes(tmp_path, name):
    samples = (
        {
            "jpg": noise(20 + number % 3, 30, 3, seed=number),
            "cls": number % 7,
            "depth.npy": noise(4000, seed=number).astype("f4"),
            "txt": f"café {number}",
            "json": {"meta": {"Score": number if number % 2 else number / 4}, "label": "ba"[number % 2]},
        }
        for number in range(90)
    )
    path = written(tmp_path / name, samples)
    expected = list(webdataset.WebDataset(str(path), shardshuffle=False).decode("rgb8"))
    found = read_samples(path, pad=0)
    assert_same(found["x"], [sample["jpg"] for sample in expected])
    assert found["y"] == [sample["cls"] for sample in expected]
    found = read_samples(path, x=["depth", "json.meta.Score"], y="json.label", text="txt")
    assert_same(found["x#0"], [sample["depth.npy"] for sample in expected])
    assert found["x#1"] == [sample["json"]["meta"]["Score"] for sample in expected]
    assert found["words.txt"] == [sample["txt"] for sample in expected] and found["y"][:2] == [1, 0]


@pytest.mark.parametrize("kind", ["palette", "two bits", "16 bits", "one bit"])
def test_a_mask_keeps_its_labels_when_it_is_resized(tmp_path, kind):
    labels = noise(4, 4) % (2 if kind == "one bit" else 4)
    if kind == "16 bits":
        labels = labels.astype("u2") * 1000
    mask = Image.fromarray(labels.astype(bool) if kind == "one bit" else labels)
    if kind in ("palette", "two bits"):
        mask.putpalette(noise(12 if kind == "two bits" else 768).tolist())
    written(tmp_path / "a.tar", [{"png": IMAGE, "seg.png": encoded(mask)}])
    found = read_samples(tmp_path, y="seg.png", image={"size": [8, 8], "mode": "rgb", "bits": 8})
    assert_same(found["x"], [pillows(IMAGE, size=(8, 8))])
    assert_same(found["y"], [labels.repeat(2, 0).repeat(2, 1)])


def test_an_image_is_turned_upright_and_keeps_its_depth(tmp_path):
    pixels = noise(3, 5).astype("u2") * 257
    (turned := Image.Exif())[0x112] = 6
    written(tmp_path / "a.tar", [{"png": encoded(np.rot90(pixels), exif=turned), "cls": 0}])
    assert_same(read_samples(tmp_path)["x"], [pixels[..., None]])


@pytest.mark.parametrize("kind", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_shard_that_tar_made_from_a_folder(tmp_path, kind):
    long = "./" + "n" * 120
    members = [("./README.md", b"x"), ("./._a.png", b"\0"), ("./a.cls", b"cat\n"), ("./a.PNG", IMAGE)]
    members += [(f"{long}.cls", b"7\n"), (f"{long}.jpg", IMAGE), (f"{long}.pth", b"\x80")]
    found = read_samples(packed(tmp_path / "a.tar", members, format=kind))
    assert_same(found["x"], [pillows(IMAGE)] * 2)
    assert found["y"] == [1, 0]


def test_large_members_that_are_not_used_are_not_read(tmp_path, monkeypatch):
    dataset = open_data(written(tmp_path / "a.tar", [{"png": IMAGE, "cls": 1, "mp4": bytes(200_000)}] * 4))
    sizes = []
    read = streams.read_exactly_into
    monkeypatch.setattr(
        streams, "read_exactly_into", lambda *given: (sizes.append(given[2].size), read(*given))
    )
    dataset.gather(np.arange(4))
    assert 0 < sum(sizes) < 50_000


def test_missing_members_under_data_missing(tmp_path):
    samples = [{"npy": np.arange(2)}, {"cls": "cat"}, {"npy": np.ones(2, int), "cls": ""}]
    found = read_samples(written(tmp_path / "a.tar", samples), y="cls", missing="drop")
    assert_same(found["x"], [[0, 1], [np.nan] * 2, [1, 1]])
    assert found["y"] == [-1, 0, -1]


def objects():
    np.save(content := io.BytesIO(), np.array([{}]))
    return content.getvalue()


@pytest.mark.parametrize(
    ("members", "config", "message"),
    [
        ([("b.png", IMAGE)], {}, 'sample "b" has no "cls", only png'),
        ([("b.png", IMAGE), ("b.png", IMAGE)], {}, '"b.png" twice'),
        ([("b.png", b"junk"), ("b.cls", b"1")], {}, 'sample "b" is not an image'),
        ([("b.png", IMAGE), ("b.cls", b"cat")], {}, 'sample "b" is not of the same kind.*data.categorical'),
        ([("a.pth", b"\x80\x04")], {"x": "pth"}, 'sample "a" is a pickle'),
        ([("a.x.pyd", b"\x80\x04")], {}, 'sample "a" is a pickle'),
        ([("a.npy", objects())], {"x": "npy"}, 'sample "a" cannot be read as an array'),
        ([("a.txt", b"words")], {"x": "txt"}, "not a number.*data.text"),
        ([("a.json", b'{"k": 1}')], {"y": "json"}, "Name one of its fields: k"),
        ([("a.json", b'{"k": 1}')], {"y": "json.q"}, '"json.q" of sample "a" is missing'),
        ([("a.json", b'{"k": 1}')], {"y": "json.q", "missing": "drop"}, 'no member "json.q"'),
    ],
)
def test_a_refusal_names_the_sample(tmp_path, members, config, message):
    with pytest.raises(InputError, match=message):
        open_data(packed(tmp_path / "a.tar", [("a.png", IMAGE), ("a.cls", b"0"), *members]), **config)


@pytest.mark.parametrize(
    "damage",
    [
        lambda whole: whole[:2048],
        lambda whole: whole[:2100],
        lambda whole: whole[:2600],
        lambda whole: whole[:2048] + b"?" + whole[2049:],
        lambda whole: whole * 2,
    ],
)
def test_a_shard_that_ends_early_is_not_read_in_part(tmp_path, damage):
    path = packed(tmp_path / "a.tar", [("a.png", IMAGE), ("a.cls", b"0"), ("b.png", IMAGE), ("b.cls", b"0")])
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=r"a\.tar is cut short, damaged or joined"):
        open_data(path)
