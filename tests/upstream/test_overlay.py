"""Laying our modules over Horovod's wheel, and the private parts of Keras that they rely on."""

import zipfile
from pathlib import Path

import numpy as np
import pytest

from hvdtrain.upstream.install import horovod_wheel as installer
from hvdtrain.upstream.install import overlaying

WHEEL = "horovod-0.28.1-py3-none-any.whl"


@pytest.fixture
def compiled(tmp_path):
    """A wheel with nothing but Horovod's three front ends."""
    source = tmp_path / "source"
    for package in ("horovod/tensorflow/keras", "horovod/tensorflow", "horovod/keras"):
        (source / package).mkdir(parents=True, exist_ok=True)
        (source / package / "__init__.py").write_text("horovods_own = 1\n")
    records = source / "horovod-0.28.1.dist-info"
    records.mkdir()
    (records / "WHEEL").write_text("Wheel-Version: 1.0\nTag: py3-none-any\n")
    (records / "METADATA").write_text("Name: horovod\nVersion: 0.28.1\n")
    installer._run_logged([*installer._WHEEL, "pack", "-d", str(tmp_path), str(source)], tmp_path / "log")
    return tmp_path / WHEEL


def test_a_changed_overlay_is_noticed_and_laid_over_the_same_compiled_wheel(compiled, tmp_path, monkeypatch):
    before = compiled.read_bytes()
    first = installer._with_overlay(compiled, tmp_path / "log")
    with zipfile.ZipFile(first) as wheel:
        front_end = wheel.read("horovod/keras/__init__.py").decode()
        assert front_end.startswith("horovods_own") and front_end.endswith("_extend(__name__)\n")
        assert "horovod/_hvdtrain/wiring.py" in wheel.read("horovod-0.28.1.dist-info/RECORD").decode()
        wheel.extractall(tmp_path / "site")
    (tmp_path / "site/horovod-0.28.1.dist-info/direct_url.json").write_text('{"url": "KEY"}')
    monkeypatch.syspath_prepend(tmp_path / "site")
    assert installer._is_installed("KEY") and not installer._is_installed("OTHER")

    (tmp_path / "newer").mkdir()
    (tmp_path / "newer/wiring.py").touch()
    monkeypatch.setattr(overlaying, "_SOURCE", tmp_path / "newer")
    assert not installer._is_installed("KEY")
    assert installer._with_overlay(compiled, tmp_path / "log") != first and compiled.read_bytes() == before

    Path(tmp_path, "site/horovod/_hvdtrain/digest.txt").unlink()  # As the builds without an overlay.
    assert not installer._is_installed("KEY")


@pytest.mark.slow
class TestInternals:
    @pytest.fixture(autouse=True)
    def _libraries(self, tensorflow):
        global internals, keras, tf
        import keras
        import tensorflow as tf

        from hvdtrain.upstream.overlay import internals

    def test_tracing_for_xla_is_told_from_other_tracing(self):
        assert tf.function(internals.is_tracing_for_xla, jit_compile=True)()
        assert not tf.function(internals.is_tracing_for_xla)() and not internals.is_tracing_for_xla()

    def test_a_branch_belongs_to_the_function_around_it(self):
        graphs = []

        def note():
            graphs.append(internals.outermost_function())

        traced = tf.function(lambda: tf.cond(tf.constant(True), note, note)).get_concrete_function()
        assert graphs == [traced.graph] * 2

    def test_a_copy_has_the_state_the_schedule_and_the_exclusions(self):
        kept, decayed = keras.Variable([1.0], name="kept"), keras.Variable([1.0], name="decayed")
        original = keras.optimizers.SGD(lambda: 0.5, weight_decay=1.0)
        original.exclude_from_weight_decay(var_list=[kept])
        original.apply([tf.zeros(1)] * 2, [kept, decayed])
        copy = internals.copy_optimizer(original)
        copy.apply([tf.zeros(1)] * 2, internals.built_variables(copy))
        assert (kept.numpy()[0], decayed.numpy()[0]) == (1, 0.25)
        assert (int(internals.call_count(original)), int(internals.call_count(copy))) == (1, 2)

    def test_an_optimizer_gets_its_state_back_from_an_h5_file(self, tmp_path):
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        model.compile(keras.optimizers.Adam(), keras.losses.MeanSquaredError())
        model.optimizer.apply([tf.ones((1, 1)), tf.ones(1)], model.weights)
        model.save(tmp_path / "model.h5")
        loaded = keras.saving.load_model(tmp_path / "model.h5")
        internals.reload_optimizer_from_h5(loaded, tmp_path / "model.h5")
        for variable, saved in zip(loaded.optimizer.variables, model.optimizer.variables, strict=True):
            np.testing.assert_array_equal(variable, saved)

    def test_a_subclass_is_saved_as_its_original(self):
        @keras.saving.register_keras_serializable("tests")
        class Registered(keras.optimizers.SGD):
            pass

        for original in (keras.optimizers.Adam, Registered):
            subclass = type(original.__name__, (original,), {})
            internals.serialize_as(subclass, original)
            assert type(keras.optimizers.deserialize(keras.optimizers.serialize(subclass()))) is original

    @pytest.mark.parametrize("name", ["SGD", "RMSprop"])
    def test_a_velocity_is_the_last_update_and_is_named_after_its_variable(self, name):
        layer = keras.layers.Dense(1, kernel_initializer="zeros")
        layer.build((1, 1))
        optimizer = getattr(keras.optimizers, name)(0.25, momentum=0.5)
        optimizer.apply([tf.ones((1, 1)), tf.ones(1)], layer.weights)
        velocity, _ = internals.velocities(optimizer)
        np.testing.assert_array_equal(np.abs(velocity), np.abs(layer.kernel))
        assert internals.is_slot_of(velocity, layer.kernel) and not internals.is_slot_of(velocity, layer.bias)

    def test_train_and_test_steps_are_intercepted(self, monkeypatch):
        monkeypatch.setattr(keras.Model, "_make_function", keras.Model._make_function)
        steps = []
        internals.intercept_steps(lambda model, step, as_keras_does: steps.append(step))
        inner = keras.layers.Dense(1)
        model = keras.Sequential([keras.Sequential([inner])])
        model.make_train_function()
        model.make_test_function()
        assert steps == [model.train_step, model.test_step] and inner in internals.all_layers(model)

    def test_a_normalization_layer_follows_its_weights_once_refreshed(self):
        layer = keras.layers.Normalization()
        model = keras.Sequential([keras.Input((1,)), layer])
        layer.adapt_mean.assign([300.0])
        internals.refresh_derived_state(model)
        assert float(model(np.array([[301.0]]))[0, 0]) == 1

    def test_batch_normalization_asks_for_its_moments(self):
        class Fixed(internals.BatchNormalizationWithMoments):
            def moments(self, inputs, mask):
                return tf.constant([1.0]), tf.constant([4.0])

        np.testing.assert_allclose(Fixed(epsilon=0)(np.array([[5.0]]), training=True), [[2.0]])
