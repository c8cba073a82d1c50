"""A script on three ranks, beside the same script in plain Python."""

import json
import sys

import numpy as np
import pytest

from hvdtrain.runs.folder import RunFolder
from tests.helpers.jobs import Job, result, run, start, wait_until

pytestmark = pytest.mark.slow

OPENING = """
import itertools, json, os, sqlite3, subprocess, sys, time
import h5py, keras, numpy as np, tensorflow as tf

def made(rate=0.1, width=4):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(width, "relu"), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(rate), "mse")
    return model

found = {}
"""
WITH_EFFECTS = """
keras.utils.set_random_seed(1)
assert not os.path.exists("out")
os.mkdir("out")
os.mkdir(next(name for number in itertools.count() if not os.path.exists(name := f"out/exp{number}")))
with h5py.File("out/data.h5", "w") as file:
    file["x"] = np.random.randint(255, size=(20, 3)).astype("float32")
with h5py.File("out/data.h5", "r+") as file:
    file["x"][...] /= 255
    x = file["x"][...]
y = x.sum(1)
subprocess.run("echo child >> out/children.txt", shell=True, check=True)
database = sqlite3.connect("out/log.db", isolation_level=None)
database.execute("create table epochs (loss)")

class Pruned(Exception):
    pass

def log(epoch, logs):
    database.execute("insert into epochs values (?)", [logs["loss"]])
    if epoch == 1:
        raise Pruned

def failing():
    yield from [(x[:5], y[:5])] * 9
    raise Pruned

model = made()
try:
    model.fit(x, y, 7, 5, callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=log)], verbose=0)
except Pruned:
    found["pruned"] = model.get_weights()[0].tolist()
found["rows"] = database.execute("select loss from epochs").fetchall()
try:
    made().fit(failing(), steps_per_epoch=20, verbose=0)
except Exception:
    found["reader"] = 1
found["diverged"] = np.isnan(made(1e30).fit(x, y, 2, 3, verbose=0).history["loss"]).tolist()

def printing(labels, outputs):
    tf.print("in the step", output_stream=sys.stdout)
    return keras.losses.mean_squared_error(labels, outputs)

keras.utils.set_random_seed(2)
strategy = tf.distribute.MirroredStrategy()
with strategy.scope():
    model = made()
model.compile("sgd", "mse")
pairs = tf.data.Dataset.from_tensor_slices((x, y))
cached = pairs.cache("out/cache").shuffle(20).batch(7 * strategy.num_replicas_in_sync)
found["mirrored"] = model.fit(cached, epochs=2, verbose=0).history["loss"]

model = made()
found["on a batch"] = float(model.train_on_batch(x, y))
model.compile("sgd", printing)
chosen = np.random.default_rng().permutation(20)[:9]
found["unseeded split"] = model.fit(x[chosen], y[chosen], verbose=0).epoch
with h5py.File("out/weights.h5", "w") as file:
    file["kernel"] = model.get_weights()[0]
with h5py.File("out/weights.h5") as file:
    found["shape"] = file["kernel"].shape
found["children"] = len(open("out/children.txt").readlines())
found["folders"] = sum(name.startswith("exp") for name in os.listdir("out"))
json.dump(found, open("found.json", "w"))
while os.path.exists("../wait"):
    time.sleep(0.1)
"""


def with_script(folder, text):
    folder.mkdir(exist_ok=True)
    (folder / "train.py").write_text(OPENING + text)
    return folder


def test_a_script_has_the_effects_and_the_exceptions_of_plain_python(tmp_path):
    plain, ours = (with_script(tmp_path / name, WITH_EFFECTS) for name in ("plain", "ours"))
    Job([sys.executable, "train.py"], cwd=plain).wait(0)
    (tmp_path / "wait").touch()
    job = start("train.py", ranks=3, cwd=ours)
    wait_until(
        lambda: (ours / "found.json").exists() or job.process.poll() is not None, 300, lambda: job.output
    )
    assert job.process.poll() is None, job.output
    helper = job.ranks()[1]
    wait_until(lambda: helper.cpu_percent(0.5) < 20, 20, "for an idle rank to sleep")
    (tmp_path / "wait").unlink()
    output = job.wait(0).output
    expected, found = (json.loads((folder / "found.json").read_text()) for folder in (plain, ours))
    assert found.keys() == expected.keys()
    for key, value in expected.items():
        np.testing.assert_allclose(found[key], value, 1e-5, 1e-6, err_msg=key)
    assert [output.count(text) for text in ("in the step", "The loss is nan", "outside model.fit")] == [1] * 3
    fits = [result(fit.path) for fit in RunFolder(ours / "runs/train").fits()]
    assert [fit["status"] for fit in fits] == [*["failed"] * 2, *["finished"] * 3]
    assert {fit["world_size"] for fit in fits} == {3}


SEARCH = """
x = np.random.random((20, 3))
done = json.load(open("done.json")) if os.path.exists("done.json") else {}
for width in ["2", "3", "4"]:
    if width not in done:
        keras.utils.set_random_seed(int(width))
        stop = keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, logs: ask_to_stop(width, epoch))

        def ask_to_stop(*place):
            if place == ("3", 1) and os.path.exists("stop"):
                os.remove("stop")
                os.kill(os.getpid(), 10)

        done[width] = made(0.1, int(width)).fit(x, x.sum(1), 7, 3, callbacks=[stop]).history["loss"]
        json.dump(done, open("done.json", "w"))
"""


def test_a_search_that_skips_its_finished_trials_resumes_with_its_own_seed(tmp_path):
    stopped, other, same = (with_script(tmp_path / name, SEARCH) for name in ("stopped", "other", "same"))
    (stopped / "stop").touch()
    command = ["max_skipped=20", "train.py"]  # With a setting, short fits are recorded like any other.
    jobs = start(*command, cwd=stopped), start(*command, cwd=other)
    jobs[0].wait(75), jobs[1].wait(0)
    seed = RunFolder(stopped / "runs/train").attempts()[0]["script_seed"]
    jobs = start(*command, cwd=stopped), start(f"seed={seed}", *command, cwd=same)
    assert "Resuming from step 4" in jobs[0].wait(0).output
    jobs[1].wait(0)
    resumed, with_other_seed, unbroken = ((own / "done.json").read_text() for own in (stopped, other, same))
    assert resumed == unbroken != with_other_seed
    assert [start.step for start in RunFolder(stopped / "runs/train/fit-2").history()] == [0, 4]


MANY_FITS = """
import psutil
keras.utils.set_random_seed(1)
model, process = made(), psutil.Process()
for number in range(30):
    x = np.random.random((10, 3))
    found[number] = model.fit(x, model.predict(x, verbose=0) + 1, 5, verbose=0).history["loss"]
    if number == 9:
        descriptors = process.num_fds()
found["leaked"] = process.num_fds() - descriptors
json.dump(found, open("found.json", "w"))
"""


def test_many_short_fits_are_kerass_own_and_leave_no_heap_of_folders(tmp_path):
    plain, ours = (with_script(tmp_path / name, MANY_FITS) for name in ("plain", "ours"))
    jobs = Job([sys.executable, "train.py"], cwd=plain), start("train.py", ranks=2, cwd=ours)
    assert [job.wait(0).output.count("many short fits") for job in jobs] == [0, 1]
    expected, found = (json.loads((folder / "found.json").read_text()) for folder in (plain, ours))
    assert found == {key: pytest.approx(value, rel=1e-5) for key, value in expected.items()}
    assert len(RunFolder(ours / "runs/train").fits()) == 2


CACHED = """
def die(batch, logs):
    if batch == 2 and not os.path.exists("died"):
        os.mkdir("died")
        os.kill(os.getpid(), 9)

x = np.random.random((400, 3))
data = tf.data.Dataset.from_tensor_slices((x, x.sum(1))).cache("cache").batch(4)
made().fit(data, epochs=2, callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=die)])
"""


def test_a_cache_file_that_a_kill_has_left_locked_does_not_keep_the_script_from_resuming(tmp_path):
    run("train.py", cwd=with_script(tmp_path, CACHED), status=-9)
    assert list(tmp_path.glob("cache*.lockfile"))
    run("train.py", cwd=tmp_path)
    assert result(tmp_path / "runs/train")["step"] == 200


def test_a_script_that_imports_mpi4py_too_late_is_told_so(tmp_path):
    with_script(tmp_path, "made().fit(np.ones((4, 3)), np.ones(4))\nimport mpi4py")
    assert "Move that import to its top" in run("train.py", ranks=2, cwd=tmp_path, status=2)
