"""Fills, categories, tokens, statistics and padding, against NumPy and pandas."""

import os

import numpy as np
import pandas as pd
import pytest

from hvdtrain.data.preparing import statistics
from hvdtrain.errors import InputError
from hvdtrain.formats.source import as_objects
from tests.helpers.views import epoch_of, everything, on_ranks, splits_of, steps_of


def prepared(splits, split="train"):
    splits.train_feed()
    loader = splits.pass_feed(split).loader
    return loader.read(np.arange(len(loader.dataset)))


@pytest.fixture
def table(tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"age": rng.gamma(4, 8, 90), "port": rng.choice(["S", "C", "Q"], 90)})
    table = table.assign(deck=rng.choice([1, 2, 10], 90), fare=1e9 + rng.random(90), y=rng.normal(50, 9, 90))
    table = table.mask(rng.random(table.shape) < 0.1)
    table.to_csv(tmp_path / "a.csv", index=False)
    return table


@pytest.mark.parametrize("missing", ["mean", "median", -1, "mask"])
def test_a_table_with_gaps_and_words(tmp_path, table, missing):
    found = prepared(splits_of(tmp_path, categorical=["port", "deck"], missing=missing))
    numbers = table[["age", "fare"]]
    fills = {"median": numbers.median(), -1: -1}.get(missing, numbers.mean())
    expected = pd.concat(
        [numbers.fillna(fills), pd.get_dummies(table.port), pd.get_dummies(table.deck)], axis=1
    )
    np.testing.assert_allclose(found["x"], expected.to_numpy(float), rtol=1e-14)
    np.testing.assert_array_equal(found["present.y"], table.y.notna())
    np.testing.assert_allclose(found["y"], table.y.fillna(0), rtol=1e-14)


def test_drop_leaves_the_rows_that_pandas_leaves_but_predicts_for_all(tmp_path, table):
    data = {"x": {"numbers": ["age"], "port": "port"}, "categorical": "port", "missing": "drop"}
    splits = splits_of(tmp_path, **data)
    found = prepared(splits)
    complete = table.dropna(subset=["age", "port", "y"])
    np.testing.assert_allclose(found["y"], complete.y)
    np.testing.assert_array_equal(found["x.port"][:, 0], complete.port.map({"C": 1, "Q": 2, "S": 3}))
    assert f"{90 - len(complete)} of 90 rows" in splits.notes[0]
    loader = splits_of(tmp_path, targets=False, schema=splits.schema, **data).pass_feed("train").loader
    np.testing.assert_allclose(
        loader.read(np.arange(90))["x.numbers"][:, 0], table.age.fillna(complete.age.mean())
    )


def test_statistics_are_the_training_splits_with_the_same_bits_on_any_ranks(tmp_path, table, monkeypatch):
    monkeypatch.setattr(statistics, "_READ_BYTES", 200)
    data = {"categorical": ["port", "deck"], "missing": "mean", "normalize": True, "scales_targets": True}

    def schema(ranks=None):
        splits = splits_of(tmp_path, ranks=ranks, valid_fraction=0.3, **data)
        splits.train_feed()
        return splits.schema

    assert on_ranks(3, schema) == [schema()] * 3
    splits = splits_of(tmp_path, valid_fraction=0.3, **data)
    train, valid = everything(splits.training_samples()), everything(splits.dataset("valid"))
    found = prepared(splits, "valid")
    for key, values in (("x", found["x"][:, :2]), ("y", found["y"])):
        expected = (valid[key] - np.nanmean(train[key], axis=0)) / np.nanstd(train[key], axis=0)
        np.testing.assert_allclose(values, np.nan_to_num(expected), atol=1e-5)


def test_windows_get_the_statistics_of_their_rows_and_a_transform_those_of_its_results():
    rng = np.random.default_rng(0)
    rows = {
        "t": rng.normal(280, 5, (50, 4, 6)),
        "q": rng.normal(1e-9, 1e-10, (50, 4, 6)),
        "c": np.full((50, 4, 6), 0.1),
    }
    splits = splits_of(rows, x=["t", "q", "c"], y="t", time={"history": 3}, normalize=["x", "y"])
    splits.train_feed()
    scales = splits.preparation.scales
    np.testing.assert_allclose(scales["x"].mean, [rows["t"].mean(), rows["q"].mean(), 0.1], rtol=1e-12)
    np.testing.assert_allclose(scales["x"].deviation, [rows["t"].std(), rows["q"].std(), 1], rtol=1e-12)
    assert scales["y"].mean == pytest.approx(rows["t"].mean(), rel=1e-12)

    def logarithm(sample, rng, training):
        return sample | {"x": np.log(sample["x"])}

    found = prepared(splits_of((rows["t"][:, 0], np.zeros(50)), transform=logarithm, normalize=True))["x"]
    np.testing.assert_allclose([found.mean(axis=0), found.std(axis=0) - 1], 0, atol=1e-9)


def test_a_run_keeps_its_statistics_until_its_settings_change():
    def mean_of(values, schema=None, **data):
        splits = splits_of((values[:, None], values), schema=schema, normalize=True, **data)
        splits.train_feed()
        return splits.preparation.scales["x"].mean, splits.schema

    mean, schema = mean_of(np.arange(5.0))
    assert mean == mean_of(np.arange(9.0), schema)[0] == 2
    assert mean_of(np.arange(9.0), schema, missing=0)[0] == 4


def test_what_cannot_be_prepared_is_named(tmp_path, table):
    values = np.array([[1.0], [np.nan]])
    with pytest.raises(InputError, match=r'sample 1 of data.train: "x" has the value nan.*data.missing'):
        splits_of((values, np.zeros(2)), normalize=True).train_feed()
    table.assign(age=np.nan).to_csv(tmp_path / "a.csv", index=False)
    data = {"missing": "mean", "categorical": ["port"]}
    with pytest.raises(InputError, match='the column "age" has no value at all'):
        splits_of(tmp_path, **data).train_feed()
    with pytest.raises(InputError, match=r'data\.categorical: "port" is no input'):
        splits_of(tmp_path, x=["fare"], **data).train_feed()
    with pytest.raises(InputError, match='"port" needs an input of its own'):
        splits_of(tmp_path, x=["fare", "port"], text="port", missing=0).train_feed()
    with pytest.raises(InputError, match=r'data\.normalize: "x\.fare" is no input or target'):
        splits_of(tmp_path, x=["fare"], normalize="x.fare", missing=0).train_feed()


def test_text_becomes_ids_by_frequency(tmp_path):
    (tmp_path / "a.csv").write_text('review,y\n"Good, good film!",1\nbad film; good cast,0\n,1\n')
    splits = splits_of(tmp_path, text="review", tokens={"vocabulary": 5, "length": 3})
    np.testing.assert_array_equal(prepared(splits)["x"], [[2, 2, 3], [4, 3, 2], [1, 0, 0]])
    assert splits.preparation.vocabularies == {"review": ["good", "film", "bad"]}


def sequences(count=200):
    lengths = np.random.default_rng(0).integers(1, 100, count)
    return as_objects(np.full((length, 2), number + 1.0) for number, length in enumerate(lengths)), lengths


def test_a_batch_is_padded_to_its_longest_sample():
    x, lengths = sequences(5)
    y = as_objects(np.ones(length, "u1") for length in lengths)
    found = prepared(splits_of((x, y), pad=7, pad_multiple=16))
    assert found["x"].shape == (5, 96, 2) and lengths.max() > 80
    is_real = np.arange(96) < lengths[:, None]
    np.testing.assert_array_equal(found["x"][..., 0], np.where(is_real, np.arange(1, 6)[:, None], 7))
    np.testing.assert_array_equal([found["present.x"], found["present.y"]], [is_real, is_real])
    with pytest.raises(InputError, match='"y" is uint8, which cannot hold -1'):
        prepared(splits_of((x, y), pad=-1))


def test_grouping_by_length_saves_padding_and_has_one_order_on_any_ranks():
    x, lengths = sequences(803)

    def feed(ranks=None, grouped=True):
        return splits_of(
            (x, np.arange(803)), 8, ranks, pad=0, group_by_length=grouped, window="400kB"
        ).train_feed()

    def padded_steps(steps):
        return sum(step[0]["x"][..., 0].size for step in steps)

    alone = steps_of(feed())
    assert feed().order.round_steps < len(alone)
    assert padded_steps(alone) < 1.25 * lengths.sum() < 0.75 * padded_steps(steps_of(feed(grouped=False)))
    assert sorted(epoch_of(feed(), "y")) == list(range(803))
    shares = on_ranks(3, lambda ranks: steps_of(feed(ranks), first_step=7))
    for expected, *own in zip(alone[7:], *shares, strict=True):
        np.testing.assert_array_equal(
            np.concatenate([rows["y"] for step in own for rows in step]), expected[0]["y"]
        )


def test_a_transform_evens_out_shapes_or_makes_them_vary():
    x, lengths = sequences(6)

    def first_step(sample, rng, training):
        return sample | {"x": sample["x"][0]}

    def repeated(sample, rng, training):
        return sample | {"x": np.ones(sample["y"], "f4")}

    assert list(prepared(splits_of((x, lengths), transform=first_step))["x"][:, 0]) == [1, 2, 3, 4, 5, 6]
    np.testing.assert_array_equal(
        prepared(splits_of((lengths, lengths), transform=repeated, pad=0))["x"].sum(1), lengths
    )
    with pytest.raises(InputError, match=r"for sample 1 of data\.train.*or set data\.pad"):
        prepared(splits_of((lengths, lengths), transform=repeated))


def test_workers_give_the_bits_of_one_thread():
    def noisy(sample, rng, training):
        return {"x": sample["x"] + rng.normal(size=3), "process": os.getpid()}

    def feed(**data):
        return splits_of((np.zeros((50, 3)), np.zeros(50)), transform=noisy, **data).train_feed()

    np.testing.assert_array_equal(epoch_of(feed(workers=2, prefetch=True), "x", 1), epoch_of(feed(), "x", 1))
    assert os.getpid() not in epoch_of(feed(workers=2), "process")
