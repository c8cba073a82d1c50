"""Records what a release writes and offers. Run it once for each released format, on that release's code:

PYTHONPATH=CHECKOUT_OF_THE_RELEASE python tests/released/freeze.py tests/released/format_N
"""

import hashlib
import json
import shutil
import socket
import sys
import tempfile
from pathlib import Path

import numpy as np
import surface

import hvdtrain

MODEL = """import keras

import hvdtrain


def build(width=6):
    hidden = [keras.layers.Dense(width, "tanh"), keras.layers.Dropout(0.2), keras.layers.BatchNormalization()]
    return keras.Sequential([keras.Input((3,)), *hidden, keras.layers.Dense(2, name="head")])


class Counting(hvdtrain.Hook):
    def after_step(self, run):
        self.state["steps"] = self.state.get("steps", 0) + 1
        run.log({"counted": self.state["steps"]})
"""
FILES = {
    "model.py": MODEL,
    "text.txt": "the quick brown fox jumps over the lazy dog. " * 40,
    "supervised.yaml": """run_dir: supervised
model: model.py:build
loss: {name: SparseCategoricalCrossentropy, from_logits: true}
metrics: [accuracy]
data: {train: train.csv, valid: valid.csv, y: kind}
batch_size: 8
micro_batch_size: 4
epochs: 3
optimizer: {name: adamw, weight_decay: 0.1}
schedule: {name: cosine, value: 2e-2, warmup: 3}
early_stopping: {patience: 5}
checkpoint: {keep: 1}
hooks: [model.py:Counting]
log_every: 2
""",
    "gpt.yaml": """run_dir: gpt
model: gpt
model_args: {layers: 1, heads: 2, width: 8, context: 8, dropout: 0.1, holdout: 0.1}
data: {train: text.txt}
batch_size: 16
steps: 12
schedule: {value: 3e-2}
checkpoint: {keep: 1}
""",
    "sweep.yaml": """base: supervised.yaml
run_dir: sweep
tasks:
  - {name: narrow, model_args.width: 3}
  - {name: wide, model_args.width: 4, stop.step: 4}
devices: [cpu, cpu]
""",
}


def write_project(project):
    project.mkdir()
    for name, text in FILES.items():
        (project / name).write_text(text)
    for seed, (name, count) in enumerate((("train.csv", 37), ("valid.csv", 11))):
        x = np.random.default_rng(seed).standard_normal((count, 3)).round(3)
        lines = [f"{a},{b},{c},{'warm' if a + b > 0 else 'cold'}" for a, b, c in x]
        (project / name).write_text("\n".join(["a,b,c,kind", *lines, ""]))


def weights_of(run):
    return [weight.ravel().tolist() for weight in hvdtrain.load_model(run).get_weights()]


def stop(project):
    """Leave each run unfinished, and one trial of the sweep."""
    for name in ("supervised", "gpt"):
        hvdtrain.Trainer.from_config(project / f"{name}.yaml", {"stop.step": 7}).train()
    hvdtrain.Sweep.from_file(project / "sweep.yaml").run()


def measure(project):
    """What the release makes of the stopped runs."""
    values = {"sample": hvdtrain.sample(project / "gpt", "the ", length=12, temperature=0)}
    for name in ("supervised", "gpt"):
        run = project / name
        hvdtrain.predict(run, project / "predicted.npy")
        values[name] = {
            "stopped": {"weights": weights_of(run), "scores": hvdtrain.evaluate(run)},
            "first prediction": np.load(project / "predicted.npy")[0].tolist(),
        }
        result = hvdtrain.Trainer.from_config(project / f"{name}.yaml").train()
        values[name]["resumed"] = {"weights": weights_of(run), "result": result}
    tasks = hvdtrain.Sweep.from_file(project / "sweep.yaml").run()
    values["sweep"] = {task.name: task.mean("valid_loss") for task in tasks}
    return values


def anonymous(text, project):
    for own, general in ((project, "/project"), (sys.executable, "python"), (Path(__file__).parent, ".")):
        text = text.replace(str(own), general)
    return text.replace(f'"{socket.gethostname()}"', '"node"').replace(
        f" on {socket.gethostname()}", " on node"
    )


def remove_traces_of_the_machine(folder, project):
    for cache in list(folder.rglob("__pycache__")):
        shutil.rmtree(cache)
    for path in folder.rglob("*"):
        if path.suffix in (".json", ".jsonl", ".yaml", ".log"):
            path.write_text(anonymous(path.read_text(), project))
        if path.name == "checkpoint.json":
            manifest = json.loads(path.read_text())
            del manifest["sha256"]
            digest = hashlib.sha256(json.dumps(manifest).encode()).hexdigest()
            path.write_text(json.dumps(manifest | {"sha256": digest}))


def describe_surface(project):
    shown = {}

    class Look(hvdtrain.Hook):
        def after_step(self, run):
            for name in ("progress", "outcome", "cluster"):
                part = getattr(run, name)
                shown[name] = sorted(member for member in dir(part) if not member.startswith("_"))
            shown["config"] = surface.config_keys(type(run.config))

    overrides = {"run_dir": str(project / "look"), "steps": 1, "hooks": [Look]}
    hvdtrain.Trainer.from_config(project / "supervised.yaml", overrides).train()
    sweep = hvdtrain.Sweep.from_file(project / "sweep.yaml")
    return {
        "python": surface.python_api(),
        "flags": surface.flags(),
        "config": shown.pop("config"),
        "sweep": surface.config_keys(type(sweep.config)),
        "run": shown,
    }


def main(target):
    with tempfile.TemporaryDirectory() as scratch:
        project = Path(scratch, "project")
        write_project(project)
        stop(project)
        shutil.copytree(project, target / "project")
        remove_traces_of_the_machine(target / "project", project)
        (target / "values.json").write_text(anonymous(json.dumps(measure(project)), project) + "\n")
        (target / "surface.json").write_text(json.dumps(describe_surface(project)) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
