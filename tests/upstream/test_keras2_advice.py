"""The line that a script for Keras 2 gets below Keras 3's error."""

import importlib.util
import re
import runpy
import sys

import pytest

from hvdtrain.upstream.overlay import keras2_spellings
from hvdtrain.upstream.overlay.keras2_advice import add_keras_2_advice
from tests.helpers.jobs import Job, launcher, run

pytestmark = pytest.mark.slow
OPENING = """
import tensorflow as tf
from tensorflow import keras

model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
adam = keras.optimizers.Adam()
"""
# Each works on Keras 2, which a test checks.
SPELLINGS = {
    "model.compile(adam, 'mse', experimental_run_tf_function=False)": "experimental_run_tf_function=",
    "adam.variables()": "optimizer.variables()",
    "def step():\n    return model.weights + adam.variables()\ntf.function(step)()": "optimizer.variables()",
    "keras.optimizers.SGD(lr=0.1)": "lr=",
    "keras.optimizers.legacy.Adam()": "optimizers.legacy",
    "adam.lr": "Optimizer.lr",
    "def step():\n    return adam.lr + 1\ntf.function(step)()": "Optimizer.lr",
    "keras.backend.set_value(adam.learning_rate, 0.1)": "keras.backend.set_value",
    "model.weights[0].ref()": "Variable.ref",
    "model.fit_generator": "Model.fit_generator",
    "keras.losses.mean_squared_error": "keras.losses.mean_squared_error",
    "from tensorflow.keras.layers import LocallyConnected2D": "keras.layers.LocallyConnected2D",
    "from tensorflow.keras.layers.experimental import preprocessing": "keras.layers.experimental",
    "keras.layers.BatchNormalization(fused=False)": "fused=",
    "keras.callbacks.ModelCheckpoint('a.keras', period=2)": "period=",
    "keras.callbacks.ModelCheckpoint('a.h5', save_weights_only=True)": "such a name for a save",
    "keras.losses.MeanSquaredError(reduction='auto')": "reduction='auto'",
    "tf.reshape(keras.Input((1,)), [-1])": "a TensorFlow op on a layer's output",
}
UNRELATED = [
    "model.compile(adam, 'mse', experimental=False)",
    "keras.optimizers.SGD(rate=0.1)",
    "keras.layers.Dense(1, colour='red')",
    "keras.layers.Dens",
    "model.variables()",
    "list()()",
    "import argparse\nargparse.Namespace().lr",
    "def fit():\n    pass\nfit(workers=2)",
    "class Own:\n    def fit(self):\n        pass\nOwn().fit(workers=2)",
    "import experimental",
    "raise ValueError('lr')",
]


@pytest.fixture
def notes_on(tensorflow, tmp_path):
    def notes(text, **options):
        script = tmp_path / f"script{hash(text)}.py"  # Python remembers a file's lines by its name.
        script.write_text(OPENING + text)
        with pytest.raises((AttributeError, ImportError, TypeError, ValueError)) as caught:
            runpy.run_path(str(script))
        add_keras_2_advice(caught.value.with_traceback(caught.tb.tb_next), **options)  # Without this frame.
        return getattr(caught.value, "__notes__", [])

    return notes


@pytest.mark.parametrize(("text", "spelling"), SPELLINGS.items())
def test_a_spelling_is_named(notes_on, text, spelling):
    assert notes_on(text) == [
        f"This script uses {spelling}, which only Keras 2 has. To run it as it is, start it with "
        "`env TF_USE_LEGACY_KERAS=1 python` in the place of `python`."
    ]


@pytest.mark.parametrize("text", UNRELATED)
def test_another_error_gets_no_advice(notes_on, text):
    assert notes_on(text) == []


def test_the_advice_has_every_step_that_is_needed(notes_on, monkeypatch):
    import tensorflow as tf

    assert "import tensorflow.keras where it imports keras" in notes_on("import keras\nadam.lr")[0]
    assert "in the place of hvdtrain, in one process" in notes_on("adam.lr", is_under_hvdtrain=True)[0]
    assert "TF_USE_LEGACY_KERAS" not in notes_on("import hvdtrain\nadam.lr")[0]
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "tf_keras" else find(name))
    release = re.match(r"\d+\.\d+", tf.__version__)[0]
    assert f"run `pip install --no-deps 'tf_keras=={release}.*'`, then start" in notes_on("adam.lr")[0]


HOROVOD_SCRIPT = f"""{OPENING}
import horovod.tensorflow.keras as hvd

hvd.init()
model.compile(hvd.DistributedOptimizer(adam), "mse", experimental_run_tf_function=False)
model.fit(tf.ones((2, 1)), tf.ones((2, 1)), verbose=0)
"""
ALL_EXIST = f"""
import functools, runpy
for text in {list(SPELLINGS)!r}:
    open(f"case{{hash(text)}}-{{hvd.rank()}}.py", "w").write({OPENING!r} + text)
    runpy.run_path(f"case{{hash(text)}}-{{hvd.rank()}}.py")
for module, names in {keras2_spellings.REMOVED_FROM_MODULES!r}.items():
    for name in names.split():
        functools.reduce(getattr, f"{{module}}.{{name}}".strip(".").split("."), keras)
print("All is there.")
"""


def test_a_horovod_script_is_told_under_each_launcher_and_then_runs(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(HOROVOD_SCRIPT + ALL_EXIST)
    output = Job([*launcher(1, "horovodrun"), sys.executable, script], cwd=tmp_path).wait(1).output
    (advised,) = re.findall(r"start it with `(.*) python` in the place of `python`\.", output)
    told = run(script, status=1, cwd=tmp_path)
    assert told.count(f"start it with `{advised} python` in the place of hvdtrain.") == 1
    job = Job([*launcher(2), *advised.split(), sys.executable, script], cwd=tmp_path)
    assert job.wait(0).output.count("All is there.") == 2
