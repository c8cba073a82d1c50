"""The training time that one checkpoint costs, for 100 MB of weights and their Adam state."""

import json
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np

import hvdtrain
from benchmarks.harness import in_turns, print_table, run_program, with_spread
from hvdtrain.cluster.placement import mpirun_command

EVERY, SAVES = 20, 3
WAYS: dict[str, dict[str, object]] = {
    "synchronous": {"background": False},
    "default": {},
    "copied": {"copy_up_to": "1GB"},
}


def measure(output: Path, way: str) -> None:
    cluster, times, blocked = hvdtrain.init(threads=1), [], []
    import keras

    class Stopwatch(hvdtrain.Hook):
        def after_step(self, run: hvdtrain.Run) -> None:
            times.append(time.perf_counter())
            blocked.append(run.step.clock.seconds["checkpoint"])

    model = keras.Sequential([keras.Input((5120,)), keras.layers.Dense(5120)])
    x, steps = np.ones((cluster.size * 200, 5120), np.float32), EVERY * (SAVES + 1)
    settings = {"loss": "mse", "batch_size": cluster.size, "steps": steps, "hooks": [Stopwatch()]}
    checkpoint = {"every": EVERY, **WAYS[way]}
    hvdtrain.Trainer(model, (x, x), run_dir=output.parent / "run", checkpoint=checkpoint, **settings).train()
    durations = np.diff(times, prepend=np.nan)[EVERY - 1 : -1].reshape(SAVES, EVERY)  # A row for each save.
    excess = durations - np.median(durations[:, EVERY // 2 :])
    # The step after a save copies what it writes to. Later ones share the cores with the writer.
    seconds = (blocked[-1], excess[:, :2].sum(), excess[:, : EVERY // 2].sum())
    if cluster.rank == 0:
        output.write_text(json.dumps([total * 1000 / SAVES for total in seconds]))


def main() -> None:
    rows = []
    for ranks in (1, 2):
        ways = {way: partial(run_program, mpirun_command(ranks), "benchmarks.saving", [way]) for way in WAYS}
        found = in_turns(ways, 3)
        for index, name in enumerate(("blocked", "with the next step's delay", "with the next nine's")):
            cells = [with_spread([times[index] for times in found[way]]) for way in WAYS]
            rows.append([str(ranks), name, *cells])
    print_table(["ranks", "ms per save", *WAYS], rows)


if __name__ == "__main__":
    measure(Path(sys.argv[1]), sys.argv[2]) if sys.argv[1:] else main()
