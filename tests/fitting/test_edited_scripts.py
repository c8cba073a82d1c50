"""A script is edited between its runs and its stops, and still gives what plain Python gives."""

import json
import random
import shutil

import numpy as np
import pytest

import hvdtrain
from hvdtrain.runs.folder import RunFolder
from tests.helpers.scripts import by_hvdtrain, by_python

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("tensorflow", "own_signals")]

SCRIPT = """
import argparse, json, os, shutil
import keras, numpy as np, tensorflow as tf
import parts

parser = argparse.ArgumentParser()
parser.add_argument("--rate", type=float, default=0.05)
parser.add_argument("--epochs", type=int, default=2)
parser.add_argument("--title", default="Loss")
args = parser.parse_args()
settings = json.load(open("settings.json"))
shutil.rmtree("out", ignore_errors=True)
os.mkdir("out")
x, y = np.load("x.npy"), np.load("y.npy")
POWER = 2
heard = []


class Net(keras.Model):
    def __init__(self, args):
        super().__init__()
        self.args = args
        self.dense = keras.layers.Dense(1)

    def call(self, x):
        return self.dense(x) * parts.GAIN

    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.abs(self(data[0]) - data[1]) ** POWER)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}


def own_step():
    keras.utils.set_random_seed(1)
    model = Net(args)
    model(x[:1])
    model.set_weights([np.load("kernel.npy"), np.zeros(1)])
    model.compile("sgd")
    callbacks = [
        keras.callbacks.LearningRateScheduler(lambda epoch: args.rate * settings["decay"] ** epoch),
        keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: heard.append(logs["loss"])),
    ]
    model.fit(x, y, 4, args.epochs, callbacks=callbacks, shuffle=False, verbose=0)
    return model


def pipeline():
    keras.utils.set_random_seed(2)
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, "linear")])
    model.compile(keras.optimizers.SGD(0.1), "mse")
    data = tf.data.Dataset.from_tensor_slices((x, np.load("labels.npy")))
    data = data.map(lambda x, y: (x / 2, y)).batch(4)
    best = keras.callbacks.ModelCheckpoint("out/best.weights.h5", "loss", 0, True, True, mode="max")
    model.fit(data, epochs=3, callbacks=[best], shuffle=False, verbose=0)
    model.load_weights("out/best.weights.h5")
    return model


found = {stage.__name__: stage().get_weights()[0].ravel().tolist() for stage in [own_step, pipeline][:2]}
json.dump(found | {"heard": heard, "title": len(args.title) + 0}, open("found.json", "w"))
"""


class Project:
    def __init__(self, folder, text=SCRIPT):
        self.folder, self.script, self.arguments = folder, folder / "train.py", []
        self.run_dir = folder / "runs/train"
        folder.mkdir(exist_ok=True)
        self.script.write_text(text)
        (folder / "parts.py").write_text("GAIN = 1.0\n")
        (folder / "settings.json").write_text('{"decay": 0.9}')
        rng = np.random.default_rng(0)
        for name, shape in {"x": (12, 3), "y": (12, 1), "labels": (12, 1), "kernel": (3, 1)}.items():
            np.save(folder / f"{name}.npy", rng.random(shape, np.float32))

    def replace(self, old, new, file="train.py"):
        """Where the edit has been made already, it is undone."""
        text = (self.folder / file).read_text()
        old, new = (new, old) if new in text else (old, new)
        assert old in text
        (self.folder / file).write_text(text.replace(old, new))

    def change_last_value(self, name):
        values = np.load(self.folder / f"{name}.npy")
        values[-1, -1] += 0.5
        np.save(self.folder / f"{name}.npy", values)

    def run(self, **settings):
        return by_hvdtrain(self.script, *self.arguments, **settings)

    def found(self):
        return json.loads((self.folder / "found.json").read_text())

    def assert_as_in_plain_python(self, where=""):
        plain = self.folder.with_name("plain")
        shutil.rmtree(plain, ignore_errors=True)
        shutil.copytree(self.folder, plain, ignore=shutil.ignore_patterns("runs", "found.json"))
        by_python(plain / "train.py", *self.arguments)
        expected, found = json.loads((plain / "found.json").read_text()), self.found()
        assert found.keys() == expected.keys(), where
        for key, value in expected.items():
            np.testing.assert_allclose(found[key], value, 1e-5, 1e-6, err_msg=f"{key} after {where}")

    def starts(self):
        return [len(fit.history()) for fit in RunFolder(self.run_dir).fits()]


# Each edit, and what the message must name. None stands for an edit that changes no fit.
EDITS = {
    "the loss in train_step": (lambda own: own.replace("tf.abs(self(", "tf.abs(-self("), "model.train_step"),
    "a constant": (lambda own: own.replace("POWER = 2", "POWER = 3"), "POWER: "),
    "a module": (lambda own: own.replace("1.0", "1.5", "parts.py"), "parts.GAIN: "),
    "the starting weights": (lambda own: own.change_last_value("kernel"), "the starting dense/kernel"),
    "an array": (lambda own: own.change_last_value("y"), "y: (12, 1)"),
    "a pipeline's last label": (lambda own: own.change_last_value("labels"), "TensorSlice"),
    "a pipeline's map": (lambda own: own.replace("x / 2", "x / 3"), "Map.map_func"),
    "a callback's argument": (
        lambda own: own.arguments.extend(["--rate", f"0.0{len(own.arguments) + 1}1"]),
        "args.rate: ",
    ),
    "a callback's settings file": (
        lambda own: own.replace("0.9", "0.5", "settings.json"),
        "settings.decay: ",
    ),
    "a layer": (lambda own: own.replace('"linear"', '"tanh"'), "activation: "),
    "fewer epochs": (lambda own: own.replace("epochs=3", "epochs=1"), "the length"),
    "the order": (lambda own: own.replace("[own_step, pipeline]", "[pipeline, own_step]"), "the same as"),
    "a dropped fit": (
        lambda own: own.replace("[:2]}", "[:1]}"),
        "no longer",
    ),
    "a comment": (lambda own: own.replace("heard = []", "heard = [ ]  # The losses."), None),
    "the code after the fits": (lambda own: own.replace(") + 0}", ") + 1}"), None),
    "an argument for later": (lambda own: own.arguments.extend(["--title", "Error"]), None),
}


@pytest.fixture(scope="module")
def finished(tmp_path_factory, tensorflow):
    project = Project(tmp_path_factory.mktemp("finished") / "project")
    assert project.run() == 0
    project.assert_as_in_plain_python()
    return project


@pytest.fixture
def project(finished, tmp_path):
    """It has finished, and has then been copied."""
    made = Project(tmp_path / "project")
    shutil.copytree(finished.run_dir, made.run_dir)
    return made


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_after_a_finished_run(project, finished, name, capsys):
    edit, named = EDITS[name]
    edit(project)
    assert project.run(accept_changes=name == "a callback's argument") == 0
    said = capsys.readouterr().err
    project.assert_as_in_plain_python()
    if named is None:
        assert project.starts() == [1, 1] and not (project.run_dir / "earlier-1").exists()
        return
    assert named in said and f"kept in {project.run_dir}/earlier-1" in said
    earlier = [fit.result() for fit in RunFolder(project.run_dir / "earlier-1").fits()]
    assert earlier == [fit.result() for fit in RunFolder(finished.run_dir).fits()]


def test_more_epochs_go_on_and_an_undone_edit_gets_its_run_back(project, capsys):
    project.replace("POWER = 2", "POWER = 3")
    project.run()
    assert "--accept-changes and more epochs" in capsys.readouterr().err
    project.replace("POWER = 2", "POWER = 3")
    project.arguments = ["--epochs", "4"]
    project.run()
    project.assert_as_in_plain_python()
    assert [start.step for start in RunFolder(project.run_dir).history()] == [0, 6]
    assert project.starts() == [2, 1]


@pytest.mark.parametrize("seed", range(3))
def test_random_edits_between_runs_and_stops(tmp_path, seed, request):
    rng, project, story = random.Random(seed), Project(tmp_path / "project"), []
    for _ in range(40 if request.config.getoption("whole_walk") else 5):
        for name in rng.sample(sorted(EDITS), rng.choice([0, 1, 1, 2])):
            EDITS[name][0](project)
            story.append(name)
        step = rng.choice([None, None, 2, 4, 7])
        story.append(f"a run to step {step}")
        try:
            status = project.run(stop={"step": step})
        except hvdtrain.InputError as error:  # Data that differs at each start of an unchanged script.
            assert "third time in a row" in str(error)
            continue
        if status == 0:
            project.assert_as_in_plain_python(story)
    assert project.run() == 0
    project.assert_as_in_plain_python(story)


STEERED = """
import json
import keras, numpy as np, pandas

keras.utils.set_random_seed(1)
np.random.seed(3)
x, y = np.load("x.npy"), np.load("y.npy")
BETA = 1.0


@keras.saving.register_keras_serializable()
def weighted(y, predicted):
    return BETA * (y - predicted) ** 2


class Batches(keras.utils.PyDataset):
    scale = 1.0

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return x[5 * index : 5 * index + 5] * self.scale, y[5 * index : 5 * index + 5]


class Steering(keras.callbacks.Callback):
    def __init__(self):
        self.rng, self.log, self.best = np.random.default_rng(0), pandas.DataFrame({"loss": []}), None

    def on_epoch_end(self, epoch, logs=None):
        global BETA
        BETA /= 2  # As in Keras, the traced step goes on with the first value.
        batches.scale += 1
        self.model.layers[0].trainable = False
        self.model.optimizer.learning_rate = self.model.top_rate * self.rng.random() * np.random.random()
        self.log.loc[epoch] = logs["val_loss"]
        if epoch == 0:
            self.model.early = self.model.get_weights()[0]
            self.best = keras.models.clone_model(self.model)
            self.best.set_weights(self.model.get_weights())


model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2), keras.layers.Dense(1)])
model.top_rate = 0.02
optimizer = keras.optimizers.SGD(weight_decay=0.5)
optimizer.exclude_from_weight_decay(model.weights[:1])
model.compile(optimizer, weighted)
batches, steering = Batches(), Steering()
model.fit(batches, validation_data=(x, y), epochs=3, callbacks=[steering], shuffle=False, verbose=0)
found = {"last": model(x), "best": steering.best(x), "early": model.early, "log": steering.log["loss"]}
found["settings"] = [BETA, batches.scale, len(model.trainable_weights)]
json.dump({key: np.ravel(own).tolist() for key, own in found.items()}, open("found.json", "w"))
"""


def test_all_that_a_callback_has_changed_outlasts_a_stop_and_is_given_back(tmp_path):
    project = Project(tmp_path / "project", STEERED)
    assert [project.run(stop={"step": step}) for step in (4, 5, None)] == [75, 75, 0]
    project.assert_as_in_plain_python()
    assert project.run() == 0 and project.starts() == [3]
    project.assert_as_in_plain_python()


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("0.02", "0.01", "the model.top_rate: 0.02 -> 0.01"),
        ("weights[:1]", "weights[:2]", "optimizer.without_decay"),
        ("np.random.seed(3)", "np.random.seed(4)", "NumPy's global generator"),
    ],
)
def test_an_edit_of_what_steers_a_fit_from_outside(tmp_path, old, new, named, capsys):
    project = Project(tmp_path / "project", STEERED)
    assert project.run(stop={"step": 4}) == 75
    project.replace(old, new)
    assert project.run() == 0 and named in capsys.readouterr().err
    project.assert_as_in_plain_python()


def test_a_number_that_is_set_as_each_epoch_begins_stays_as_the_step_first_saw_it(tmp_path):
    ramp = (
        "    def on_epoch_begin(self, epoch, logs=None):\n        global BETA\n        BETA = 1.0 + epoch\n\n"
    )
    text = STEERED.replace("    def on_epoch_end", ramp + "    def on_epoch_end")
    project = Project(tmp_path / "project", text)
    assert [project.run(stop={"step": step}) for step in (3, 7, None)] == [75, 75, 0]
    project.assert_as_in_plain_python()
    project.replace("1.0 + epoch", "2.0 + epoch")
    with pytest.raises(hvdtrain.InputError, match="changed BETA before the first step"):
        project.run()


def test_a_resume_names_what_no_checkpoint_could_hold(tmp_path):
    project = Project(tmp_path / "project", STEERED.replace("BETA /= 2", "self.seen = iter([epoch])"))
    assert project.run(stop={"step": 4}) == 75
    with pytest.warns(UserWarning, match=r"No checkpoint can hold callbacks.Steering.seen \(a list_iterator"):
        project.run()


MEMBERS = """
import json, os, sys
import keras, numpy as np

x, y = np.load("x.npy"), np.load("y.npy")
stop = keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, logs: maybe_stop(epoch))


def maybe_stop(epoch):
    if epoch == 1 and os.path.exists("0.json") and os.path.exists("stop"):
        os.remove("stop")
        os.kill(os.getpid(), 10)


def batches():
    labels = np.load("y.npy")
    while True:
        yield x, labels


for member in range(3):
    if not os.path.exists(f"{member}.json"):
        keras.utils.set_random_seed(SEED)
        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        model.fit(DATA, epochs=3, callbacks=[stop], verbose=0)
        json.dump(model.get_weights()[0].ravel().tolist(), open(f"{member}.json", "w"))
json.dump({own: json.load(open(f"{own}.json")) for own in range(3)}, open("found.json", "w"))
"""


def forget_members(project):
    for file in project.folder.glob("?.json"):
        file.unlink()


def test_an_ensemble_that_skips_its_finished_members(tmp_path):
    project = Project(tmp_path / "project", MEMBERS.replace("SEED", "member").replace("DATA", "x, y, 4"))
    (project.folder / "stop").touch()
    assert [project.run(max_skipped=9), project.run(max_skipped=9)] == [75, 0]
    assert project.starts() == [1, 2, 1]
    forget_members(project)
    project.assert_as_in_plain_python()


UNSEEDED_MEMBERS = MEMBERS.replace("keras.utils.set_random_seed(SEED)", "").replace(
    "DATA", "x, y, 4, shuffle=False"
)


def test_the_members_of_an_unseeded_ensemble_differ_whichever_it_skips(tmp_path):
    project = Project(tmp_path / "project", UNSEEDED_MEMBERS)
    (project.folder / "stop").touch()
    assert [project.run(seed=None), project.run(seed=None)] == [75, 0]
    assert project.starts() == [1, 2, 1]
    project.script.write_text(UNSEEDED_MEMBERS.replace("range(3)", "range(5)"))
    assert project.run(seed=None) == 0
    assert len(set(map(tuple, project.found().values()))) == 5


@pytest.mark.parametrize("seed_at_second_start", [0, 1])
def test_a_library_that_draws_at_the_first_start_alone_costs_no_steps(tmp_path, seed_at_second_start):
    text = MEMBERS.replace("DATA", "x, y, 4, shuffle=False").replace("range(3)", "range(1)")
    naming_a_run = "int(open('seed').read())); os.path.exists('runs') or __import__('random').random("
    project = Project(tmp_path / "project", text.replace("SEED", naming_a_run))
    (project.folder / "seed").write_text("0")
    assert project.run(stop={"step": 2}) == 75
    (project.folder / "seed").write_text(str(seed_at_second_start))
    assert project.run() == 0
    assert project.starts() == [1 if seed_at_second_start else 2]
    forget_members(project)
    if seed_at_second_start:  # Plain Python's copy has no earlier start.
        project.replace("os.path.exists('runs')", "'skipped'")
    project.assert_as_in_plain_python()


def test_a_script_with_a_generator_resumes_but_runs_anew_once_it_has_ended(tmp_path, capsys):
    text = MEMBERS.replace("SEED", "0").replace("DATA", "batches(), steps_per_epoch=2")
    project = Project(tmp_path / "project", text.replace("range(3)", "range(2)"))
    (project.folder / "stop").touch()
    assert [project.run(), project.run()] == [75, 0]
    assert project.starts() == [1, 2]  # Nothing tells the two fits apart, but that one is finished.
    forget_members(project)
    project.run()
    assert "x (a generator) cannot be compared" in capsys.readouterr().err
    assert project.starts() == [1, 1]
    forget_members(project)
    project.assert_as_in_plain_python()


def test_a_script_that_differs_at_each_start_is_not_started_anew_for_ever(tmp_path):
    text = MEMBERS.replace("SEED", "0").replace("DATA", "x + np.random.default_rng().random(), y, 4")
    project = Project(tmp_path / "project", text)
    assert [project.run(stop={"step": 1}) for _ in range(3)] == [75] * 3
    with pytest.raises(hvdtrain.InputError, match=r"third time in a row(?s:.*)x: \(12, 3\)"):
        project.run()
