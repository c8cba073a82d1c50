"""A small project for jobs to train."""

import json

import h5py
import numpy as np

MODEL = """
import os
import threading
import time

import keras

import hvdtrain


def build(width=8, dropout=0.1, norm=False, activation="tanh"):
    hidden = [keras.layers.Dense(width, activation), keras.layers.Dropout(dropout)]
    norms = [keras.layers.BatchNormalization()] * norm
    return keras.Sequential([keras.Input((5,)), *hidden, *norms, keras.layers.Dense(2, name="head")])


class Slow(hvdtrain.Hook):
    def __init__(self, seconds=0.05, rank=None, step=None):
        self.seconds, self.rank, self.step = seconds, rank, step

    def after_step(self, run):
        if self.rank in (None, run.cluster.rank) and self.step in (None, run.progress.step):
            time.sleep(self.seconds)


class Stuck(hvdtrain.Hook):
    # Rank 1, once at step 3 and always at step 6.
    def after_step(self, run):
        marker = __file__ + " was stuck"
        run.cluster.watchdog.stall = 3 if run.progress.step in (3, 6) else None
        if run.cluster.rank == 1 and run.cluster.watchdog.stall:
            if run.progress.step == 6 or not os.path.exists(marker):
                open(marker, "w").close()
                time.sleep(600)


class SlowWithoutRoom(Slow):
    def start(self, run):
        def refuse(*arguments):
            raise OSError(28, os.strerror(28))

        if run.cluster.rank == 1:
            os.posix_fallocate = refuse


class DieInSkippedStep(hvdtrain.Hook):
    def after_step(self, run):
        marker = __file__ + " has died"
        if run.cluster.rank == 2 and run.progress.skipped == 2 and not os.path.exists(marker):
            open(marker, "w").close()
            os.kill(os.getpid(), 9)


class Drift(hvdtrain.Hook):
    def after_step(self, run):
        if run.cluster.rank == 1 and run.progress.step == 3:
            run.model.weights[0].assign(run.model.weights[0] + 1e-6)


class DieWhileSaving(hvdtrain.Hook):
    def start(self, run):
        from hvdtrain.runs.checkpoints import checkpoint

        digest = checkpoint.sha256_of
        checkpoint.sha256_of = lambda path: os.kill(os.getpid(), 9) if "-18" in path.name else digest(path)


def slow_storage(sample, rng, training):
    time.sleep(0.01)
    return sample


reads = 0


def break_rank_one(sample, rng, training):
    global reads
    if training and threading.current_thread().name == "prefetch":
        reads += 1
        if os.environ.get("OMPI_COMM_WORLD_RANK") == "1" and reads > 200:
            raise ValueError("the disk caught fire")
    return sample
"""

CONFIG = """
run_dir: run
model: model.py:build
loss: mse
metrics: [mae]
data: {train: train/*.h5, valid: valid/*.h5}
batch_size: 12
steps: 20
schedule: {name: piecewise, boundaries: [8, 14], values: [2e-2, 5e-3, 1e-3], warmup: 5}
log_every: 1
"""


def write_shards(folder, sizes, seed=0):
    folder.mkdir(parents=True, exist_ok=True)
    rng, first = np.random.default_rng(seed), 0
    for number, size in enumerate(sizes):
        x = rng.standard_normal((size, 5), np.float32)
        with h5py.File(folder / f"part{number}.h5", "w") as file:
            file["x"], file["y"], file["id"] = x, np.sin(x[:, :2]) + x[:, 2:4], np.arange(first, first + size)
        first += size
    return folder


def read_shards(folder, name):
    pieces = []
    for path in sorted(folder.glob("*.h5")):
        with h5py.File(path) as file:
            pieces.append(file[name][:])
    return np.concatenate(pieces)


def write_project(folder):
    write_shards(folder / "train", (40, 3, 25, 1, 34))
    write_shards(folder / "valid", (100, 10, 1), seed=1)
    (folder / "model.py").write_text(MODEL)
    (folder / "config.yaml").write_text(CONFIG)
    return folder / "config.yaml"


def train(config, **overrides):
    """In this process. `a__b` stands for the key a.b."""
    import hvdtrain

    overrides = {"verbosity": "quiet", **{key.replace("__", "."): value for key, value in overrides.items()}}
    return hvdtrain.Trainer.from_config(config, overrides).train()


def fit(run_dir, model, data, **settings):
    """An epoch in this process, from Python. Returns the result and the model."""
    import hvdtrain

    usual = {"loss": "mse", "batch_size": 4, "epochs": 1, "verbosity": "quiet", "tensorboard": False}
    trainer = hvdtrain.Trainer(model, data, run_dir=run_dir, **usual | settings)
    return trainer.train(), trainer.model


def hook(config, name, **arguments):
    """An override that adds one of the model file's hooks."""
    return "hooks=" + json.dumps([{"name": f"{config.parent}/model.py:{name}", **arguments}])


def slowly(config, seconds, **where):
    return hook(config, "Slow", seconds=seconds, **where)


def compiled_step(run):
    """The functions that a run on one rank calls for a usual batch, before and after each update."""
    from hvdtrain.train.splitting.labels import Piece

    program = run.step.batches.program(run.config.batch_size)
    return [segment.compiled for segment in program.run.prepare(Piece(1, 1, 0))]
