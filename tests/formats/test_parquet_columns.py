"""Words, nulls, lists, tensors, partitions and images in Parquet, beside Arrow's and Pillow's reading."""

import datetime as dt

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hvdtrain.errors import InputError
from hvdtrain.formats.source import Field
from tests.helpers.reading import AS_RELEASED, new_folder, open_data
from tests.helpers.records import assert_same, encoded, noise, pillows, read_samples

NAN = np.nan


def written(folder, name="t", options=None, **columns):
    folder.mkdir(parents=True, exist_ok=True)
    columns.setdefault("y", list(range(len(next(iter(columns.values()))))))
    pq.write_table(pa.table(columns), folder / f"{name}.parquet", **{"row_group_size": 2} | (options or {}))
    return folder


@pytest.mark.parametrize(
    ("column", "words"),
    [
        (pa.array(["007", None]), ["007", None]),
        (pa.array(["b", ""]).dictionary_encode(), ["b", None]),
        (pa.array([2**60 + 1, None]), [str(2**60 + 1), None]),
        (pa.array([3.0, NAN]), ["3", None]),
        (pa.array([True, False]), ["true", "false"]),
        (pa.array([b"a", None]), ["a", None]),
        (pa.nulls(2), [None, None]),
        (pa.array([dt.date(2020, 2, 29), None]), ["2020-02-29", None]),
        (pa.array([0, 1500], pa.timestamp("ms")), ["1970-01-01T00:00:00", "1970-01-01T00:00:01.5"]),
        (pa.array([10**10, None], pa.timestamp("ns", "Asia/Tokyo")), ["1970-01-01T00:00:10Z", None]),
    ],
)
def test_any_column_can_be_read_as_words(tmp_path, column, words):
    found = read_samples(written(tmp_path, a=column), categorical="a", missing="drop")
    assert found == {"words.a": words, "y": [0, 1]}


@pytest.mark.parametrize("statistics", [True, False])
def test_nulls_are_nan_and_a_column_without_any_keeps_its_dtype(tmp_path, statistics):
    columns = {
        "a": [1, 2, None],
        "b": [True, None, False],
        "c": pa.array([1, None, 3], "float32"),
        "d": [1] * 3,
    }
    written(tmp_path, options={"write_statistics": statistics}, **columns, y=["b", None, "a"])
    found = read_samples(tmp_path, x=[["a", "b"], ["c"], ["d"]], missing="mean")
    assert_same(found["x#0"], [[1, 1], [2, NAN], [NAN, 0]])
    assert (found["x#1"][0].dtype, found["x#2"][0].dtype, found["y"]) == ("float32", "int64", [1, -1, 0])


def test_a_categorical_target_holds_class_names(tmp_path):
    written(tmp_path, a=[1, 2, 3], y=[10, 2, None])
    assert read_samples(tmp_path, categorical="y", missing="mask")["y"] == [0, 1, -1]


@pytest.mark.parametrize(
    ("column", "config", "message"),
    [
        ([1, 2, None], {}, "empty in row 2.*data.missing"),
        ([[1], [2], [None]], {}, "empty in row 2.*data.missing"),
        (["a", "b", ""], {"categorical": "a"}, "empty in row 2.*data.missing"),
        (["a", "b", "c"], {}, "holds string.*data.categorical or data.text"),
        ([["a"]] * 3, {"text": "a"}, "cannot be read as words"),
        ([[1], [2], [3, 4]], {}, "different lengths.*data.pad"),
        ([[1, 2], [3], [4, 5, 6]], {}, "different lengths: 1 in row 1.*data.pad"),
        ([[[1]], [[1]], [[1], [2, 3]]], {"pad": 0}, "within row 2"),
        ([[1], [2], [3, 4]], {"pad": 0, "x": ["a", "y"]}, r"Keep it apart: x: \[\[a\]"),
        ([encoded(noise(2, 2)), b"no", b""], {}, "row 1 .* is not an image"),
        ([encoded(noise(2, 2)), encoded(noise(2, 3))], {}, "row 1 .*data.image.size"),
        ([encoded(noise(2, 2)), encoded(noise(2, 2, 3))], {"pad": 0}, "row 1 .*data.image.mode"),
        ([encoded(noise(20, 20))[:-60]], {}, "row 0 .* cannot be read as an image"),
        ([{"bytes": encoded(noise(2, 2)), "path": ""}, {"path": "a.png"}], {}, "row 1.*not only a path"),
    ],
)
def test_a_refusal_names_the_row_and_the_remedy(tmp_path, column, config, message):
    with pytest.raises(InputError, match=f't.parquet: column "a".*{message}'):
        read_samples(written(tmp_path, a=column), **config)


@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(1, 3), st.integers(0, 3)), min_size=1, max_size=7), st.booleans())
def test_ragged_lists_are_arrows(tmp_path_factory, shapes, is_nested):
    samples = [noise(*shape[0 if is_nested else 1 :], seed=seed) for seed, shape in enumerate(shapes)]
    kind = pa.large_list(pa.list_(pa.int16())) if is_nested else pa.list_(pa.int16())
    folder = written(new_folder(tmp_path_factory), a=pa.array([sample.tolist() for sample in samples], kind))
    found = read_samples(folder, pad=0)["x"]
    assert_same(found, pq.read_table(folder)["a"].to_pylist())
    assert found[0].dtype == "int16"


def test_files_of_ragged_and_of_even_lists_go_together(tmp_path):
    written(tmp_path, "1", a=[[[1, 2]], [], [[3, 4], [5, 6]]])
    written(tmp_path, "2", a=[[[7, 8]]])
    assert open_data(tmp_path, pad=0).fields["x"] == Field((None, 2), "int64")
    assert_same(read_samples(tmp_path, pad=0)["x"], [[[1, 2]], np.empty((0, 2)), [[3, 4], [5, 6]], [[7, 8]]])


def test_nulls_in_and_of_lists(tmp_path):
    written(tmp_path, a=[None, [[1, None], None], [[3, 4], [5, 6]]], b=[[1.5, None], None, []])
    found = read_samples(tmp_path, x={"a": "a", "b": "b"}, pad=0, missing=0)
    assert_same(found["x.a"], [[[NAN] * 2] * 2, [[1, NAN], [NAN, NAN]], [[3, 4], [5, 6]]])
    assert_same(found["x.b"], [[1.5, NAN], [NAN], []])


@pytest.mark.parametrize("axes", [(0, 1, 2), (2, 1, 0), (1, 0, 2)])
def test_tensors_have_their_true_shape_except_in_a_released_run(tmp_path, axes):
    stored = noise(5, 2, 3, 4)
    kind = pa.fixed_shape_tensor(pa.uint8(), [2, 3, 4], permutation=axes)
    column = pa.ExtensionArray.from_storage(kind, pa.FixedSizeListArray.from_arrays(stored.ravel(), 24))
    written(tmp_path, a=column)
    assert_same(read_samples(tmp_path)["x"], stored.transpose(0, *(axis + 1 for axis in axes)))
    assert_same(read_samples(tmp_path, x="a")["x"], column.to_numpy_ndarray())
    with pytest.warns(UserWarning, match="read flat"):
        assert_same(read_samples(tmp_path, schema=AS_RELEASED)["x"], stored.reshape(5, -1))


def test_an_order_of_axes_on_which_arrow_disagrees_with_itself_is_warned_of(tmp_path):
    kind = pa.fixed_shape_tensor(pa.uint8(), [2, 3, 4], permutation=[2, 0, 1])
    written(tmp_path, a=pa.ExtensionArray.from_storage(kind, pa.array([range(24)], kind.storage_type)))
    with pytest.warns(UserWarning, match="as Arrow's specification says"):
        assert_same(read_samples(tmp_path)["x"], [np.arange(24).reshape(2, 3, 4).transpose(2, 0, 1)])


@pytest.fixture
def hive(tmp_path):
    table = pa.table(
        {"a": [0.5, 1.5, 2.5, 3.5], "year": [2020, 2021, None, 2021], "site": ["a/b é", "07"] * 2}
    )
    ds.write_dataset(
        table, tmp_path, format="parquet", partitioning=["year", "site"], partitioning_flavor="hive"
    )
    return tmp_path


def test_partitions_are_the_columns_that_arrows_data_sets_give(hive):
    expected = ds.dataset(hive, partitioning="hive").to_table().to_pandas()
    found = read_samples(hive, y="a", categorical="site", missing="mean")
    assert_same(found["x"], expected[["year"]].to_numpy())
    assert found["words.site"] == expected["site"].tolist() and found["y"] == expected["a"].tolist()
    assert read_samples(hive, x="site", categorical="site", targets=False).keys() == {"words.site"}
    with pytest.raises(InputError, match="look like numbers"):
        open_data(hive, x="a", y="site")
    assert open_data(hive, x="a", y="site", categorical="site").origin.schema.classes == ["07", "a/b é"]
    with pytest.raises(InputError, match=r'"year" is empty.*data\.missing'):
        open_data(hive, x="year", y="a")
    with pytest.raises(InputError, match=r'"site" holds string.*data\.categorical'):
        open_data(hive, y="a", missing=0)


def test_folders_that_are_inputs_by_default(tmp_path):
    for year in ("1", "1.5"):
        written(tmp_path / f"split=train/year={year}", a=[7])
    assert sorted(row.tolist() for row in read_samples(tmp_path)["x"]) == [[7, 1], [7, 1.5]]
    assert_same(read_samples(tmp_path, schema=AS_RELEASED)["x"], [[7], [7]])
    with pytest.warns(UserWarning, match='"year=1" gives an input'):
        assert_same(read_samples(tmp_path / "split=train/year=1")["x"], [[7, 1]])


@pytest.mark.parametrize("wrap", [bytes, lambda content: {"bytes": content, "path": None}])
def test_encoded_images_are_pillows(tmp_path, wrap):
    images = [encoded(noise(9, 7, 3), "JPEG"), encoded(noise(5, 8, 3)), encoded(noise(4, 4))]
    written(tmp_path, image=[wrap(content) for content in images])
    assert_same(read_samples(tmp_path, pad=0, image={"mode": "rgb"})["x"], map(pillows, images))
    found = read_samples(tmp_path, image={"size": [6, 5], "mode": "gray"})["x"]
    assert_same(found, [pillows(content, "L", (6, 5)) for content in images])
