"""Samples whose files a table lists."""

import numpy as np
import pandas as pd
import pytest

from hvdtrain.errors import InputError
from tests.data.test_pairs import LABELS, write_pairs
from tests.formats.test_array_urls import upload  # noqa: F401
from tests.helpers.boxes import check_boxes
from tests.helpers.reading import open_data, read_all

NUMBERS = [10, 1, 2, 1]


@pytest.fixture
def table(tmp_path):
    write_pairs(tmp_path, "a/{}.png", "b/{}.npy")
    write_pairs(tmp_path, "c/{}.npz", "d/{}.nii")
    (tmp_path / "lists").mkdir()
    endings = {"image": "a/{}.png", "mask": "b/{}.npy", "packed": "c/{}.npz", "volume": "d/{}.nii"}
    columns = {name: [f"../{form.format(number)}" for number in NUMBERS] for name, form in endings.items()}
    others = {"kind": list("baab"), "age": [1.5, 2, 3, 4], "size": NUMBERS, "sex": list("fmmf")}
    pd.DataFrame(columns | others).to_csv(tmp_path / "lists/train.csv", index=False)
    pd.DataFrame(columns | others).to_parquet(tmp_path / "lists/train.parquet")
    return tmp_path / "lists/train.csv"


@pytest.mark.parametrize("ending", [".csv", ".parquet"])
def test_each_row_is_a_sample_in_the_tables_order(table, ending):
    table = table.with_suffix(ending)
    config = {"x": "image", "y": "mask", "paths": ["image", "mask"], "weight": "age"}
    found = read_all(table, **config)
    assert found["x"][:, 0, 0, 0].tolist() == NUMBERS and found["weight"].tolist() == [1.5, 2, 3, 4]
    np.testing.assert_array_equal(found["y"], LABELS + np.uint8(NUMBERS)[:, None, None], strict=True)
    dataset = open_data(table, **config)
    assert dataset.parts[0].tiles == {"y": [1, 1]} and str(table) in dataset.files
    check_boxes(dataset, count=2)

    (table.parent / "../b/2.npy").unlink()
    assert list(read_all(table, targets=False, **config)) == ["x"]
    with pytest.raises(InputError, match=rf'b/2.npy, which "mask" names in data row 3 of .*train{ending}'):
        open_data(table, **config)


def test_other_columns_come_from_the_table(table, tmp_path):
    config = {"y": "kind", "paths": ["packed", "volume"], "stage": str(tmp_path / "local")}
    found = read_all(table, x=["age", "packed", "size", "volume"], **config)
    shapes = {key: values.shape[1:] for key, values in found.items()}
    assert list(shapes.items()) == [("x#0", (2,)), ("x#1", (6, 8)), ("x#2", (6, 8, 1)), ("y", ())]
    assert found["y"].tolist() == [1, 0, 0, 1] and found["x#0"][:, 1].tolist() == NUMBERS
    named = {
        "x": {"image": "image", "facts": ["age", "sex"]},
        "y": "kind",
        "paths": "image",
        "categorical": "sex",
    }
    found = read_all(table, **named)
    assert found["words.sex"].tolist() == list("fmmf") and found["x.facts"].shape == (4, 1)
    assert open_data(table, **named).origin.schema.classes == ["a", "b"]
    with pytest.raises(InputError, match="Keep it apart"):
        open_data(table, **named | {"x": ["image", "sex"]})
    with pytest.raises(InputError, match='"image" is no input or target'):
        open_data(table, **named | {"x": "sex"})


def test_paths_are_relative_to_a_table_behind_a_url(table, tmp_path, upload):  # noqa: F811
    found = read_all(f"{upload(tmp_path)}/lists/train.csv", x="image", y="size", paths="image")
    assert found["x"][:, 0, 0, 0].tolist() == found["y"].tolist() == NUMBERS
