"""Calls of `hvdtrain.fit` in one process: settings, refusals, notebooks, and using the run afterwards."""

import contextlib
import json
import os
import random
import runpy
import shutil
import signal
import warnings
from functools import partial

import keras
import numpy as np
import pytest
import tensorflow as tf

import hvdtrain
from hvdtrain.runs.folder import RunFolder
from tests.fitting.fit_cases import Gan, Items, Rolling, arrays, batches, classifier, dataset, gan_arguments
from tests.fitting.fit_runs import by_keras, by_us
from tests.helpers.jobs import result, rows
from tests.helpers.scripts import by_hvdtrain

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("tensorflow")]


def fit(model, *data, **arguments):
    return hvdtrain.fit(model, *data, **{"verbose": 0, "tensorboard": False} | arguments)


def seeded(*arguments, **options):
    keras.utils.set_random_seed(0)
    return classifier(*arguments, **options)


def same_weights(one, other):
    return all(map(np.array_equal, one.get_weights(), other.get_weights()))


@pytest.mark.parametrize(
    "name", ["nests_with_two_outputs", "text_of_varying_length_from_a_dataset_of_unknown_length"]
)
def test_exact_micro_batches_give_what_keras_gives(tmp_path, name):
    ours = by_us(name, tmp_path, "run", micro_batch_size=3, exact=True)
    theirs = by_keras(name, tmp_path)
    np.testing.assert_allclose(ours["weights"], theirs["weights"], rtol=0, atol=1e-5)
    for key, values in theirs["history"].items():
        np.testing.assert_allclose(ours["history"][key], values, 1e-5, 1e-5, err_msg=key)


class CtrlC(keras.callbacks.Callback):
    def __init__(self, *steps):
        self.steps = set(steps)

    def on_train_batch_end(self, batch, logs=None):
        if (step := int(self.model.optimizer.iterations)) in self.steps:
            self.steps.remove(step)
            os.kill(os.getpid(), signal.SIGINT)


@pytest.mark.parametrize("kind", ["generator", "py_dataset", "dataset"])
def test_a_notebook_interrupts_a_fit_and_calls_it_again_with_the_same_objects(tmp_path, kind):
    def train(name, *interruptions):
        model = seeded()
        data = {
            "generator": (batch for batch in batches() * 4),
            "py_dataset": Rolling(),
            "dataset": dataset().shuffle(30, seed=1).batch(7),
        }[kind]
        callbacks = [
            keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2),
            CtrlC(*interruptions),
        ]
        arguments = {"epochs": 3, "steps_per_epoch": 5, "callbacks": callbacks, "run_dir": tmp_path / name}
        for _ in interruptions:
            with pytest.raises(KeyboardInterrupt):
                fit(model, data, **arguments)
        return model, fit(model, data, **arguments).history

    (unbroken, history), (interrupted, pieced_together) = train("unbroken"), train("interrupted", 6, 9)
    assert same_weights(unbroken, interrupted)
    assert history == pieced_together


def test_fitting_a_model_again_trains_it_further_as_in_keras(tmp_path):
    ours, theirs = seeded(), seeded()
    generators = [(batch for batch in batches() * 4) for _ in range(2)]
    for _ in range(2):
        fit(ours, generators[0], steps_per_epoch=3, run_dir=tmp_path)
    theirs.fit(generators[1], steps_per_epoch=6, verbose=0, shuffle=False)
    np.testing.assert_allclose(ours.get_weights()[0], theirs.get_weights()[0], atol=1e-6)
    assert result(tmp_path / "fit-2")["step"] == 3


def test_more_epochs_go_on_from_the_trained_weights_and_not_from_the_restored_ones(tmp_path):
    def train(name, epochs):
        model = seeded(keras.optimizers.Adam(0.1, use_ema=True))
        stopping = keras.callbacks.EarlyStopping(patience=9, restore_best_weights=True)
        arguments = {"validation_data": arrays(20, 1), "callbacks": [stopping], "run_dir": tmp_path / name}
        return model, fit(model, *arrays(), 7, epochs, **arguments).history

    train("lengthened", 2)
    (lengthened, history), (unbroken, expected) = train("lengthened", 4), train("unbroken", 4)
    assert history == expected
    assert same_weights(lengthened, unbroken)


def test_another_model_loss_rate_or_data_starts_a_new_run_and_says_why(tmp_path, capsys):
    x, y = arrays()
    changed = {
        "optimizer.learning_rate: 0.02 -> 0.5": lambda: (seeded(keras.optimizers.Adam(0.5)), x, y),
        "loss": lambda: (seeded(loss=keras.losses.SparseCategoricalCrossentropy(ignore_class=1)), x, y),
        "layers.dropout": lambda: (seeded(between=[keras.layers.Dropout(0.5)]), x, y),
        "data.train": lambda: (seeded(), x + 1, y),
    }
    fit(seeded(), x, y, run_dir=tmp_path / "first")
    for number, (key, arguments) in enumerate(changed.items()):
        run = shutil.copytree(tmp_path / "first", tmp_path / str(number))
        assert fit(*arguments(), epochs=2, run_dir=run).epoch == [0, 1]
        assert key in (said := capsys.readouterr().err) and f"kept in {run}/earlier-1" in said
        assert [start.step for start in RunFolder(run).history()] == [0]
        assert result(run / "earlier-1") == result(tmp_path / "first")


def test_unfreezing_waits_for_compile_as_in_keras(tmp_path):
    model = seeded()
    model.layers[0].trainable = False
    fit(model, *arrays(), run_dir=tmp_path)
    frozen = model.layers[0].get_weights()[0]
    model.layers[0].trainable = True
    with pytest.warns(UserWarning, match="compiled again"):
        fit(model, *arrays(), run_dir=tmp_path)
    assert model.layers[0].trainable and np.array_equal(model.layers[0].get_weights()[0], frozen)


class Averaging(keras.callbacks.Callback):
    def __init__(self, log):
        self.log = log

    def on_train_begin(self, logs=None):
        self.copy = keras.models.clone_model(self.model)
        self.copy.set_weights(self.model.get_weights())
        self.sums = [tf.Variable(0.0)]
        self.file = self.log.open("w")
        self.file.write("epoch\n")

    def on_epoch_end(self, epoch, logs=None):
        for average, weight in zip(self.copy.weights, self.model.weights, strict=True):
            average.assign((average + weight) / 2)
        self.sums[0].assign_add(logs["loss"])
        print(epoch, file=self.file, flush=True)


def test_a_callbacks_model_variables_and_log_survive_a_stop(tmp_path):
    def train(name, **settings):
        averaging = Averaging(tmp_path / f"{name}.txt")
        best = keras.callbacks.ModelCheckpoint(tmp_path / f"{name}.keras", "loss", save_best_only=True)
        fit(seeded(), *arrays(), 10, 3, callbacks=[averaging, best], run_dir=tmp_path / name, **settings)
        return averaging

    unbroken = train("unbroken")
    with pytest.raises(hvdtrain.Stopped):
        train("stopped", stop={"step": 7})
    (tmp_path / "stopped.keras").unlink()
    (tmp_path / "stopped.txt").unlink()
    resumed = train("stopped")
    assert same_weights(
        *(keras.saving.load_model(tmp_path / f"{name}.keras") for name in ("stopped", "unbroken"))
    )
    assert same_weights(resumed.copy, unbroken.copy) and resumed.sums[0] == unbroken.sums[0]
    assert resumed.log.read_text() == "epoch\n0\n1\n2\n"


def test_a_pipeline_that_shuffles_anew_is_not_resumed_in_silence(tmp_path):
    with pytest.raises(hvdtrain.Stopped):
        fit(seeded(), dataset().shuffle(30, seed=1).batch(7), run_dir=tmp_path, stop={"step": 2})
    with pytest.warns(UserWarning, match="may see some samples twice"):
        fit(seeded(), dataset().shuffle(30, seed=2).batch(7), run_dir=tmp_path)


def test_a_configs_schedule_and_early_stopping_apply(tmp_path):
    settings = {
        "schedule": {"name": "piecewise", "values": [0.5, 0.25], "boundaries": [2]},
        "early_stopping": {"target": 1e9},
    }
    history = fit(seeded(), *arrays(), 10, 5, validation_split=0.1, run_dir=tmp_path, log_every=1, **settings)
    assert [row["lr"] for row in rows(tmp_path, "lr")] == [0.5, 0.5, 0.25]
    assert history.epoch == [0]
    assert result(tmp_path)["metrics"]["valid_accuracy"] == history.history["val_accuracy"][0]


def gan():
    model = Gan()
    model.compile()
    return model


class Unsized(keras.Model):
    def call(self, x):
        return x


def unsized():
    model = Unsized()
    model.compile(loss="mse")
    return model


REFUSED = {
    "not compiled": lambda: (keras.Sequential([keras.layers.Dense(1)]), {"x": arrays()[0]}),
    "Give it to model.compile": lambda: (classifier(), {"x": dataset().batch(2), "loss": "mse"}),
    'epoks: unknown key. Did you mean "epochs"': lambda: (
        classifier(),
        {"x": dataset().batch(2), "epoks": 2},
    ),
    r"same number of samples, but have \[30, 29\]": lambda: (
        classifier(),
        {"x": arrays()[0], "y": arrays(29)[1]},
    ),
    "brings its own targets": lambda: (classifier(), {"x": dataset().batch(2), "y": arrays()[1]}),
    "validation_split needs arrays": lambda: (classifier(), {"x": Rolling(), "validation_split": 0.1}),
    "gives no batches": lambda: (classifier(), {"x": dataset().take(0).batch(2)}),
    "one sample or a batch": lambda: (unsized(), {"x": Items([(np.ones(3), np.ones(3))])}),
    "may hold only text": lambda: (classifier(), {"x": np.array(["a", np.nan], object), "y": np.ones(2)}),
    "micro_batch_size: it works on the traced step": lambda: (
        classifier(run_eagerly=True),
        {"x": dataset().batch(4), "micro_batch_size": 2},
    ),
    "rollback: a pipeline or a generator": lambda: (classifier(), {"x": dataset().batch(4), "rollback": {}}),
    "a batch is made up as": lambda: (
        classifier(),
        {"x": (batch for batch in [*batches(), (np.ones((1, 5)),)])},
    ),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_done_is_refused(tmp_path, message):
    model, arguments = REFUSED[message]()
    with pytest.raises(hvdtrain.InputError, match=message):
        fit(model, run_dir=tmp_path, **arguments)


def test_a_run_on_raw_text_is_evaluated_and_exported_without_its_script(tmp_path):
    texts, y = np.array(["one two", "two", "three one één", "one"] * 3, object), np.arange(12) % 2
    vectorize = keras.layers.TextVectorization(output_mode="count")
    vectorize.adapt(texts)
    model = keras.Sequential([keras.Input((), dtype="string"), vectorize, keras.layers.Dense(1, "sigmoid")])
    model.compile("adam", lambda y, outputs: (y - outputs[:, 0]) ** 2, metrics=["binary_accuracy"])
    history = fit(model, texts, y, 5, 2, validation_data=(texts, y), run_dir=tmp_path).history

    scores = hvdtrain.evaluate(tmp_path, tf.data.Dataset.from_tensor_slices((texts, y)).batch(5))
    assert scores["valid_loss"] == pytest.approx(history["val_loss"][-1])
    expected = model.predict(texts, verbose=0)
    assert hvdtrain.predict(tmp_path, tmp_path / "outputs.npy", texts) == 12
    np.testing.assert_allclose(np.load(tmp_path / "outputs.npy"), expected, 1e-6)
    served = tf.saved_model.load(*map(str, hvdtrain.export(tmp_path, tmp_path / "served")))
    np.testing.assert_allclose(served.serve(texts), expected, 1e-6)


def test_adapters_inside_a_stock_layer_come_back(tmp_path):
    inputs, attention = keras.Input((2, 4)), keras.layers.MultiHeadAttention(2, 2)
    model = keras.Model(inputs, attention(inputs, inputs))
    attention.query_dense.enable_lora(2, 4)
    model.compile("adam", "mse")
    x = np.random.default_rng(0).random((8, 2, 4))
    fit(model, x, x, 2, run_dir=tmp_path)
    assert np.array_equal(hvdtrain.load_model(tmp_path)(x), model(x))


def test_a_gan_is_exported_as_its_networks(tmp_path):
    model = gan()
    fit(model, run_dir=tmp_path, **gan_arguments())
    assert {path.name for path in hvdtrain.export(tmp_path)} == {
        "maker.keras",
        "judge.keras",
        "average.keras",
    }
    assert same_weights(keras.saving.load_model(tmp_path / "export/maker.keras"), model.maker)


def test_an_own_step_gets_the_engines_settings(tmp_path):
    """Two optimizers, and Keras's clipping as the oracle for `clip_norm`."""

    def trained(clip, **settings):
        keras.utils.set_random_seed(0)
        model = gan()
        model.judge_optimizer = keras.optimizers.Adam(0.02, global_clipnorm=clip)
        model.maker_optimizer = keras.optimizers.Adam(0.01, global_clipnorm=clip)
        arguments = gan_arguments() | {"verbose": 0}
        fit(model, **arguments, **settings) if settings else model.fit(**arguments, shuffle=False)
        return np.concatenate([np.ravel(weight) for weight in model.get_weights()])

    settings = {"exact": True, "micro_batch_size": 3, "shared_update": True, "xla": True, "shuffle": False}
    ours = trained(None, run_dir=tmp_path, clip_norm=0.05, **settings)
    np.testing.assert_allclose(ours, trained(0.05), atol=1e-5)


def test_a_fit_rolls_back_over_a_spike_of_its_loss(tmp_path):
    x, y = arrays(60)
    weight = np.where(np.arange(60) == 42, 1e4, 1)
    settings = {"rollback": {"spike": 10, "over": 3, "steps_before": 0}, "checkpoint": {"every": 2}}
    model = seeded()
    fit(model, x, y, 5, sample_weight=weight, shuffle=False, run_dir=tmp_path, **settings)
    expected, kept = seeded(), np.arange(60) // 5 != 8
    expected.fit(x[kept], y[kept], 5, shuffle=False, verbose=0)
    for one, other in zip(model.get_weights(), expected.get_weights(), strict=True):
        np.testing.assert_allclose(one, other, atol=1e-5)


@pytest.mark.parametrize(
    ("has_length", "steps"), [(True, None), (False, None), (True, 5), (True, 3)], ids=str
)
def test_shuffled_datasets_go_on_from_fit_to_fit_as_in_keras(tmp_path, has_length, steps):
    def next_batches(train):
        pipelines = [dataset(30, seed).shuffle(30, seed=seed).batch(6) for seed in (1, 2)]
        pipelines = [own if has_length else own.filter(lambda *_: True) for own in pipelines]
        model = seeded(keras.optimizers.SGD(0.1))  # Old Keras's half step at the data's end would move Adam.
        with warnings.catch_warnings(action="ignore"):
            train(
                model, pipelines[0], validation_data=pipelines[1], steps_per_epoch=steps, epochs=3, verbose=0
            )
        return [next(iter(own))[1].numpy().tolist() for own in pipelines], model.get_weights()[0]

    (ours, weights), (theirs, expected) = map(next_batches, (partial(fit, run_dir=tmp_path), keras.Model.fit))
    assert ours == theirs
    np.testing.assert_allclose(weights, expected, atol=1e-5)


class Numbered(keras.utils.PyDataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return tuple(part[5 * index : 5 * index + 5] for part in arrays()[:2])


@pytest.mark.parametrize(("workers", "steps"), [(1, 4), (2, None)])
def test_a_py_dataset_is_shuffled_as_this_keras_does_also_after_a_stop(tmp_path, workers, steps):
    def train(call, **settings):
        model = seeded()
        with warnings.catch_warnings(action="ignore"):
            call(model, Numbered(workers=workers), epochs=4, steps_per_epoch=steps, verbose=0, **settings)
        return np.concatenate([*map(np.ravel, model.get_weights()), [random.random()]])

    with pytest.raises(hvdtrain.Stopped):
        train(fit, run_dir=tmp_path, stop={"step": 8})
    np.testing.assert_allclose(train(fit, run_dir=tmp_path), train(keras.Model.fit), atol=1e-5)


ORDERS = """
import json, keras, numpy as np, tensorflow as tf
seen = []
class Watching(keras.Sequential):
    def train_step(self, data):
        tf.numpy_function(lambda x: seen.append(x.ravel().tolist()), [data[0]], [])
        return super().train_step(data)
model, x = Watching([keras.Input((1,)), keras.layers.Dense(1)]), np.arange(20.0)[:, None]
model.compile(keras.optimizers.SGD(0.0), "mse")
model.fit(x, x, batch_size=20, epochs=2, verbose=0)
with open("seen.json", "w") as file:
    json.dump(seen, file)
"""


@pytest.mark.usefixtures("own_signals")
def test_an_unseeded_script_gets_a_new_order_in_each_epoch_if_this_keras_gives_one(tmp_path):
    (script := tmp_path / "train.py").write_text(ORDERS)
    tf.random.set_seed(None)
    with contextlib.chdir(tmp_path):
        theirs = runpy.run_path(str(script))["seen"]
    assert by_hvdtrain(script, seed=None) == 0
    ours = json.loads((tmp_path / "seen.json").read_text())
    assert sorted(ours[0]) == sorted(ours[1]) != ours[0]
    assert (ours[0] == ours[1]) == (theirs[0] == theirs[1])
