"""Splits that do not leak, and mixtures."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hvdtrain.config.data_settings import DataConfig
from hvdtrain.config.settings import InitFromConfig
from hvdtrain.data.dataset import runs_where
from hvdtrain.errors import InputError
from hvdtrain.runs.folder import RunFolder
from hvdtrain.runs.migrations.manifests import migrated
from tests.helpers.toy import train
from tests.helpers.views import epoch_of, everything, on_ranks, splits_of, steps_of


def both_sides(files, **data):
    splits = splits_of(files, **data)
    return [
        everything(dataset)["y"].astype(int)
        for dataset in (splits.training_samples(), splits.dataset("valid"))
    ]


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.booleans(), st.booleans()), min_size=1, max_size=40))
def test_a_subset_of_a_subset(choices):
    first, second = np.array([(True, True), *choices]).T
    numbers = np.arange(len(first))
    subset = splits_of((numbers, numbers)).training_samples().subset(runs_where(first))
    found = everything(subset.subset(runs_where(second[first])))["y"]
    np.testing.assert_array_equal(found, numbers[first & second])


@pytest.fixture
def visits(tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"patient": [f"p{number}" for number in rng.integers(0, 40, 300)], "y": range(300)})
    table = table.assign(dose=rng.random(300), time=rng.integers(0, 50, 300))
    for number in range(6):
        table[number * 50 :][:50].to_csv(tmp_path / f"{number}.csv", index=False)
    return table


def test_no_group_is_on_both_sides_and_its_column_is_no_input(tmp_path, visits):
    data = {"valid_fraction": 0.2, "split_by": "patient"}
    kept, held = both_sides(tmp_path, **data)
    assert sorted([*kept, *held]) == list(range(300))
    assert abs(len(held) - 60) <= visits.patient.value_counts().max() / 2
    assert not set(visits.patient[kept]) & set(visits.patient[held])
    assert set(both_sides(tmp_path, split_seed=1, **data)[1]) != set(held)
    assert splits_of(tmp_path, **data).training_samples().origin.schema.columns["x"] == ["dose", "time"]
    for _, own in on_ranks(3, lambda ranks: both_sides(tmp_path, ranks=ranks, **data)):
        np.testing.assert_array_equal(own, held)


@pytest.mark.parametrize("split_by", [None, "patient", "file", "time"])
def test_the_split_follows_its_own_seed_or_the_stored_one_and_never_the_runs(tmp_path, visits, split_by):
    def held(**more):
        return both_sides(tmp_path, x="dose", valid_fraction=0.3, split_by=split_by, **more)[1].tolist()

    stored = {"rules": 3, "split_seed": 4}
    assert held(seed=4) == held() == held(split_seed=0, schema=stored)
    assert held(split_seed=4) == held(schema=stored, seed=1)
    assert (held(split_seed=4) == held()) == (split_by == "time")


def test_a_checkpoint_that_records_no_split_seed_keeps_the_split_of_its_seed():
    def split_seed(schema, fraction):
        definition = {"config": {"seed": 5, "data": {"valid_fraction": fraction}}, "data_schema": schema}
        return migrated({"format": 3, "definition": definition})["definition"]["data_schema"].get(
            "split_seed"
        )

    assert [split_seed({}, 0.2), split_seed({"split_seed": 0}, 0.2), split_seed({}, None)] == [5, 0, None]


@pytest.mark.slow
@pytest.mark.usefixtures("tensorflow")
def test_a_run_and_a_fit_take_their_donors_split(project, tmp_path):
    import keras

    from hvdtrain.cluster.startup import connect
    from hvdtrain.fitting.arguments import FitArguments
    from hvdtrain.fitting.fit_inputs import open_inputs

    def score(name, **more):
        usual = {"data__valid": None, "data__valid_fraction": 0.3, "steps": 1, "schedule": {"value": 0}}
        return train(project, run_dir=str(tmp_path / name), **usual, **more)["metrics"]["valid_loss"]

    def split_seed_of_fit(*earlier):
        arguments = FitArguments(str(tmp_path / "train"), validation_split=0.3)
        inputs = open_inputs(keras.Sequential(), arguments, DataConfig(), 7, connect(), False, *earlier)
        return inputs.schema["split_seed"]

    donor = tmp_path / "donor"
    assert score("donor", data__split_seed=4) == score("tuned", init_from=str(donor), seed=1)
    assert split_seed_of_fit([RunFolder(tmp_path / "tuned"), RunFolder(tmp_path / "fit-2")]) == 4
    assert split_seed_of_fit([], InitFromConfig(path=donor)) == 4 and split_seed_of_fit() == 0


def test_whole_files_and_the_latest_rows_are_held_out(tmp_path, visits):
    kept, held = both_sides(tmp_path, x="dose", valid_fraction=0.3, split_by="file")
    assert len(held) == 100 and not set(kept // 50) & set(held // 50)
    kept, held = both_sides(tmp_path, x="dose", valid_fraction=0.3, split_by="time")
    assert visits.time[kept].max() < visits.time[held].min() and 90 <= len(held) < 105


def test_a_split_that_cannot_be_made_is_refused(tmp_path, visits):
    with pytest.raises(InputError, match=r'data.split_by: no column "patients".*Did you mean "?patient'):
        both_sides(tmp_path, x="dose", valid_fraction=0.2, split_by="patients")
    with pytest.raises(InputError, match="all training samples have the same file"):
        both_sides(tmp_path / "0.csv", x="dose", valid_fraction=0.2, split_by="file")
    with pytest.raises(InputError, match=r"split_by needs data\.valid_fraction"):
        both_sides(tmp_path, x="dose", split_by="file")


@pytest.fixture
def small_and_large(tmp_path):
    np.savez(tmp_path / "small.npz", x=np.zeros((30, 1)), y=np.arange(30.0))
    pd.DataFrame({"x": 1.0, "y": np.arange(1000, 1170)}).to_parquet(
        tmp_path / "large.parquet", row_group_size=7
    )
    return [tmp_path / "small.npz", tmp_path / "large.parquet"]


def test_a_mixture_keeps_its_weights_and_gets_round_to_every_sample(small_and_large):
    feed = splits_of(small_and_large, 8, mix=[3, 1], window=1000).train_feed()
    epochs = [epoch_of(feed, "y", epoch) for epoch in range(4)]
    assert [(len(own), (own < 1000).sum()) for own in epochs] == [(200, 150)] * 4
    counts = Counter(np.concatenate(epochs))
    assert {counts[number] for number in range(30)} == {20}
    assert {counts[number] for number in range(1000, 1170)} == {1, 2}


def test_a_mixture_has_one_order_on_any_ranks_and_holds_out_from_each_entry(small_and_large):
    def splits(ranks=None):
        return splits_of(small_and_large, 8, ranks, mix=[1, 1], valid_fraction=0.1, window=1000)

    alone = [step[0]["y"] for step in steps_of(splits().train_feed(), epoch=1)]
    shares = on_ranks(3, lambda ranks: steps_of(splits(ranks).train_feed(), epoch=1, first_step=5))
    for expected, *own in zip(alone[5:], *shares, strict=True):
        np.testing.assert_array_equal(np.concatenate([rows["y"] for step in own for rows in step]), expected)
    held = everything(splits().dataset("valid"))["y"]
    assert (len(held), (held < 1000).sum()) == (20, 3) and not set(held) & set(np.concatenate(alone))


def test_a_mixture_that_does_not_fit_its_entries_is_refused(small_and_large, tmp_path):
    with pytest.raises(InputError, match="must be a list of 3 entries"):
        splits_of(small_and_large, mix=[1, 1, 1]).train_feed()
    with pytest.raises(InputError, match=r"small\.npz is in two entries"):
        splits_of([small_and_large[0], tmp_path], mix=[1, 1]).train_feed()
