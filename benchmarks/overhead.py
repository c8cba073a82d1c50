"""The share of the limit that each backend reaches, and what `exact` costs, free of the machine's drift."""

import argparse
import statistics
from functools import partial

from benchmarks.harness import in_turns, print_table, run_program, with_spread
from benchmarks.speed import CONTENDERS
from hvdtrain.cluster.placement import mpirun_command

MODELS = ("cnn", "cnn3d", "transformer")

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    job, rows = partial(run_program, mpirun_command(2), "benchmarks.contenders.paired", MODELS), []
    jobs = {
        name: partial(job, **CONTENDERS[name][1]) for name in ("horovod", "mpi", "horovod-exact", "mpi-exact")
    }
    for name, rounds in in_turns(jobs, parser.parse_args().rounds).items():
        shares = [[found[model] for found in rounds] for model in MODELS]
        mean = statistics.geometric_mean(map(statistics.median, shares))
        rows.append([name, *map(with_spread, shares), f"{mean:.2f}"])
    print_table(["speed / the limit's", *MODELS, "geometric mean"], rows)
