"""Kill a random rank at a random moment, again and again. The run must end with the unbroken run's bits."""

import argparse
import random
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks import readers
from hvdtrain.checkpoint.files import Checkpoint
from hvdtrain.checkpoint.store import Store
from hvdtrain.runs.folder import RunFolder
from hvdtrain.system.launcher import mpirun_command

CONFIG = """
model: cosmoflow
model_args: {filters: [4], pooled: 1, stride_at: null, dense: [512], dropout: 0.2}
data: {train: data, valid_fraction: 0.1}
batch_size: 12
steps: 1000000
checkpoint: {every: 5}
log_every: 1
"""
HANG_SECONDS = 60


def start(ranks: int, folder: Path, *overrides: str) -> psutil.Popen:
    command = [*mpirun_command(ranks), sys.executable, "-m", "hvdtrain", "config.yaml", *overrides]
    return psutil.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def kill_once(ranks: int, run: RunFolder, rng: random.Random) -> float:
    """Returns the seconds from the kill until no rank is left. One kill in five falls into start-up."""
    attempts, job = len(run.attempts()), start(ranks, run.path.parent, "run_dir=broken")
    in_start_up, deadline = rng.random() < 0.2, time.monotonic() + 5 * HANG_SECONDS
    while len(job.children()) < ranks or not (in_start_up or len(run.attempts()) > attempts):
        if job.poll() is not None or time.monotonic() > deadline:
            sys.exit(f"The job did not resume (status {job.poll()}).")
        time.sleep(0.02)
    time.sleep(rng.uniform(0, 6 if in_start_up else 1.5))
    processes, killed = job.children(), time.monotonic()
    rng.choice(processes).kill()
    if hanging := psutil.wait_procs([job, *processes], HANG_SECONDS)[1]:
        for process in hanging:
            with suppress(psutil.Error):
                process.kill()
        sys.exit("The job hung.")
    return time.monotonic() - killed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--ranks", type=int, default=3)
    options, rng = parser.parse_args(), random.Random(0)
    with tempfile.TemporaryDirectory() as scratch:
        folder, endings, in_saves = Path(scratch), [], 0
        readers.write_files(folder / "data", 5, 47, (8, 8, 8, 1), "uint16")
        (folder / "config.yaml").write_text(CONFIG)
        broken, unbroken = RunFolder(folder / "broken"), RunFolder(folder / "unbroken")
        store = Store(broken.checkpoints)
        for kill in range(options.kills):
            endings.append(kill_once(options.ranks, broken, rng))
            in_saves += any(store.path.glob(".draft-*"))
            steps = [Checkpoint.verified(store.folder(step)).step for step in store.steps()]
            print(f"kill {kill + 1}: ended in {endings[-1]:.1f} s, good checkpoints {steps}", file=sys.stderr)
        for run in (broken, unbroken):
            start(options.ranks, folder, f"run_dir={run.path}", f"steps={max(steps, default=0) + 50}").wait(
                1200
            )
        digests = [(run.result() or {})["weights_sha256"] for run in (broken, unbroken)]
        losses = [
            [(row["step"], row.get("train_loss"), row.get("valid_loss")) for row in run.rows()]
            for run in (broken, unbroken)
        ]
        if digests[0] != digests[1] or losses[0] != losses[1]:
            sys.exit(f"The runs differ: {digests}")
        print(
            f"{options.kills} kills, {in_saves} leaving an unfinished save, over {losses[0][-1][0]:,} steps: "
            f"the same weights and history. Jobs ended in {statistics.median(endings):.1f} s, at most "
            f"{max(endings):.1f} s."
        )


if __name__ == "__main__":
    main()
