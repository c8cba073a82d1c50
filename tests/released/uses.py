"""What a user does with the runs of a frozen project, through the public API alone.

freeze.py records the answers of a release, and the tests compare today's with them.
"""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import hvdtrain  # isort: skip
import keras
import numpy as np
import tensorflow as tf

SCRIPTS = {"two_fits": 11, "own_step": 7}  # The step at which each was stopped.
CONFIGS = {"table": 7, "cyrillic": 3, "gpt": 7}
STOPS = SCRIPTS | CONFIGS | {"own_task": 7}
RAW_INPUTS = {
    "table": {"length": [120.0, 45.5], "load": [300.0, 20.0], "port": ["Malmö", "Kiel"]},
    "cyrillic": {"length": [0.5, -1.0], "port": ["Мурманск", "Владивосток"]},
    "gpt": [[1, 2, 3]],
}
POINTS = [[0.5, -1.0, 2.0], [0.0, 0.25, -0.75]]


def in_new_process(*arguments):
    return subprocess.run([sys.executable, "-m", "hvdtrain", *map(str, arguments)], timeout=300).returncode


def train(project, name, stop=None, command_line=in_new_process):
    """Start or resume. Returns the history that a script wrote, or a run's scores."""
    if name in SCRIPTS:
        settings = [f"run_dir={project / name}", "checkpoint.keep=1", "tensorboard=false"]
        settings += [f"stop.step={stop}"] if stop else []
        assert command_line(*settings, project / f"{name}.py") == (75 if stop else 0)
        return None if stop else json.loads((project / f"{name}.json").read_text())
    if name in CONFIGS:
        result = hvdtrain.Trainer.from_config(project / f"{name}.yaml", {"stop.step": stop}).train()
    else:
        result = runpy.run_path(str(project / f"{name}.py"), run_name="__main__")["train"](
            stop={"step": stop}
        )
    return {key: result[key] for key in ("status", "step", "metrics", "best")}


def weights(model):
    return [weight.numpy().ravel().tolist() for weight in model.trainable_weights]


def in_plain_python(project, name):
    """An answer that owes nothing to hvdtrain."""
    found = runpy.run_path(str(project / f"{name}.py"), run_name="__main__")
    return {"result": json.loads(json.dumps(found["result"])), "weights": weights(found["model"])}


def _data(project, name):
    """The folder has moved since the run began, so each call names the files again."""
    if name in SCRIPTS or name == "own_task":
        return {"data": str(project / "points.npz")}
    if name == "cyrillic":
        return {"data": str(project / "ports_1251.csv")}
    # These hold their validation data out of the training data.
    return {"overrides": {"data.train": str(project / ("text.txt" if name == "gpt" else "ships.csv"))}}


def _raw_input(name):
    raw = RAW_INPUTS.get(name, POINTS)
    if isinstance(raw, dict):
        return {column: tf.constant(values) for column, values in raw.items()}
    return tf.constant(raw)


def use(project, name, trust=None, bare=None):
    """The scores, the predictions, and the answers of the loaded model and of the export.

    `trust` and `bare` are further keywords of the calls, which earlier releases do not take.
    """
    trust, bare = trust or {}, bare or {}
    run, raw = project / name, _raw_input(name)
    scores = hvdtrain.evaluate(run, **_data(project, name), **trust)
    hvdtrain.predict(run, project / f"{name}.npy", **_data(project, name), **trust)
    model = hvdtrain.load_model(run, **trust, **bare)
    (saved_model,) = hvdtrain.export(run, project / f"{name}-export", **trust, **bare)
    served = tf.saved_model.load(str(saved_model))
    return {
        "scores": scores,
        "predictions": np.load(project / f"{name}.npy").ravel()[:200].tolist(),
        "weights": weights(model),
        "loaded model": keras.ops.convert_to_numpy(model(raw)).ravel().tolist(),
        "export": served.serve(raw).numpy().ravel().tolist(),
    }


def sweep_scores(project):
    tasks = hvdtrain.Sweep.from_file(Path(project, "sweep.yaml")).run()
    return {task.name: task.mean("valid_loss") for task in tasks}
