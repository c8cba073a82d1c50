"""Data behind s3:// URLs, on a server that the tests start."""

import gzip
import shutil

import h5py
import numpy as np
import pandas as pd
import pytest
import webdataset
import zarr

from hvdtrain.errors import InputError, RunError
from hvdtrain.formats.records.record_framing import frame
from tests.helpers.jobs import result, run
from tests.helpers.reading import open_data
from tests.helpers.records import assert_same, encoded, noise, read_samples
from tests.helpers.s3_server import BUCKET, forget_clients, s3_server

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("weed"), reason="needs SeaweedFS's weed on PATH"),
]
X, Y = noise(60, 5000), np.arange(60)
TABLE = pd.DataFrame({"a": X[:, 0], "note": [f"row {number}" for number in Y], "year": Y % 2, "y": Y})


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as client:
        yield client


def uploaded(s3, folder):
    for path in folder.rglob("*"):
        if path.is_file():
            s3.pipe_file(f"{BUCKET}/{folder.name}/{path.relative_to(folder)}", path.read_bytes())
    return f"s3://{BUCKET}/{folder.name}"


def csv(folder):
    TABLE.to_csv(folder / "a.csv")
    TABLE.to_csv(folder / "b.tsv.gz", sep="\t")
    return {"text": "note"}


def parquet(folder):
    TABLE.to_parquet(folder, partition_cols=["year"], row_group_size=7, index=False)
    return {"text": "note"}


def tfrecord(folder):
    from tensorflow.core.example.example_pb2 import Example
    from tensorflow.core.example.feature_pb2 import Feature

    records = [
        frame(
            Example(
                features={"feature": {"x": Feature(int64_list={"value": row[: y + 2]})}}
            ).SerializeToString()
        )
        for row, y in zip(X, Y, strict=True)
    ]
    (folder / "a.tfrecord").write_bytes(b"".join(records))
    for name in "bc":
        (folder / f"{name}.tfrecord").write_bytes(gzip.compress(records[0]))
    return {"pad": 0, "targets": False}


def tar(folder):
    for name in ("a.tar", "b.tar.gz"):
        with webdataset.TarWriter(str(folder / name)) as writer:
            for row, y in zip(X, Y, strict=True):
                writer.write({"__key__": str(y), "png": row.reshape(50, 100), "cls": int(y)})
    return {}


def hdf5(folder):
    with h5py.File(folder / "a.h5", "w") as file:
        file.create_dataset("x", data=X, chunks=(8, 5000), compression="gzip")
        file["y"] = Y
    return {}


def npy(folder):
    np.save(folder / "a_x.npy", X)
    np.save(folder / "a_y.npy", Y)
    np.savez_compressed(folder / "b.npz", x=X, y=Y)
    return {}


def zarr_store(folder):
    group = zarr.open_group(folder / "a.zarr", mode="w")
    group.create_array("x", data=X, chunks=(16, 2500))
    group.create_array("y", data=Y)
    return {}


def images(folder):
    for number, name in enumerate(("cat", "dog")):
        (folder / name).mkdir()
        (folder / name / "a b.jpg").write_bytes(encoded(noise(8, 8, 3, seed=number), "JPEG"))
    return {}


@pytest.mark.parametrize("write", [csv, parquet, tfrecord, tar, hdf5, npy, zarr_store, images])
def test_objects_give_the_samples_and_chunks_of_local_files(s3, tmp_path, write):
    (folder := tmp_path / write.__name__).mkdir()
    config = write(folder)
    url = uploaded(s3, folder)
    local, remote = read_samples(folder, **config), read_samples(url, **config)
    assert list(local) == list(remote)
    for key in local:
        assert_same(remote[key], local[key])
    chunks = [[part.chunks for part in open_data(place, **config).parts] for place in (folder, url)]
    assert chunks[0] == chunks[1]


@pytest.mark.usefixtures("tensorflow")
def test_the_gpt_reads_text_from_a_url(s3):
    from hvdtrain.tasks.built_in.gpt import GPT

    s3.pipe_file(f"{BUCKET}/text/a.txt", b"abc\r\nab")
    assert GPT(context=5).open("train", [f"s3://{BUCKET}/text/a.txt"]).read(0, 1)["y"].tolist() == [
        [6, 7, 4, 5, 6]
    ]


def test_a_rewritten_object_ends_the_reading_and_is_indexed_anew(s3):
    url = f"s3://{BUCKET}/rewritten/t.csv"
    s3.pipe_file(url, b"a,y\n1,cat\n")
    dataset = open_data(url)
    s3.pipe_file(url, b"a,y\n2,dog\n")
    with pytest.raises(RunError, match=r"t\.csv was written to while it was in use"):
        dataset.gather(np.arange(1))
    assert open_data(url).origin.schema.classes == ["dog"]


@pytest.mark.parametrize("url", ["s3://absent/a.csv", "s3://absent/*.csv", f"s3://{BUCKET}/absent"])
def test_what_is_not_there_is_named(s3, url):
    with pytest.raises(InputError, match=r"data\.train.*absent"):
        open_data(url)


@pytest.mark.parametrize("name", ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"])
@pytest.mark.parametrize("pattern", ["t.csv", "*.csv", ""])
def test_wrong_credentials_are_not_taken_for_missing_files(s3, monkeypatch, name, pattern):
    s3.pipe_file(f"{BUCKET}/private/t.csv", b"a,y\n1,2\n")
    monkeypatch.setenv(name, "wrong")
    forget_clients()
    try:
        with pytest.raises(InputError, match=rf"s3://{BUCKET}/private.*credentials"):
            open_data(f"s3://{BUCKET}/private/{pattern}")
    finally:
        forget_clients()


def test_two_ranks_train_from_the_store_to_the_weights_that_local_files_give(s3, project):
    folder = project.parent
    exact = ["exact=true", "micro_batch_size=3"]
    run("train", project, *exact, f"run_dir={folder}/local")
    urls = [f"data.{split}={uploaded(s3, folder / split)}/*.h5" for split in ("train", "valid")]
    for split in ("train", "valid"):
        shutil.rmtree(folder / split)
    run("train", project, *exact, f"run_dir={folder}/remote", *urls, ranks=2)
    assert result(folder / "remote")["weights_sha256"] == result(folder / "local")["weights_sha256"]
