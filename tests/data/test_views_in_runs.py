"""The views through training, resuming, predicting and exporting, on real ranks."""

import warnings

import keras
import loky
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import xarray as xr
from PIL import Image

import hvdtrain
from hvdtrain.errors import InputError
from hvdtrain.formats.source import as_objects
from tests.data import view_cases
from tests.data.view_cases import predictions
from tests.helpers import toy
from tests.helpers.jobs import result, run

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory, pools, tensorflow):
    """Trained on one rank without a break, and on three with one."""
    folder = tmp_path_factory.mktemp("views")
    view_cases.write_all(folder)
    # A worker of an earlier test would grow by TensorFlow's size, which loky takes for a leak and warns of.
    loky.get_reusable_executor(1).shutdown()
    with warnings.catch_warnings(action="error", category=UserWarning):
        view_cases.train_all(folder, folder / "one")
    for stop in (5, None):
        pools.of(3).run(view_cases.train_all, folder, folder / "three", stop)
        assert "UserWarning" not in pools.of(3).output
    return folder


def exports(folder, name):
    as_keras, saved_model = hvdtrain.export(folder / "one" / name)
    served = tf.saved_model.load(saved_model)
    return keras.saving.load_model(as_keras), lambda x: served.serve(x)


def scores(folder, name):
    return result(folder / "one" / name)["metrics"]


@pytest.mark.parametrize("name", ["windows", "patches", "padded images", "table", "steps"])
def test_one_rank_and_three_with_a_stop_give_the_same_bits(folder, name):
    assert (
        result(folder / "one" / name)["weights_sha256"] == result(folder / "three" / name)["weights_sha256"]
    )
    (one, captions), (three, others) = predictions(folder / "one", name), predictions(folder / "three", name)
    assert captions == others
    for own, other in zip(one, three, strict=True):
        np.testing.assert_array_equal(own, other)


def test_a_forecast_is_in_kelvin_and_scored_on_the_sea_alone(folder):
    forecast, captions = predictions(folder / "one", "windows")
    late = xr.open_dataset(folder / "sea/b.nc").sel(time=slice("2000-01-31", None))
    assert captions["time"][0] == "2000-02-02T00:00:00"
    errors = forecast[..., 0] - late.sst.values[3:]
    early = xr.concat(
        [xr.open_zarr(folder / "sea/a.zarr", consolidated=False), xr.open_dataset(folder / "sea/b.nc")],
        "time",
    )
    found = scores(folder, "windows")
    assert found["valid_mae"] == pytest.approx(np.nanmean(np.abs(errors)), rel=1e-4)
    assert found["valid_root_mean_squared_error"] == pytest.approx(np.sqrt(np.nanmean(errors**2)), rel=1e-4)
    assert found["valid_loss"] == pytest.approx(np.nanmean(errors**2) / np.nanvar(early.sst[:30]), rel=1e-4)
    raw = np.stack([late.sst, late.wind], axis=-1)
    for model in exports(folder, "windows"):
        np.testing.assert_allclose(model(np.stack([raw[:3], raw[1:4]])), forecast[:2], rtol=1e-6)


@pytest.mark.parametrize("name", ["patches", "padded images"])
def test_each_image_gets_an_output_of_its_own_size(folder, name):
    outputs, captions = predictions(folder / "one", name)
    model = hvdtrain.load_model(folder / "one" / name)
    right = []
    for output, file in zip(outputs, captions["file"], strict=True):
        image = np.asarray(Image.open(file))
        corner = image[None, :8, :8] if name == "patches" else image[None]
        assert output.shape == image.shape
        np.testing.assert_allclose(model(corner)[0], output[: corner.shape[1], : corner.shape[2]], atol=1e-5)
        right += list((output.argmax(-1) == image[..., 0] // 100).flat)
    if name == "padded images":
        assert scores(folder, name)["valid_accuracy"] == pytest.approx(np.mean(right))


def test_a_tables_export_takes_its_columns_as_they_are(folder):
    table = pd.read_csv(folder / "b.csv")
    table.loc[0, ["home port", "deck", "note"]] = "Z", 7, "An unheard-of FILM"
    table.drop(columns="price").to_csv(folder / "new.csv", index=False)
    with pytest.warns(UserWarning, match="values that the training data lacks"):
        hvdtrain.predict(folder / "one/table", folder / "new.npy", folder / "new.csv")
    expected = np.load(folder / "new.npy")
    assert 2000 < expected.mean() < 8000
    columns = {name: tf.constant(table[name]) for name in ("age", "deck")}
    columns |= {name: tf.constant(list(table[name].fillna(""))) for name in ("home port", "note")}
    for model in exports(folder, "table"):
        np.testing.assert_allclose(model(columns), expected, rtol=1e-5)
    found = hvdtrain.evaluate(folder / "one/table", folder / "b.csv")["valid_mae"]
    hvdtrain.predict(folder / "one/table", folder / "b.npy", folder / "b.csv")
    assert found == pytest.approx(np.nanmean(np.abs(np.load(folder / "b.npy")[:, 0] - table.price)), rel=1e-5)


def test_padding_counts_in_no_score(folder):
    steps = pd.read_parquet(folder / "steps.parquet")
    hvdtrain.predict(folder / "one/steps", folder / "all.h5", folder / "steps.parquet")
    outputs, _ = predictions(folder, "all")
    assert [len(output) for output in outputs] == [len(labels) for labels in steps.y]
    logits, labels = np.concatenate(outputs), np.concatenate(steps.y)
    found = hvdtrain.evaluate(folder / "one/steps", folder / "steps.parquet")
    losses = keras.losses.sparse_categorical_crossentropy(labels, logits, from_logits=True)
    assert found["valid_loss"] == pytest.approx(np.mean(losses), rel=1e-5)
    assert found["valid_accuracy"] == pytest.approx(np.mean(logits.argmax(-1) == labels))
    with pytest.raises(InputError, match=r"differ in size from sample to sample\. Use \.h5"):
        hvdtrain.predict(folder / "one/steps", folder / "all.csv")


@pytest.mark.parametrize("loss", ["mse", "binary_crossentropy", lambda y, out: tf.abs(y - out)])
def test_a_step_on_masked_targets_is_that_of_the_present_values(tmp_path, loss):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(8, 3)).astype("f4"), rng.integers(0, 2, (8, 4)).astype("f4")
    y[rng.random(y.shape) < 0.4] = np.nan
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(4, "sigmoid")])
    with tf.GradientTape() as tape:
        outputs = tf.boolean_mask(model(x), ~np.isnan(y))[:, None]
        value = tf.reduce_mean(keras.losses.get(loss)(y[~np.isnan(y)][:, None], outputs))
    expected = [
        weight - step
        for weight, step in zip(model.get_weights(), tape.gradient(value, model.weights), strict=True)
    ]
    settings = {
        "loss": loss,
        "batch_size": 8,
        "micro_batch_size": 3,
        "optimizer": "sgd",
        "schedule": {"value": 1},
    }
    toy.fit(tmp_path, model, {"train": (x, y), "missing": "mask"}, **settings)
    for weight, wanted in zip(model.get_weights(), expected, strict=True):
        np.testing.assert_allclose(weight, wanted, atol=1e-5)


def test_lengths_share_a_trace(tmp_path):
    traces = []

    class Counted(keras.layers.Layer):
        def call(self, values):
            traces.append(not tf.executing_eagerly())
            return values

    def traces_for(count):
        traces.clear()
        x = as_objects(np.ones((length, 2), "f4") for length in range(1, count))
        model = keras.Sequential([Counted(), keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(1)])
        data = {"train": (x, np.ones(len(x))), "pad": 0, "model_sees_padding": True}
        toy.fit(tmp_path / str(count), model, data)
        return sum(traces)

    assert traces_for(9) == traces_for(81)


@pytest.mark.parametrize("pooling", ["mean", "recurrent", "sum"])
def test_a_model_that_does_not_ignore_padding_is_refused(tmp_path, pooling):
    def build(masks):
        layers, steps = keras.layers, keras.Input((None, 2))
        values = layers.Dense(3)(layers.Masking()(steps) if masks else steps)
        if pooling == "sum":  # Padding shows in it only once the biases have moved.
            pooled = keras.ops.sum(values * keras.ops.max(steps, -1, keepdims=True) if masks else values, 1)
        else:
            pooled = (layers.GlobalAveragePooling1D() if pooling == "mean" else layers.SimpleRNN(2))(values)
        return keras.Model(steps, layers.Dense(1)(pooled))

    data = {"train": (as_objects(np.ones((length, 2), "f4") for length in range(1, 5)), np.ones(4)), "pad": 0}
    with pytest.raises(InputError, match=r"does not ignore padding.*mask_zero"):
        toy.fit(tmp_path / "refused", build(masks=False), data)
    assert toy.fit(tmp_path / "masked", build(masks=True), data)[0]["status"] == "finished"


def test_text_by_characters_is_exported_with_its_line_breaks(tmp_path):
    texts = np.array(["a\nb é", "b,\r\nB", "", "abab abab"], object)
    model = [
        keras.layers.Embedding(12, 2, mask_zero=True),
        keras.layers.GlobalAveragePooling1D(),
        keras.layers.Dense(1),
    ]
    data = {"train": {"note": texts, "y": np.arange(4.0)}, "x": "note", "text": "note"}
    toy.fit(
        tmp_path / "run", keras.Sequential(model), data | {"tokens": {"split": "characters", "length": 6}}
    )
    hvdtrain.predict(tmp_path / "run", tmp_path / "out.npy", {"note": texts})
    exported = keras.saving.load_model(hvdtrain.export(tmp_path / "run", tmp_path / "model.keras")[0])
    np.testing.assert_allclose(exported(tf.constant(texts)), np.load(tmp_path / "out.npy"), atol=1e-6)


def test_a_changed_view_is_refused_and_a_new_run_inherits_the_statistics(tmp_path):
    def train(name, values, history=2, **settings):
        data = {"train": {"v": values}, "x": "v", "y": "v", "time": {"history": history}, "normalize": True}
        model = keras.Sequential([keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(1, name="out")])
        toy.fit(tmp_path / name, model, data, **settings)
        return hvdtrain.load_model(tmp_path / name)(np.full((1, 2, 1), 9.0))

    first = train("first", np.arange(20.0))
    with pytest.raises(InputError, match=r"data\.time\.history: 2 -> 3"):
        train("first", np.arange(20.0), history=3)
    tuned = train("tuned", np.arange(100.0), init_from=str(tmp_path / "first"), schedule={"value": 1e-12})
    np.testing.assert_allclose(tuned, first, rtol=1e-5)


def test_check_tells_what_is_done_and_draws_it(folder):
    (folder / "check.yaml").write_text(
        "{model: tests.data.view_cases:forecaster, loss: mse, batch_size: 4, epochs: 1, data: {train: sea, "
        "x: [sst, wind], y: sst, time: {history: 3}, missing: mask, normalize: true}}"
    )
    output = run("check", folder / "check.yaml", "--picture", folder / "samples.png")
    assert '37 windows from 40 rows in 2 files (HDF5, Zarr) by "time", with no gap' in output
    assert "111 missing" in output and "y: normalised by mean 2" in output
    assert np.asarray(Image.open(folder / "samples.png").convert("RGB")).std() > 30


def test_targets_are_normalised_only_for_a_model_that_can_reach_them_and_ids_never(tmp_path):
    class Hidden(keras.Model):
        def __init__(self, activation):
            super().__init__()
            self.inner = keras.layers.TimeDistributed(keras.layers.Dense(1, activation))

        def call(self, x):
            return keras.ops.reshape(self.inner(x), (-1, 4))

    x = np.random.default_rng(0).random((8, 4, 3))
    for activation in (None, "sigmoid", "relu"):
        folder = tmp_path / str(activation)
        toy.fit(folder, Hidden(activation), {"train": (x, 1e9 + x[..., 0]), "normalize": True})
        hvdtrain.predict(folder, folder / "out.npy", x)
        assert (np.abs(np.load(folder / "out.npy") - 1e9).max() < 5) == (activation is None)
    with pytest.raises(InputError, match=r"data\.normalize: the run was trained with true"):
        hvdtrain.predict(folder, folder / "out.npy", x, overrides={"data.normalize": False})
    model = keras.Sequential([keras.layers.Embedding(8, 2), keras.layers.Flatten(), keras.layers.Dense(1)])
    with pytest.raises(InputError, match='would scale "x", which holds ids'):
        toy.fit(tmp_path / "ids", model, {"train": (np.arange(8)[:, None], np.ones(8)), "normalize": True})


def test_an_output_is_cut_to_the_input_that_it_follows(tmp_path):
    source, target = keras.Input((None, 1), name="source"), keras.Input((None, 1), name="target")
    context = keras.ops.sum(source, axis=1, keepdims=True)
    model = keras.Model({"source": source, "target": target}, keras.layers.Dense(1)(target + context))
    long, short = (as_objects(np.ones((size, 1), "f4") for size in sizes) for sizes in ([5, 2, 9], [1, 4, 3]))
    x = {"source": long, "target": short}
    toy.fit(tmp_path / "run", model, {"train": (x, short), "pad": 0})
    hvdtrain.predict(tmp_path / "run", tmp_path / "out.h5", {"x": x})
    assert [len(output) for output in predictions(tmp_path, "out")[0]] == [1, 4, 3]
