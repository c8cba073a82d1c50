"""Kill a random rank under `hvdtrain launch`, again and again. The run must keep an unbroken one's bits."""

import argparse
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks import readers
from hvdtrain.runs.checkpoints.checkpoint import Checkpoint
from hvdtrain.runs.checkpoints.store import Store
from hvdtrain.runs.folder import RunFolder
from hvdtrain.runs.incidents import Incidents

CONFIG = """
model: cosmoflow
model_args: {filters: [4], pooled: 1, stride_at: null, dense: [512], dropout: 0.2}
data: {train: data, valid_fraction: 0.1}
batch_size: 12
micro_batch_size: 2
exact: true
steps: 1000000
log_every: 1
"""
HANG_SECONDS = 180
SHARE_IN_START_UP = 0.1


def launch(ranks: int, folder: Path, *overrides: str) -> psutil.Popen:
    command = [
        sys.executable,
        "-m",
        "hvdtrain",
        "launch",
        "config.yaml",
        *overrides,
        "-np",
        str(ranks),
        "--retries=20",
    ]
    with (folder / "launch.log").open("a") as log:
        return psutil.Popen(command, cwd=folder, stdout=log, stderr=subprocess.STDOUT)


def ranks_of(job: psutil.Popen) -> set[psutil.Process]:
    found = set()
    for process in job.children(recursive=True):
        with suppress(psutil.Error):
            if process.cmdline()[1:4] == ["-m", "hvdtrain", "train"]:
                found.add(process)
    return found


def wait_until(condition: Callable[[], object], job: psutil.Popen, log: Path) -> None:
    deadline = time.monotonic() + HANG_SECONDS
    while not condition():
        if job.poll() is not None or time.monotonic() > deadline:
            job.terminate()
            sys.exit(f"The run hung or ended (status {job.poll()}):\n{log.read_text()[-3000:]}")
        time.sleep(0.05)


def has_stepped_since(moment: float, run: RunFolder) -> bool:
    row = next(run.metrics.newest_first(), None) if run.has_rows() else None
    return row is not None and row["time"] > moment and run.history()[-1].time > moment


def kill_all_along(kills: int, ranks: int, run: RunFolder) -> list[float]:
    """Returns the time of the start, and of each kill."""
    rng, log = random.Random(0), run.path.with_name("launch.log")
    moments = [time.time()]
    job = launch(ranks, run.path.parent, f"run_dir={run.path}")
    seen: set[psutil.Process] = set()
    for kill in range(kills):
        wait_until(lambda: len(ranks_of(job) - seen) == ranks, job, log)
        victims = sorted(ranks_of(job) - seen, key=lambda process: process.pid)
        seen.update(victims)
        is_in_start_up = kill > 0 and rng.random() < SHARE_IN_START_UP
        if not is_in_start_up:
            wait_until(lambda: has_stepped_since(moments[-1], run), job, log)
        time.sleep(rng.uniform(0.5, 4) if is_in_start_up else rng.uniform(0, 1))
        moments.append(time.time())
        rng.choice(victims).kill()
        print(f"kill {kill + 1}{', in start-up' if is_in_start_up else ''}", file=sys.stderr, flush=True)
    wait_until(lambda: has_stepped_since(moments[-1], run), job, log)
    job.terminate()
    job.wait(HANG_SECONDS)
    return moments


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--ranks", type=int, default=2)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        readers.write_files(folder / "data", 5, 47, (8, 8, 8, 1), "uint16")
        (folder / "config.yaml").write_text(CONFIG)
        broken, unbroken = RunFolder(folder / "broken"), RunFolder(folder / "unbroken")
        moments = kill_all_along(options.kills, options.ranks, broken)
        store = Store(broken.checkpoints)
        steps = max(Checkpoint.verified(store.folder(step)).step for step in store.steps())
        started = time.time()
        launch(options.ranks, folder, f"run_dir={unbroken.path}", f"stop.step={steps}").wait(3600)
        start_up = next(iter(unbroken.metrics))["time"] - started

        outcomes = [
            (
                (run.result() or {})["weights_sha256"],
                [(row["step"], row.get("train_loss"), row.get("valid_loss")) for row in run.metrics],
            )
            for run in (broken, unbroken)
        ]
        if outcomes[0] != outcomes[1]:
            sys.exit("The runs differ.")
        record = Incidents.read(broken.path)
        if len(record.incidents) != options.kills:
            sys.exit(f"{len(record.incidents)} incidents are recorded for {options.kills} kills.")
        resumed = [
            (incident, moment)
            for incident, moment in zip(record.incidents, moments[1:], strict=True)
            if incident.seconds_to_next_step
        ]
        # `step` is the last that was complete. The one after it was under way, and is lost in any case.
        undone = max((incident.step or 0) - (incident.resumed_step or 0) for incident, _ in resumed)
        waits = [
            incident.time - moment + (incident.seconds_to_next_step or 0) for incident, moment in resumed
        ]
        print(
            f"{options.kills} kills over {steps:,} steps: the same weights and history, and at most {undone} "
            f"complete steps undone. From a kill to the next step: {statistics.median(waits):.1f} s, at most "
            f"{max(waits):.1f} s. A first start takes {start_up:.1f} s."
        )


if __name__ == "__main__":
    main()
