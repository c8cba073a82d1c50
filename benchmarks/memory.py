"""A rank's peak memory above the bare process, in times the weights: Adam on a wide MLP, saves included."""

import argparse
import json
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import psutil

import hvdtrain
from benchmarks.harness import print_table, run_program
from hvdtrain.cluster.free_memory import PeakMeter
from hvdtrain.cluster.placement import mpirun_command

WIDTH, DEPTH = 2048, 24
WEIGHT_BYTES = 4 * DEPTH * WIDTH * (WIDTH + 1)


def train(run_dir: str, steps: int) -> None:
    import keras

    def build() -> keras.Model:
        return keras.Sequential([keras.Input((WIDTH,)), *(keras.layers.Dense(WIDTH) for _ in range(DEPTH))])

    rows = np.random.default_rng(0).standard_normal((64, WIDTH), np.float32)
    settings = {"batch_size": 8, "steps": steps, "checkpoint": {"every": 2}, "verbosity": "quiet"}
    hvdtrain.Trainer(build, (rows, rows), loss="mse", run_dir=run_dir, **settings).train()


def measure_this_job(output: Path, run_dir: str, steps: int) -> None:
    cluster = hvdtrain.init()
    process = psutil.Process()
    shares = [process.memory_full_info().pss]

    def watch() -> None:
        while True:
            shares.append(process.memory_full_info().pss)
            time.sleep(0.05)

    threading.Thread(target=watch, daemon=True).start()
    resident = PeakMeter().bytes_after(lambda: train(run_dir, steps))
    peaks = np.array(cluster.gather([resident, max(shares) - shares[0]])) / WEIGHT_BYTES
    if cluster.rank == 0:
        output.write_text(json.dumps([peaks[:, 0].max(), peaks[:, 1].max(), peaks[:, 1].mean()]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 4])
    rows = []
    for ranks in parser.parse_args().ranks:
        with tempfile.TemporaryDirectory() as run_dir:
            for label, steps in (("new", 5), ("resumed", 8)):
                found = run_program(mpirun_command(ranks), "benchmarks.memory", [run_dir, str(steps)])
                rows.append([f"{ranks}, {label}", *(f"{times:.1f}" for times in found)])
    print_table(["ranks", "most resident", "most, shared pages divided", "mean of that"], rows)


if __name__ == "__main__":
    is_a_rank = sys.argv[1:2] and sys.argv[1].endswith(".json")
    measure_this_job(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])) if is_a_rank else main()
