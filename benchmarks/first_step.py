"""Seconds from the launcher's start to the end of the first step, on 2 ranks."""

import argparse
import time
from functools import partial

from benchmarks.harness import in_turns, print_table, run_program, with_spread
from benchmarks.speed import CONTENDERS
from hvdtrain.system.launcher import mpirun_command

MODELS = ("cnn", "transformer")


def seconds(contender: str, model: str) -> float:
    program, settings = CONTENDERS[contender]
    start, module = time.time(), f"benchmarks.contenders.{program}"
    return run_program(mpirun_command(2), module, [model], first_step=True, **settings)[model] - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds, names, rows = parser.parse_args().rounds, ("horovod", "mpi", "textbook", "mirrored"), []
    for model in MODELS:
        found = in_turns({name: partial(seconds, name, model) for name in names}, rounds)
        rows.append([model, *map(with_spread, found.values())])
    print_table(["seconds to the first step", *names], rows)
