"""What configs take over from Keras's `fit`: callbacks, weights of classes and losses, and schedules."""

import keras
import numpy as np
import pytest

import hvdtrain
from tests.fitting.fit_cases import arrays
from tests.helpers import toy
from tests.helpers.jobs import history, rows

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("tensorflow")]


def rates(run_dir):
    return [row["lr"] for row in rows(run_dir, "lr")]


def test_callbacks_from_a_config_steer_a_run_across_a_stop(project, tmp_path):
    def train(name, **overrides):
        callbacks = [
            {"name": "ReduceLROnPlateau", "monitor": "val_mae", "patience": 1, "factor": 0.5, "min_delta": 9},
            {"name": "EarlyStopping", "patience": 3, "min_delta": 9, "restore_best_weights": True},
            {"name": "CSVLogger", "filename": str(tmp_path / f"{name}.csv")},
            {"name": "ModelCheckpoint", "filepath": str(tmp_path / f"{name}-{{epoch}}.keras")},
        ]
        settings = {"epochs": 9, "schedule": {"value": 0.01}, "batch_size": 52, "run_dir": tmp_path / name}
        return toy.train(project, callbacks=callbacks, **settings, **overrides)

    unbroken = train("unbroken")
    assert train("stopped", stop__step=5)["status"] == "interrupted"
    assert train("stopped")["weights_sha256"] == unbroken["weights_sha256"]
    assert rates(tmp_path / "stopped") == pytest.approx([0.01] * 4 + [0.005] * 2 + [0.0025] * 2)
    assert history(tmp_path / "stopped") == history(tmp_path / "unbroken")
    assert (tmp_path / "stopped.csv").read_text() == (tmp_path / "unbroken.csv").read_text()
    after_first_epoch = keras.saving.load_model(tmp_path / "stopped-1.keras").get_weights()
    assert all(
        map(np.array_equal, hvdtrain.load_model(tmp_path / "stopped").get_weights(), after_first_epoch)
    )


def test_a_plateau_cuts_the_rate_down_to_its_floor_across_a_stop(project, tmp_path):
    schedule = {"name": "plateau", "value": 0.08, "factor": 0.5, "patience": 2, "min_delta": 9, "floor": 0.03}
    settings = {"schedule": schedule, "steps": 7, "validation__every": 1}
    toy.train(project, stop__step=4, **settings)
    toy.train(project, **settings)
    assert rates(tmp_path / "run") == [0.08] * 3 + [0.04] * 2 + [0.03] * 2
    with pytest.raises(hvdtrain.InputError, match=r"needs data\.valid"):
        toy.train(project, schedule=schedule, data__valid=None, run_dir=tmp_path / "other")


def test_a_keras_schedule_is_followed_across_a_stop_and_a_change_of_it_is_refused(project, tmp_path):
    arguments = {"initial_learning_rate": 0.1, "decay_steps": 2, "decay_rate": 0.5}
    schedule = {"name": "ExponentialDecay", **arguments}
    toy.train(project, schedule=schedule, steps=4, stop__step=2)
    with pytest.raises(hvdtrain.InputError, match="decay_rate"):
        toy.train(project, schedule=schedule | {"decay_rate": 0.9}, steps=4)
    toy.train(project, schedule=schedule, steps=4)
    theirs = keras.optimizers.schedules.ExponentialDecay(**arguments)
    assert rates(tmp_path / "run") == pytest.approx([float(theirs(step)) for step in range(4)])
    with pytest.raises(hvdtrain.InputError, match="already follows a Keras schedule"):
        toy.train(project, optimizer=keras.optimizers.SGD(theirs), run_dir=tmp_path / "other")


def test_class_weights_are_sample_weights_in_training_alone(tmp_path):
    def build():
        return keras.Sequential([keras.Input((5,)), keras.layers.Dense(3, "softmax")])

    x, y = arrays()
    loss = "sparse_categorical_crossentropy"
    data = {"train": (x, y), "valid": (x, y)}
    by_class, _ = toy.fit(tmp_path / "classes", build, data, loss=loss, class_weight={0: 3, 2: 0.5})
    data["train"] = (x, y, np.array([3, 1, 0.5], np.float32)[y])
    by_sample, _ = toy.fit(tmp_path / "samples", build, data, loss=loss)
    assert by_class["metrics"] == by_sample["metrics"]
    with pytest.raises(hvdtrain.InputError, match="there is no class 3"):
        toy.fit(tmp_path / "other", build, data, loss=loss, class_weight={3: 2})


def test_loss_weights_are_keras_s(tmp_path):
    def build():
        inputs = keras.Input((5,))
        return keras.Model(inputs, {name: keras.layers.Dense(1, name=name)(inputs) for name in "ab"})

    x, _ = arrays(8)
    y, weights = {"a": x[:, :1], "b": x[:, 1:2]}, {"a": 0.25, "b": 3.0}
    data = {"train": {"x": x, "y": y}, "shuffle": False}
    found, ours = toy.fit(tmp_path / "run", build, data, loss_weights=weights, optimizer="sgd")
    keras.utils.set_random_seed(0)
    theirs = build()
    theirs.compile("sgd", {"a": "mse", "b": "mse"}, loss_weights=weights)
    logs = theirs.fit(x, y, 4, shuffle=False, verbose=0).history
    np.testing.assert_allclose(ours.get_weights()[0], theirs.get_weights()[0], atol=1e-6)
    assert [found["metrics"][f"train_{key}"] for key in logs] == pytest.approx(
        [v for (v,) in logs.values()], 1e-5
    )
    with pytest.raises(hvdtrain.InputError, match='"c" is no output'):
        toy.fit(tmp_path / "other", build, data, loss_weights={"c": 1})
