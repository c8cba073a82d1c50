"""`hvdtrain init`. The guides' tests follow it to the end for a table, a series and volumes."""

import io
import tarfile
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from PIL import Image

import hvdtrain
from hvdtrain.cli.parser import parse
from hvdtrain.config.loading import load_config
from hvdtrain.formats.records.record_framing import frame
from tests.helpers.command_line import command

RNG = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()


def drafted(*words):
    command("init", "project", "--data", "data", *words)
    return load_config("project/config.yaml")


def save_image(path, shape, most=256):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(RNG.integers(most, size=shape, dtype="u1")).save(path)


def images_in_classes():
    for number in range(12):
        shape = (20 + number, 24, 3)[: 2 + (number > 0)]
        save_image(f"data/{('cat', 'dog', 'owl')[number % 3]}/{number}.png", shape)


def images_with_masks():
    for number in range(8):
        save_image(f"data/{number}.jpg", (17 + number, 20, 3))
        save_image(f"data/{number}_mask.png", (17 + number, 20), most=4)


def signals():
    with h5py.File("data/signals.h5", "w") as file:
        file["waves"], file["depth"] = RNG.normal(size=(20, 50, 2)), RNG.normal(size=(20, 5))


def one_hot_digits():
    np.save("data/x_train.npy", RNG.integers(256, size=(20, 12, 12), dtype="u1"))
    np.save("data/y_train.npy", np.eye(6)[RNG.integers(6, size=20)])


def sentences():
    texts = [f"this is the review with the number {number}" for number in range(20)]
    pd.DataFrame({"label": [0, 1] * 10, "review": texts}).to_parquet("data/reviews.parquet")


def an_archive_for_each_sample():
    for number in range(12):
        np.savez(f"data/{number}.npz", image=RNG.normal(size=(12, 12, 3)), label=number % 3)


def records():
    rows = [(number, RNG.normal(), b"ab"[number % 2 :], number % 3) for number in range(40)]
    with h5py.File("data/records.h5", "w") as file:
        file["rows"] = np.array(rows, [("id", "i4"), ("size", "f4"), ("site", "S2"), ("label", "i4")])


@pytest.mark.slow
@pytest.mark.usefixtures("tensorflow")
@pytest.mark.parametrize(
    ("write_files", "model", "outputs"),
    [
        (images_in_classes, "convolutional", 3),
        (images_with_masks, "U-Net", 4),
        (signals, "convolutional", 5),
        (one_hot_digits, "convolutional", 6),
        (sentences, "word vectors", 2),
        (an_archive_for_each_sample, "convolutional", 3),
        (records, "fully connected", 3),
    ],
)
def test_what_it_writes_trains(write_files, model, outputs):
    write_files()
    assert drafted().model_args["outputs"] == outputs and model in Path("project/model.py").read_text()
    found = hvdtrain.Trainer.from_config("project/config.yaml", {"epochs": 1}).train()
    assert np.isfinite(found["metrics"]["valid_loss"])


@pytest.mark.slow
@pytest.mark.usefixtures("tensorflow", "own_signals")
def test_a_keras_archive_gets_from_its_file_to_classes():
    x, y = RNG.normal(size=(60, 5)), np.arange(60) % 3
    np.savez("data/set.npz", x_train=x[:50], y_train=y[:50], x_test=x[50:], y_test=y[50:])
    assert (drafted().data.x, load_config("project/config.yaml").data.y) == ("x_train", "y_train")
    found = hvdtrain.Trainer.from_config("project/config.yaml", {"epochs": 30}).train()
    assert found["best"]["step"] < found["step"]  # The classes are noise, so it overfits.
    words = ["predict", "project/run", "-o", "out.csv", "--data", "data/set.npz", "data.x=x_test"]
    assert f"For the best, step {found['best']['step']}, add --checkpoint best" in command(*words)
    table = pd.read_csv("out.csv")
    assert table.predicted_class.tolist() == table.filter(like="prediction_").to_numpy().argmax(1).tolist()
    assert len(table) == 10 and "For the best" not in command(*words, "--checkpoint", "last")


def test_a_folder_whose_name_looks_like_a_setting_is_data():
    Path("model=a").mkdir()
    options = parse(["evaluate", "run", "--data", "model=a", "year=2020", "batch_size=4"])
    assert (options.data, options.overrides) == (["model=a", "year=2020"], ["batch_size=4"])


def test_ids_that_repeat_are_held_out_together_and_unused_columns_have_their_reasons():
    columns = {"patient_id": np.arange(60) // 2, "site": "a", "size": RNG.normal(size=60)}
    columns |= {"ill": [0, 1] * 30, "remark": ["x", "y", *[""] * 58]}
    pd.DataFrame(columns).to_csv("data/table.csv", index=False)
    data = drafted().data
    assert (data.x, data.y, data.id, data.split_by) == (["size"], "ill", "patient_id", "patient_id")
    assert "left out: 'site' (one value), 'remark' (mostly empty)" in Path("project/config.yaml").read_text()


def test_an_nnunet_task_trains_without_its_unlabelled_scans():
    for folder, most in (("imagesTr", 256), ("labelsTr", 3), ("imagesTs", 256)):
        for number in range(4):
            save_image(Path(f"data/{folder}/case{number}.png"), (8, 8), most)
    assert "warning" not in command("init", "project", "--data", "data")
    folders = load_config("project/config.yaml").data.train
    assert [Path(folder).name for folder in folders] == ["imagesTr", "labelsTr"]


def test_a_tables_columns_are_told_apart_and_their_names_stay_text():
    odd, numbers = 'size: "big" # or\nnot', range(40)
    columns = {"PatientId": numbers, odd: RNG.normal(size=40), "no": ["a", "b", "?", "a"] * 10}
    columns |= {"name\nepochs: 0": [f"n{number}" for number in numbers], "ill": [0, 1] * 20}
    pd.DataFrame(columns).to_csv("data/table.csv", index=False)
    config = drafted()
    assert (config.data.x, config.data.y, config.data.id) == ([odd, "no"], "ill", "PatientId")
    assert config.data.categorical == ["no", "ill"] and config.data.missing == "mean"
    assert config.epochs > 0 and "the last one is a guess" in Path("project/config.yaml").read_text()


def test_a_column_that_some_files_lack_is_no_input():
    table = pd.DataFrame(RNG.normal(size=(20, 3)), columns=["a", "extra", "y"])
    table.to_csv("data/2020.csv", index=False)
    table.drop(columns="extra").to_csv("data/2021.csv", index=False)
    assert drafted().data.x == ["a"]


def test_an_hdf5_file_of_columns_is_a_table():
    records()
    data = drafted().data
    assert (data.x, data.y, data.id) == (["size", "site"], "label", "id")
    assert data.categorical == ["site", "label"]


@pytest.mark.parametrize("ending", ["csv", "tsv"])
def test_the_header_is_found_below_a_title_and_above_cells_that_look_like_names(ending):
    rows = [f"{number / 3},{'yn'[number % 2]},{number / 7}" for number in range(20)]
    text = "\n".join(["Prices", "size,sold,price", *rows])
    Path(f"data/table.{ending}").write_text(text if ending == "csv" else text.replace(",", "\t"))
    data = drafted().data
    assert (data.x, data.y) == (["size", "sold"], "price")


@pytest.mark.parametrize("row", ["1,2,3", "1,2,cat"])
def test_a_table_without_a_header_is_refused(row):
    Path("data/table.csv").write_text(f"{row}\n" * 9)
    assert "list them in data.csv.columns" in command("init", "project", "--data", "data", status=2)


def test_parquet_offers_its_folders_and_not_a_pandas_index():
    table = pd.DataFrame({"size": RNG.normal(size=20), "year": [1, 2] * 10, "target": RNG.normal(size=20)})
    table.set_axis(RNG.permutation(20)).to_parquet("data", partition_cols=["year"])
    assert drafted().data.x == ["size", "year"]
    assert "left out" not in Path("project/config.yaml").read_text()


def variables():
    return xr.Dataset({"waves": (("n", "t"), RNG.normal(size=(9, 4))), "depth": ("n", RNG.normal(size=9))})


def tar_with_members_apart():
    with tarfile.open("data/a.tar", "w") as archive:
        for name, variable in variables().items():
            for number, values in enumerate(variable.values):
                np.save(content := io.BytesIO(), values)
                member = tarfile.TarInfo(f"{number}.{name}")
                member.size = content.tell()
                archive.addfile(member, io.BytesIO(content.getvalue()))


def tfrecord():
    import tensorflow as tf

    with Path("data/a.tfrecord").open("wb") as file:
        for number in range(9):
            features = {"waves": RNG.normal(size=4), "depth": [number / 7]}
            features = {name: {"float_list": {"value": values}} for name, values in features.items()}
            file.write(frame(tf.train.Example(features={"feature": features}).SerializeToString()))


@pytest.mark.parametrize(
    "write_file",
    [
        lambda: variables().to_netcdf("data/a.nc", format="NETCDF3_CLASSIC"),
        lambda: variables().to_netcdf("data/a.nc", format="NETCDF4"),
        lambda: variables().to_zarr("data/a.zarr", consolidated=False),
        tar_with_members_apart,
        pytest.param(tfrecord, marks=pytest.mark.slow),
    ],
)
def test_each_format_lists_its_names(write_file):
    write_file()
    data = drafted().data
    assert (data.x, data.y) == ("waves", "depth")


def test_an_archive_is_one_sample_if_its_arrays_share_no_rows():
    an_archive_for_each_sample()
    config = drafted()
    assert (config.data.per_file, config.data.x, config.data.y) == (True, "image", "label")
    assert config.model_args["outputs"] == 3


@pytest.mark.parametrize(("words", "per_file"), [([], False), (["data.per_file=true"], True)])
def test_archives_whose_arrays_share_rows_are_one_sample_each_only_when_told(words, per_file):
    for number in range(4):
        np.savez(
            f"data/{number}.npz", image=RNG.normal(size=(16, 16, 3)), mask=RNG.integers(2, size=(16, 16))
        )
    assert drafted(*words).data.per_file == per_file
    assert ("U-Net" in Path("project/model.py").read_text()) == per_file


def test_it_asks_where_it_cannot_tell_and_takes_the_answer():
    np.savez("data/all.npz", a=np.ones((9, 3)), b=np.ones((9, 4)), c=RNG.normal(size=9))
    assert "add data.x=NAME data.y=NAME" in command("init", "project", "--data", "data", status=2)
    assert not Path("project").exists()
    config = drafted("data.x=a", "data.y=c")
    assert (config.data.x, config.data.y, config.model_args) == ("a", "c", {"outputs": 1})


@pytest.mark.parametrize("name", ["config.yaml", "model.py", "pendulums.csv"])
def test_it_overwrites_nothing(name):
    Path("data", name).write_text("mine")
    assert "overwrites nothing" in command("init", "data", status=2)
    assert [path.read_text() for path in Path("data").iterdir()] == ["mine"]
