"""The training time that one checkpoint costs, for 100 MB of weights and their Adam state."""

import json
import statistics
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np

import hvdtrain
from benchmarks.harness import in_turns, print_table, run_program, with_spread
from hvdtrain.system.launcher import mpirun_command

EVERY, SAVES = 20, 3


def measure(output: Path, background: bool) -> None:
    cluster, times, blocked = hvdtrain.init(threads=1), [], []
    import keras

    class Stopwatch(hvdtrain.Hook):
        def after_step(self, run: hvdtrain.Run) -> None:
            times.append(time.perf_counter())
            blocked.append(run.step.clock.seconds["checkpoint"])

    model = keras.Sequential([keras.Input((5120,)), keras.layers.Dense(5120)])
    x, steps = np.ones((cluster.size * 200, 5120), np.float32), EVERY * (SAVES + 1)
    settings = {"loss": "mse", "batch_size": cluster.size, "steps": steps, "hooks": [Stopwatch()]}
    checkpoint = {"every": EVERY, "background": background}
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
        kinds = {
            kind: partial(run_program, mpirun_command(ranks), "benchmarks.saving", [kind])
            for kind in ("synchronous", "background")
        }
        found = in_turns(kinds, 3)
        for index, name in enumerate(("blocked", "with the next step's delay", "with the next nine's")):
            slow, fast = ([pair[index] for pair in found[kind]] for kind in kinds)
            ratio = statistics.median(fast) / statistics.median(slow)
            rows.append([str(ranks), name, with_spread(slow), with_spread(fast), f"{ratio:.2f}"])
    print_table(["ranks", "ms per save", "synchronous", "background", "ratio"], rows)


if __name__ == "__main__":
    measure(Path(sys.argv[1]), sys.argv[2] == "background") if sys.argv[1:] else main()
