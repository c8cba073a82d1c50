"""`python -m hvdtrain train.py` on real ranks."""

import json
import sys

import keras
import numpy as np
import pytest

import hvdtrain
from hvdtrain.cli.parser import parse
from tests.helpers.command_line import command
from tests.helpers.jobs import Job, launcher, result, run, start, wait_until

TWO_STAGES = """
import json, os, random, sys, time
import keras, numpy as np, tensorflow as tf

words = list(set("a vocabulary whose order follows the hashes of its words".split()))
x = np.random.standard_normal((40, 4)) + [len(word) for word in words[:4]]
y = x.sum(axis=1, keepdims=True) / 10
if not os.path.exists("prepared"):
    os.mkdir("prepared")
    np.save("prepared/y.npy", y)
y = np.load("prepared/y.npy")
if len(sys.argv) > 1:
    for name in random.Random(0).sample(sorted(os.listdir("all")), 2):
        os.rename(f"all/{name}", f"prepared/{name}")


class Note(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        print("noted", epoch)
        with open("notes.txt", "a") as file:
            file.write(f"{epoch}\\n")

    def on_train_batch_end(self, batch, logs=None):
        if os.path.exists("slow") and base.trainable:
            time.sleep(0.3)


print("arguments", sys.argv[1:])
base = keras.Sequential([keras.Input((4,)), keras.layers.Dense(5, "tanh"), keras.layers.Dropout(0.1)])
model = keras.Sequential([base, keras.layers.Dense(1)])
base.trainable = False
model.compile("adam", "mse", metrics=["mae"])
best = keras.callbacks.ModelCheckpoint("best.weights.h5", save_best_only=True, save_weights_only=True)
first = model.fit(x, y, batch_size=8, epochs=2, validation_split=0.2, callbacks=[Note(), best])
model.load_weights("best.weights.h5")

base.trainable = True
model.compile(keras.optimizers.Adam(1e-4), "mse", metrics=["mae"])
data = tf.data.Dataset.from_tensor_slices((x + np.random.random(), y)).shuffle(40).batch(8)
callbacks = [Note(), keras.callbacks.CSVLogger("log.csv"), keras.callbacks.TensorBoard("board")]
second = model.fit(data, epochs=4, callbacks=callbacks)

model.save("model.keras")
loaded = keras.saving.load_model("model.keras")
np.savez("data.npz", x=x, y=y)
with open("results.jsonl", "a") as file:
    scores = model.evaluate(np.load("data.npz")["x"], y, verbose=0, return_dict=True)
    print(json.dumps([first.history, second.history, scores]), file=file)

print("the end")
"""


@pytest.fixture(scope="module")
def two_stages(tmp_path_factory):
    """The script unbroken, and stopped by a signal in its second fit and resumed."""
    folders = {name: tmp_path_factory.mktemp(name) for name in ("unbroken", "stopped")}
    for folder in folders.values():
        (folder / "train.py").write_text(TWO_STAGES)
    (folders["unbroken"] / "all").mkdir()
    for name in "abcdefgh":
        (folders["unbroken"] / "all" / name).touch()
    outputs = {"unbroken": run("seed=0", "train.py", "--help", "a b", ranks=2, cwd=folders["unbroken"])}
    folder = folders["stopped"]
    (folder / "slow").touch()
    job = start("seed=0", "log_every=1", "train.py", ranks=2, cwd=folder)
    job.wait_for_step(folder / "runs/train/fit-2", 6)
    job.ranks()[1].send_signal(10)
    outputs["stopped"] = job.wait(75).output
    outputs["status"] = command("status", folder / "runs/train")
    (folder / "slow").unlink()
    outputs["resumed"] = run("train.py", ranks=2, cwd=folder)
    return folders, outputs


@pytest.mark.slow
def test_a_script_prints_and_writes_once(two_stages):
    folders, outputs = two_stages
    folder, output = folders["unbroken"], outputs["unbroken"]
    assert [output.count(text) for text in ("arguments ['--help', 'a b']", "noted 3", "the end")] == [1, 1, 1]
    assert "warning" not in output
    assert (folder / "notes.txt").read_text().split() == ["0", "1", "0", "1", "2", "3"]
    assert len((folder / "results.jsonl").read_text().splitlines()) == 1
    assert len(list(folder.glob("board/train/events*"))) == 1
    assert len(list(folder.glob("all/*"))) == 6


@pytest.mark.slow
def test_a_stop_ends_the_script_and_a_resume_trains_only_what_is_left(two_stages):
    folders, outputs = two_stages
    assert "the end" not in outputs["stopped"]
    assert "fit-2: interrupted" in outputs["status"]
    assert "has already finished" in outputs["resumed"]
    assert "noted 0" not in outputs["resumed"]
    for name in ("notes.txt", "log.csv", "results.jsonl"):
        assert (folders["stopped"] / name).read_text() == (folders["unbroken"] / name).read_text()
    digests = {result(folder / "runs/train/fit-2")["weights_sha256"] for folder in folders.values()}
    assert len(digests) == 1


@pytest.mark.slow
@pytest.mark.usefixtures("tensorflow")
def test_the_commands_use_a_scripts_last_fit(two_stages):
    folder = two_stages[0]["unbroken"]
    run_dir, data = folder / "runs/train", folder / "data.npz"
    expected = keras.saving.load_model(folder / "model.keras").predict(np.load(data)["x"], verbose=0)
    scores = json.loads((folder / "results.jsonl").read_text())[2]

    found = json.loads(command("evaluate", run_dir, "--data", data))
    assert [found["valid_loss"], found["valid_mae"]] == pytest.approx([scores["loss"], scores["mae"]], 1e-5)
    assert "Give the data again" in command("evaluate", run_dir / "fit-1", status=2)
    assert hvdtrain.evaluate(run_dir / "fit-1", dict(np.load(data)))["step"] == 8
    command("predict", run_dir, "--data", data, "-o", folder / "outputs.npy")
    np.testing.assert_allclose(np.load(folder / "outputs.npy"), expected, 1e-5)
    command("export", run_dir)
    exported = keras.saving.load_model(run_dir / "export/model.keras")
    np.testing.assert_allclose(exported.predict(np.load(data)["x"], verbose=0), expected, 1e-5)
    command("report", run_dir)
    assert "train/fit-2" in (run_dir / "report.html").read_text()


UNLIKE_RANKS = """
import json, warnings
import hvdtrain

cluster = hvdtrain.init()
import keras, numpy as np, tensorflow as tf

rank, found = cluster.rank, {}
ids = np.arange(24.0)[:, None]


class Seen(keras.Metric):
    def __init__(self):
        super().__init__(name="seen")
        self.counts = self.add_weight((24,), "zeros")

    def update_state(self, y, outputs, sample_weight=None):
        self.counts.assign_add(tf.reduce_sum(tf.one_hot(tf.cast(y[:, 0], "int32"), 24), 0))

    def result(self):
        return self.counts + 0


def attempt(name, *data, shift=0):
    model = keras.Sequential([keras.layers.Rescaling(1, shift), keras.layers.Dense(1)])
    model.compile("adam", "mae", metrics=[Seen()])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            history = hvdtrain.fit(model, *data, epochs=2, verbose=0, run_dir=name)
            outcome = np.array(history.history["seen"]).tolist()
        except hvdtrain.InputError as error:
            outcome = str(error)
    found[name] = [outcome, " ".join(str(warning.message) for warning in caught)]


def until(end):
    yield from ((ids[start : start + 4], ids[start : start + 4]) for start in range(4 * rank, end, 4))


pairs = tf.data.Dataset.from_tensor_slices((ids, ids))
attempt("arrays", ids + rank, ids)
attempt("shuffled", pairs.shuffle(24, seed=rank).batch(5))
attempt("parts", pairs.shard(2, rank).batch(4))
attempt("lengths", pairs.take(24 - 8 * rank).batch(4))
attempt("generators", until(24 - 12 * rank))
attempt("endless", pairs.repeat().batch(4))
attempt("constants", ids, ids, shift=rank)
if rank == 0:
    print("FOUND", json.dumps(found))
"""


@pytest.mark.slow
def test_ranks_that_differ_neither_hang_nor_silently_miss_samples(tmp_path):
    (tmp_path / "unlike.py").write_text(UNLIKE_RANKS)
    output = Job([*launcher(2), sys.executable, "unlike.py"], cwd=tmp_path).wait(0).output
    found = json.loads(output.partition("FOUND")[2])
    for name in ("arrays", "parts", "lengths"):
        assert "the ranks hold different data" in found[name][0]
    assert found["shuffled"] == [[[1] * 24] * 2, ""]
    assert found["generators"][0] == [[1] * 24]
    assert "Rank 0's alone is read" in found["generators"][1]
    assert "The generator is exhausted" in output
    assert "ranks 0 and 1 compute different steps" in found["constants"][0]
    assert "give steps_per_epoch" in found["endless"][0]


@pytest.mark.slow
def test_an_error_on_one_rank_ends_a_script_that_runs_on_all(tmp_path):
    text = "from mpi4py import MPI\nif MPI.COMM_WORLD.rank == 1:\n    raise OSError('no such disk')\n"
    (tmp_path / "train.py").write_text(text)
    job = start("train.py", ranks=2, cwd=tmp_path)
    wait_until(lambda: job.process.poll() is not None, what=lambda: job.output)
    assert job.process.returncode == 1
    assert 'train.py", line 3' in job.output
    assert "rank 1 on" in job.output


def test_settings_come_before_a_script_and_its_own_arguments_after():
    options = parse(["stop.step=5", "model=a.py:b", "--accept-changes", "t.py", "--help", "x=1", "u.py"])
    assert options.overrides == ["stop.step=5", "model=a.py:b"]
    assert (options.accept_changes, options.script) == (True, ["t.py", "--help", "x=1", "u.py"])


def test_submit_passes_a_scripts_settings_and_arguments_on(tmp_path):
    script = tmp_path / "my train.py"
    script.touch()
    text = command("submit", script, "seed=3", "--time", "1h", "--dry-run", "--", "--time", "a b")
    assert "-m hvdtrain launch -np 1 " in text and f"'{script}' seed=3 -- --time 'a b'" in text
    assert f"supervise --retries 3 '{tmp_path}/runs/my train'" in text
    assert "Give it to model.compile" in command(
        "submit", script, "loss=mse", "--time", "1h", "--dry-run", status=2
    )
