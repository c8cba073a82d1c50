"""What it costs `hvdtrain launch` to keep every step in memory."""

import argparse
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness import in_turns, print_table, with_spread
from hvdtrain.runs.folder import RunFolder

BATCH = 256
MODEL = """
import keras

def build(width):
    hidden = [keras.layers.Dense(width, "relu") for _ in range(7)]
    return keras.Sequential([keras.Input((64,)), *hidden, keras.layers.Dense(1)])
"""
CONFIG = f"{{model: 'model.py:build', loss: mse, data: {{train: data.npz}}, batch_size: {BATCH}}}"
MODELS = {"28,000 weights": (64, 400), "25 million weights": (2048, 20)}  # The width, and the steps.


def step_milliseconds(folder: Path, width: int, steps: int, *options: str) -> float:
    run_dir = Path(tempfile.mkdtemp(dir=folder))
    settings = [f"run_dir={run_dir}", f"model_args.width={width}", f"steps={steps}", "log_every=5"]
    command = [sys.executable, "-m", "hvdtrain", "launch", "config.yaml", *settings, "-np", "2", *options]
    subprocess.run(command, cwd=folder, check=True, capture_output=True, timeout=600)
    rates = [row["samples_per_second"] for row in RunFolder(run_dir).metrics]
    return 1000 * BATCH / float(np.median(rates[1:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        x = np.random.default_rng(0).random((500 * BATCH, 64), np.float32)
        np.savez(folder / "data.npz", x=x, y=x[:, 0])
        (folder / "model.py").write_text(MODEL)
        (folder / "config.yaml").write_text(CONFIG)
        for name, size in MODELS.items():
            timed = partial(step_milliseconds, folder, *size)
            found = in_turns({"kept": timed, "not kept": partial(timed, "--from-checkpoints")}, rounds)
            rows.append([name, *map(with_spread, found.values())])
    print_table(["ms per step", "steps kept", "--from-checkpoints"], rows)


if __name__ == "__main__":
    main()
