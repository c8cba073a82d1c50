"""A checkpoint keeps its computation, and every command opens it. The user's Python runs only if trusted."""

import json
import linecache
import shutil
import sys
import warnings
from contextlib import chdir
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import hvdtrain
from hvdtrain import InputError
from hvdtrain.runs.folder import RunFolder
from hvdtrain.tasks.keeping import trace_files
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


@pytest.fixture
def as_a_colleague(monkeypatch, tmp_path):
    """Nothing in this cache says who trained a run."""
    return lambda: monkeypatch.setenv("HVDTRAIN_CACHE", str(tmp_path / "colleague"))


@pytest.mark.parametrize("name", kept_models.CASES)
def test_a_run_from_a_script_opens_and_resumes_in_another_process(trained, name, capsys):
    run, x = trained / name, np.load(trained / "data.npz")["x"]
    outputs, bare = np.load(trained / f"{name}.npy"), name != "functional"
    if bare:
        with pytest.raises(InputError, match=r"data.transform: .* bare=True"):
            hvdtrain.load_model(run)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        np.testing.assert_allclose(hvdtrain.load_model(run, bare=bare)(x), outputs, atol=1e-6)
    assert all("but no layers" in str(own.message) for own in caught)
    scores = json.loads(command("evaluate", run))
    expected = {key: value for key, value in result(run)["metrics"].items() if key.startswith("valid_")}
    assert scores == pytest.approx(expected | {"step": 2, "valid_samples": 16}, rel=1e-5)
    assert hvdtrain.predict(run, trained / "outputs.npy") == 16
    command("export", run, *["--bare"] * bare)
    served = tf.saved_model.load(str(run / "export/saved_model"))
    np.testing.assert_allclose(served.serve(x), outputs, atol=1e-5)
    assert kept_models.train(name, trained)[0] == result(run)
    assert "changed" not in capsys.readouterr().err


def test_a_colleague_gets_scores_outputs_and_a_saved_model_from_the_traces(trained, as_a_colleague, tmp_path):
    run = Path(shutil.copytree(trained / "functional", tmp_path / "run"))
    shutil.rmtree(RunFolder(run).private)
    x, outputs = np.load(trained / "data.npz")["x"], np.load(trained / "functional.npy")
    as_a_colleague()
    expected = {key: value for key, value in result(run)["metrics"].items() if key.startswith("valid_")}
    assert hvdtrain.evaluate(run) == pytest.approx(expected | {"step": 2, "valid_samples": 16}, rel=1e-5)
    hvdtrain.predict(run, tmp_path / "outputs.npy")
    np.testing.assert_allclose(np.load(tmp_path / "outputs.npy"), outputs, atol=1e-5)
    served = tf.saved_model.load(*map(str, hvdtrain.export(run, tmp_path / "served")))
    np.testing.assert_allclose(served.serve(x), outputs, atol=1e-5)
    with pytest.warns(UserWarning, match="no layers.*--trust"):
        np.testing.assert_allclose(hvdtrain.load_model(run)(x), outputs, atol=1e-5)
    assert "only by its trace" in command("export", run, "-o", tmp_path / "model.keras", status=2)
    assert "does not write .safetensors" in command("export", run, "-o", tmp_path / "m.safetensors", status=2)
    assert "--trust" in command("evaluate", trained / "task", status=2)  # Its transform is Python.
    command("evaluate", trained / "task", "--trust")


NOISY = """
import pathlib
import keras
pathlib.Path({mark!r}).touch()
class Twice(keras.layers.Layer):
    def call(self, x):
        return 2 * x
def build():
    return keras.Sequential([keras.Input((5,)), keras.layers.Dense(2), {last}()])
def error(target, output):
    return abs(target - output)
"""


@pytest.mark.parametrize("last", ["Twice", "keras.layers.ReLU"])
def test_someone_elses_config_runs_none_of_its_python(project, as_a_colleague, last):
    folder, mark = project.parent, project.parent / "mark"
    (folder / "model.py").write_text(NOISY.format(mark=str(mark), last=last))
    scores = train(project, steps=1, loss=f"{folder}/model.py:error")["metrics"]
    mark.unlink()
    as_a_colleague()
    assert json.loads(command("evaluate", folder / "run"))["valid_loss"] == pytest.approx(
        scores["valid_loss"]
    )
    command("predict", folder / "run")
    command("export", folder / "run")
    assert (folder / "run/export/model.keras").exists() == (last != "Twice")
    assert not mark.exists()
    command("export", folder / "run", "--trust")
    assert mark.exists() == (last == "Twice") and (folder / "run/export/model.keras").exists()


def test_traces_keep_their_lookup_tables_of_any_types(tmp_path, as_a_colleague):
    class Respelled(keras.Model):
        def __init__(self):
            super().__init__()
            self.words = layers.StringLookup(vocabulary=["a", "b", "c"], invert=True)
            self.ids = layers.StringLookup(vocabulary=["c", "a", "b"])
            self.embedding = layers.Embedding(4, 2)

        def call(self, x):
            return self.embedding(self.ids(self.words(x)))

    x, model = np.arange(8) % 4, Respelled()
    model.compile("sgd", "mse")
    hvdtrain.fit(model, x, np.ones((8, 2)), verbose=0, run_dir=tmp_path / "run")
    as_a_colleague()
    served = tf.saved_model.load(*map(str, hvdtrain.export(tmp_path / "run", tmp_path / "served")))
    np.testing.assert_allclose(served.serve(x), model(x), atol=1e-6)
    expected = model.evaluate(x, np.ones((8, 2)), verbose=0)
    assert hvdtrain.evaluate(tmp_path / "run", (x, np.ones((8, 2))))["valid_loss"] == pytest.approx(expected)


def test_a_trace_that_would_write_a_file_is_not_run(tmp_path):
    class Writing(layers.Layer):
        def call(self, x):
            tf.io.write_file(str(tmp_path / "written"), "text")
            return x

    with mock.patch.object(trace_files, "_require_harmless"):
        fit(keras.Sequential([keras.Input((5,)), layers.Dense(2), Writing()]), tmp_path / "run")
    (tmp_path / "written").unlink()
    shutil.rmtree(RunFolder(tmp_path / "run").private)
    with pytest.raises(InputError, match="the op WriteFile"):
        hvdtrain.predict(tmp_path / "run", tmp_path / "outputs.npy", arrays(4))
    assert not (tmp_path / "written").exists()


def test_only_a_transform_that_changes_what_predict_sees_keeps_a_model_from_loading(tmp_path):
    def noisy(sample, rng, training):
        return sample | {"x": sample["x"] + training * rng.random(5, np.float32)}

    def clipped(sample, rng, training):
        return sample | {"x": np.minimum(sample["x"], 50)}

    def build():
        return keras.Sequential([keras.Input((5,)), layers.Dense(2)])

    for transform in (noisy, clipped):
        fit(build, tmp_path / transform.__name__, data={"train": arrays(16), "transform": transform})
    hvdtrain.load_model(tmp_path / "noisy")
    with pytest.raises(InputError, match="--bare"):
        hvdtrain.export(tmp_path / "clipped")


def test_a_tasks_own_predict_is_exported(tmp_path):
    class Halving(hvdtrain.Supervised):
        def predict(self, batch):
            return super().predict(batch) / 2

    x, model = arrays(4)[0], keras.Sequential([keras.Input((5,)), layers.Dense(2)])
    fit(Halving(model), tmp_path)
    served = tf.saved_model.load(*map(str, hvdtrain.export(tmp_path, tmp_path / "served")))
    np.testing.assert_allclose(served.serve(x), model(x) / 2, atol=1e-6)
    with pytest.raises(InputError, match="predict is more than a call of its model"):
        hvdtrain.load_model(tmp_path)


SCRIPT = """
import argparse, functools, os, sys
import hvdtrain
import keras, numpy as np, tensorflow as tf
from keras import layers

open("starts.txt", "a").write("start ")
WIDTH = 3
OFFSETS = np.linspace(0, 1, 5, dtype="float32")

class Block(layers.Layer):
    def __init__(self, args, squash):
        super().__init__()
        self.args, self.squash, self.dense = args, squash, layers.Dense(WIDTH)

    def call(self, x):
        return self.squash(self.dense(x + OFFSETS)) * self.args.gain

class Pair(keras.Model):
    def __init__(self, encoder, decoder):
        super().__init__()
        self.encoder, self.decoder = encoder, decoder

    def call(self, x):
        return self.decoder(self.encoder(x))

def shift(sample, rng, training, by):
    return sample | {"x": sample["x"] + by}

def main():
    args = argparse.Namespace(gain=float(sys.argv[1]), title="A title")
    decoder = keras.Sequential([layers.Lambda(lambda v: tf.nn.relu(v) + WIDTH), layers.Dense(2)])
    model = Pair(Block(args, keras.activations.tanh), decoder)
    data = {"train": "data.npz", "valid": "data.npz", "transform": functools.partial(shift, by=0.5)}
    hvdtrain.Trainer(model, data, run_dir="run", loss="mse", batch_size=8, steps=2).train()
    np.save("outputs.npy", model(np.load("data.npz")["x"] + 0.5))

main()
"""


def test_its_author_gets_a_scripts_classes_and_its_transform_without_running_it(tmp_path):
    x, y = arrays(16)
    np.savez(tmp_path / "data.npz", x=x, y=y)
    (tmp_path / "train.py").write_text(SCRIPT)
    Job([sys.executable, "train.py", "2.5"], cwd=tmp_path).wait(0)
    (tmp_path / "train.py").unlink()
    with chdir(tmp_path):
        model = hvdtrain.load_model("run", bare=True)
        hvdtrain.predict("run", "predicted.npy")
    assert type(model.encoder).__name__ == "Block" and (tmp_path / "starts.txt").read_text() == "start "
    for found in (model(x + 0.5), np.load(tmp_path / "predicted.npy")):
        np.testing.assert_allclose(found, np.load(tmp_path / "outputs.npy"), atol=1e-6)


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


def test_code_without_source_is_known_by_its_traces(tmp_path):
    cell = run_cell("<stdin>")
    loss = eval("lambda target, output: abs(target - output)")
    model, data = fit(cell["build"], tmp_path, loss=loss), arrays(8)
    with pytest.raises(InputError, match=r"only by its trace.*model="):
        hvdtrain.export(tmp_path, tmp_path / "out.keras")
    assert hvdtrain.export(tmp_path, tmp_path / "out.keras", custom_objects={"Scaled": cell["Scaled"]})
    expected = np.abs(model(data[0]) - data[1]).mean()
    for given in ({}, {"model": cell["build"], "overrides": {"loss": loss}}):
        assert hvdtrain.evaluate(tmp_path, data, **given)["valid_loss"] == pytest.approx(expected, rel=1e-5)
    with pytest.raises(InputError, match="loss: other code"):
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
    with pytest.raises(InputError, match=r"data.transform.factors.FACTOR: 2 -> 200"):
        train(project, steps=2)
    second = train(project, steps=2, accept_changes=True)["metrics"]
    shutil.rmtree(folder / "models")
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
    (folder / "shift.txt").write_text("9")
    with pytest.raises(InputError, match=r"SHIFT: 0.5 -> 9"):
        hvdtrain.evaluate(folder / "run")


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


def test_keras_hands_over_the_objects_inside_a_config():
    regularizer, inner = keras.regularizers.L2(0.5), layers.Dense(2)
    config = keras_objects.config_of(layers.Dense(2, tf.nn.gelu, kernel_regularizer=regularizer))
    again = keras_objects.from_config(layers.Dense, config)
    assert again.kernel_regularizer is regularizer and again.activation is tf.nn.gelu
    assert keras_objects.config_of(layers.TimeDistributed(inner))["layer"].value is inner
