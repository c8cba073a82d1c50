"""The time and memory that a `metrics.jsonl` of a million rows adds to `status`, a resume and `report`."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import ROOT, print_table
from hvdtrain.runs.folder import RunFolder
from hvdtrain.runs.report.tensorboard import TensorBoard
from hvdtrain.runs.reporter import RunInfo

ROWS = 1_000_000
STEPS = 20


def start_reporters(run_dir: Path) -> None:
    """All that a resume does with the history, without TensorFlow's start, which would drown it."""
    folder = RunFolder(run_dir)
    step = next(folder.metrics.newest_first())["step"] - 2
    folder.metrics.rewind(step)
    TensorBoard().start(RunInfo(run_dir, folder.config(), step, ROWS, 1, 1, "single", ""))


def measure(*arguments: str | Path) -> str:
    """A Python process's seconds, its CPU seconds and its peak megabytes."""
    start = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", *map(str, arguments)], cwd=ROOT, stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{arguments} failed.")
    seconds = time.perf_counter() - start
    return f"{seconds:.1f} s ({usage.ru_utime + usage.ru_stime:.1f} s of CPU), {usage.ru_maxrss >> 10} MB"


def train_briefly(run_dir: Path) -> None:
    settings = [
        "model=pinn",
        "model_args={layers: 1, points: 1024}",
        "batch_size=16",
        f"steps={STEPS}",
        "log_every=1",
        f"run_dir={run_dir}",
    ]
    config = run_dir.with_name("empty.yaml")
    config.write_text("verbosity: quiet\n")
    measure("hvdtrain", config, *settings)


def lengthen(folder: RunFolder) -> None:
    """With training rows alone, so that a search for the last validation never ends early."""
    template = next(row for row in folder.metrics if "lr" in row)
    board = TensorBoard()
    folder.metrics_file.unlink()
    shutil.rmtree(folder.tensorboard)
    board.start(RunInfo(folder.path, folder.config(), 0, ROWS, 1, 1, "single", ""))
    with folder.metrics_file.open("w") as file:
        for step in range(1, ROWS + 1):
            row = template | {"step": step, "train_loss": step**-0.5, "time": template["time"] + step}
            file.write(json.dumps(row) + "\n")
            board.row(row)
    board.finish({})


def measure_commands(folder: RunFolder) -> dict[str, str]:
    found = {
        "`status`": measure("hvdtrain", "status", folder.path),
        "`report`": measure("hvdtrain", "report", folder.path),
        "a resume's work on the history": measure("benchmarks.long_history", folder.path),
    }
    shutil.rmtree(folder.tensorboard)
    found["the same, with `tensorboard/` deleted"] = measure("benchmarks.long_history", folder.path)
    return found


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = RunFolder(Path(scratch, "run"))
        train_briefly(folder.path)
        short = measure_commands(folder)
        lengthen(folder)
        print(f"metrics.jsonl has {folder.metrics_file.stat().st_size >> 20} MB.\n")
        long = measure_commands(folder)
    rows = [[name, short[name], long[name]] for name in short]
    print_table(["", f"{STEPS} rows", f"{ROWS:,} rows"], rows)


if __name__ == "__main__":
    if sys.argv[1:]:
        start_reporters(Path(sys.argv[1]))
    else:
        main()
