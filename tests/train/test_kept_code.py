"""A checkpoint keeps the code that made it, and every command opens it."""

import argparse
import collections
import json
import linecache
import re
import shutil
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import hvdtrain
from hvdtrain import InputError
from hvdtrain.train.resuming.code.capture_keras import KerasCapture
from hvdtrain.train.resuming.code.rebuild import Rebuilder
from hvdtrain.upstream import keras_objects
from tests.helpers.command_line import command
from tests.helpers.jobs import Job, result
from tests.helpers.toy import train
from tests.train import kept_models
from tests.train.scenarios import arrays

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("tensorflow")]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """By a script in another process, which is then gone."""
    folder = tmp_path_factory.mktemp("script")
    script = Path(shutil.copy(kept_models.__file__, folder))
    Job([sys.executable, script, folder]).wait(0)
    script.unlink()
    return folder


@pytest.mark.parametrize("name", kept_models.CASES)
def test_a_run_from_a_script_opens_and_resumes_in_another_process(trained, name, capsys):
    run, x = trained / name, np.load(trained / "data.npz")["x"]
    outputs = np.load(trained / f"{name}.npy")
    np.testing.assert_allclose(hvdtrain.load_model(run)(x), outputs, atol=1e-6)
    scores = json.loads(command("evaluate", run))
    expected = {key: value for key, value in result(run)["metrics"].items() if key.startswith("valid_")}
    assert scores == pytest.approx(expected | {"step": 2, "valid_samples": 16}, rel=1e-5)
    assert hvdtrain.predict(run, trained / "outputs.npy") == 16
    command("export", run)
    served = tf.saved_model.load(str(run / "export/saved_model"))
    np.testing.assert_allclose(served.serve(x), outputs, atol=1e-5)
    assert kept_models.train(name, trained)[0] == result(run)
    assert "changed" not in capsys.readouterr().err


CELL = """
class Scaled(keras.layers.Layer):
    def call(self, x):
        return x * 3

def build():
    return keras.Sequential([keras.Input((5,)), keras.layers.Dense(2), Scaled()])
"""


def run_cell(name):
    cell = {"keras": keras, "__name__": "a notebook"}
    exec(compile(CELL, name, "exec"), cell)
    return cell


def fit(model, run, **settings):
    settings = {"loss": "mse", "batch_size": 8, "steps": 1, "verbosity": "quiet"} | settings
    trainer = hvdtrain.Trainer(model, settings.pop("data", arrays(16)), run_dir=run, **settings)
    trainer.train()
    return trainer.model


def test_a_notebooks_code_is_kept(tmp_path, monkeypatch):
    name = "<ipython-input-1>"
    monkeypatch.setitem(linecache.cache, name, (len(CELL), None, CELL.splitlines(keepends=True), name))
    model, x = fit(run_cell(name)["build"], tmp_path), arrays(4)[0]
    np.testing.assert_array_equal(hvdtrain.load_model(tmp_path)(x), model(x))


def test_code_without_source_is_asked_for(tmp_path):
    cell = run_cell("<stdin>")
    loss = eval("lambda target, output: abs(target - output)")
    model, data = fit(cell["build"], tmp_path, loss=loss), arrays(8)
    with pytest.raises(InputError, match=r"no source for call.*model=.*custom_objects="):
        hvdtrain.export(tmp_path)
    assert hvdtrain.export(tmp_path, tmp_path / "out.keras", custom_objects={"Scaled": cell["Scaled"]})
    with pytest.raises(InputError, match=r'overrides={"loss"'):
        hvdtrain.evaluate(tmp_path, data, model=cell["build"])
    scores = hvdtrain.evaluate(tmp_path, data, model=cell["build"], overrides={"loss": loss})
    assert scores["valid_loss"] == pytest.approx(np.abs(model(data[0]) - data[1]).mean(), rel=1e-5)
    with pytest.raises(InputError, match="loss: compiled for"):
        fit(cell["build"], tmp_path, loss=eval("lambda target, output: abs(target + output)"))


FILES = {
    "models/net.py": """
import os
import keras
from .blocks import hidden
from models.sizes import WIDTH

def build():
    x = keras.Input((5,))
    y = hidden(WIDTH, os.environ.get("ACTIVATION", "tanh"))(x)
    return keras.Model(x, keras.layers.Dense(2, name="out")(y))
""",
    "models/blocks.py": "import keras\nhidden = keras.layers.Dense",
    "models/sizes.py": "WIDTH = 3",
    "parts.py": """
from pathlib import Path
from types import SimpleNamespace

def scale(sample, rng, training):
    from factors import FACTOR
    return sample | {"x": sample["x"] * FACTOR + SHIFT}

def error(target, output):
    return abs(target - output)

SHIFT = float(Path(__file__).with_name("shift.txt").read_text())
""",
    "factors.py": "FACTOR = 2",
    "shift.txt": "0.5",
}


@pytest.mark.parametrize("model", ["models/net.py:build", "models.net:build"])
def test_each_checkpoint_has_its_own_code_wherever_it_lies(project, tmp_path_factory, monkeypatch, model):
    folder, archive = project.parent, tmp_path_factory.mktemp("archive")
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(archive)
    for name, text in FILES.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    text = project.read_text().replace("model.py:build", model).replace("mse", "{out: parts.py:error}")
    text = text.replace("[mae]", "{out: [parts.py:error]}").replace(
        "data: {", "data: {transform: parts.py:scale, "
    )
    project.write_text(text)
    saving = {"permanent": {"every_steps": 1, "archive": str(archive)}}
    first = train(project, steps=1, checkpoint=saving)["metrics"]
    (folder / "factors.py").write_text("FACTOR = 200")
    with pytest.raises(InputError, match=r"data.transform.FACTOR: 2 -> 200"):
        train(project, steps=2)
    second = train(project, steps=2, accept_changes=True)["metrics"]
    shutil.rmtree(folder / "models")
    (folder / "shift.txt").write_text("9")
    monkeypatch.setenv("ACTIVATION", "relu")
    for place, step, expected in (
        (folder / "run", 1, first),
        (archive / "step-00000001", 1, first),
        (folder / "run", 2, second),
    ):
        scores = hvdtrain.evaluate(place, checkpoint=step)
        assert (scores["valid_loss"], scores["valid_error"]) == (
            expected["valid_loss"],
            expected["valid_error"],
        )
    assert (folder / "run/source/models/blocks.py").exists()


def text_model(numbers):
    lookup = layers.IntegerLookup()
    lookup.adapt(numbers)
    norm = layers.Normalization()
    norm.adapt(np.array(numbers, np.float32).reshape(-1, 1, 1).repeat(2, axis=2))
    recurrent = layers.Bidirectional(layers.SimpleRNN(1, unroll=True))
    return keras.Sequential(
        [keras.Input((2,), dtype="int64"), lookup, layers.Embedding(4, 2), norm, recurrent]
    )


def test_every_way_of_init_from_gives_the_donors_outputs(tmp_path):
    x = np.array([[5, 6], [7, 5]] * 4)
    data = (x, np.ones((8, 2), np.float32))
    donor = fit(text_model([5, 5, 5, 6, 6, 7]), tmp_path / "donor", data=data)
    donor.save(tmp_path / "donor.keras")
    donor.save_weights(tmp_path / "donor.weights.h5")
    other, same_order = [7, 7, 7, 6, 6, 5], [5] * 9 + [6, 6, 7]  # A file of weights holds no vocabulary.
    ways = {
        "donor": other,
        "donor/checkpoints/step-00000001": other,
        "donor.keras": other,
        "donor.weights.h5": same_order,
    }
    for number, (way, numbers) in enumerate(ways.items()):
        run = tmp_path / str(number)
        model = fit(text_model(numbers), run, data=data, init_from=tmp_path / way, schedule={"value": 0})
        np.testing.assert_allclose(model(x), donor(x), atol=1e-6, err_msg=way)
    np.testing.assert_allclose(hvdtrain.load_model(tmp_path / "0")(x), donor(x), atol=1e-6)


def test_a_subclass_of_sequential_and_a_text_layers_function_are_rebuilt():
    class Words(keras.Sequential):
        def __init__(self):
            split = layers.TextVectorization(vocabulary=["a", "b"], standardize=lambda text: text + " b")
            super().__init__([split, layers.Embedding(4, 2)])

    model, texts = Words(), tf.constant(["a"])
    expected = model(texts)
    capture = KerasCapture(model)
    rebuilt = Rebuilder(capture.graph, {}, "").rebuild(capture(model))
    rebuilt.set_weights(model.get_weights())
    np.testing.assert_array_equal(rebuilt(texts), expected)
    assert expected.shape == (1, 2, 2)


def kept(value):
    capture = KerasCapture()
    return Rebuilder(capture.graph, {}, "").rebuild(capture(value))


def test_values_of_the_listed_kinds_come_back_equal():
    values = [Path("a/b"), slice(1, 9), range(3), re.compile("a+"), np.dtype(">i2"), tf.float16, np.sqrt]
    values += [collections.OrderedDict(a=1), collections.Counter("aab"), collections.deque([1], 3)]
    values += [SimpleNamespace(a=1), argparse.Namespace(rate=0.1), tf.TensorShape([None, 2]), signal.SIGINT]
    assert kept(values) == values


def test_no_object_is_asked_how_to_serialise_itself():
    class Opaque(bytearray):
        def __reduce_ex__(self, protocol):
            pytest.fail("That is pickle's way.")

    with pytest.raises(Exception, match="a checkpoint cannot keep"):
        kept([Opaque(b"a")])[0].hex()


def test_keras_hands_over_the_objects_inside_a_config():
    regularizer, inner = keras.regularizers.L2(0.5), layers.Dense(2)
    config = keras_objects.config_of(layers.Dense(2, tf.nn.gelu, kernel_regularizer=regularizer))
    again = keras_objects.from_config(layers.Dense, config)
    assert again.kernel_regularizer is regularizer and again.activation is tf.nn.gelu
    assert keras_objects.config_of(layers.TimeDistributed(inner))["layer"].value is inner


def test_only_what_a_class_sets_counts_as_its_attributes():
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = layers.Dense(2)

        def call(self, x):
            return self.dense(x)

    model = Net()
    model.compile("sgd", "mse", metrics=["mae"])
    model.fit(*arrays(4), validation_data=arrays(4), verbose=0)
    assert keras_objects.own_attributes(model).keys() - set(keras_objects._SET_BY_USERS) == {"dense"}
    assert {store: items for store, items in keras_objects.tracked(model).items() if items} == {
        "layers": [model.dense]
    }
