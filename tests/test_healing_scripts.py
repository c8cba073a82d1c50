"""Keras scripts under `hvdtrain launch`, which runs them again from the top after a loss."""

import signal

import pytest

from hvdtrain.runs.folder import RunFolder
from tests.command_line import command
from tests.healing import incidents_of
from tests.jobs import start, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

OPENING = """
import os, random, sys, time
import keras, numpy as np, tensorflow as tf

class Die(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch

    def on_train_batch_end(self, batch, logs=None):
        if (self.epoch, batch) == (1, 5) and len(sys.argv) > 1 and not os.path.exists(sys.argv[1]):
            open(sys.argv[1], "w").close()
            os.kill(os.getpid(), 9)

x = np.random.normal(size=(40, 300))
model = keras.Sequential([keras.Input((300,)), keras.layers.Dense(1)])
model.compile(keras.optimizers.Adam(0.05), "mse")
"""
WITH_CALLBACKS = """
def draw():
    drawn = [random.random(), np.random.random(), tf.random.normal(()), keras.random.normal(())]
    return [float(number) for number in drawn]

class Drawing(keras.callbacks.Callback):
    def on_train_begin(self, logs=None):
        self.drawn = [draw()]

    def on_epoch_end(self, epoch, logs=None):
        self.drawn.append(draw())

model.fit(x, x[:, 1], callbacks=[Drawing()], verbose=0)
between = draw()
stamped = f"{time.time_ns()}/best.keras"
best = keras.callbacks.ModelCheckpoint(stamped, "loss", mode="max", save_best_only=True)
drawing, early = Drawing(), keras.callbacks.EarlyStopping(patience=9, restore_best_weights=True)
callbacks = [early, best, drawing, Die()]
history = model.fit(x, x[:, 0], batch_size=4, epochs=4, validation_split=0.2, callbacks=callbacks, verbose=0)
last = model.get_weights()[0].sum()
model.load_weights(stamped)
print("The end", history.history, last, model.get_weights()[0].sum(), between, drawing.drawn, draw())
"""
WITH_A_CACHED_STAGE = """
if os.path.exists("first.weights.h5"):
    model.load_weights("first.weights.h5")
else:
    model.fit(x, x[:, 0], batch_size=4, epochs=2)
    model.save_weights("first.weights.h5")
history = model.fit(x, x[:, 0], batch_size=4, epochs=2, callbacks=[Die()])
print("The end", history.history, model.get_weights()[0].sum())
"""


def launched(folder, script, *arguments):
    folder.mkdir(exist_ok=True)
    (folder / "train.py").write_text(f"{OPENING}\nos.chdir({str(folder)!r})\n{script}")
    return start("launch", folder / "train.py", "-np", "1", "--", *arguments)


@pytest.mark.parametrize(
    ("script", "step"), [(WITH_CALLBACKS, 8 + 5), (WITH_A_CACHED_STAGE, 10 + 5)], ids=["callbacks", "cached"]
)
def test_a_script_heals_in_its_second_fit_and_ends_as_the_unbroken_one(tmp_path, script, step):
    plain, healed = launched(tmp_path / "plain", script), launched(tmp_path, script, "has died")
    plain_end, healed_end = (job.wait(0).output.partition("The end")[2] for job in (plain, healed))
    assert healed_end == plain_end != ""
    (incident,) = incidents_of(tmp_path / "runs/train")
    assert (incident.fit, incident.resumed_step) == (2, step)
    command("report", tmp_path / "runs/train")
    assert (tmp_path / "runs/train/report.html").read_text().count(f"step {step} of fit 2") == 1


def test_the_kept_step_is_saved_if_a_script_cannot_run_again(tmp_path):
    script = "os.mkdir('out')\nmodel.fit(x, x[:, 0], batch_size=4, epochs=3, callbacks=[Die()])"
    assert "run again from its top" in launched(tmp_path, script, "has died").wait(1).output
    assert RunFolder(tmp_path / "runs/train").checkpoint_steps()[-1] == 10 + 5


def test_a_signal_to_launch_ends_a_script_that_is_not_training(tmp_path):
    job = launched(tmp_path, "os.mkdir('preparing')\ntime.sleep(900)")
    wait_until((tmp_path / "preparing").exists, 120)
    job.process.send_signal(signal.SIGINT)
    assert "mpirun" not in job.wait(75).output
