"""Steps on 2 to 8 ranks, and the work of rank 0 in each."""

import argparse
from functools import partial

from benchmarks.harness import in_turns, print_table, run_program, with_spread
from hvdtrain.cluster.placement import mpirun_command

OURS = "benchmarks.contenders.ours"


def by_ranks(rounds: int) -> None:
    counts, rows = (2, 3, 4, 6, 8), []
    for backend in ("horovod", "mpi"):
        jobs = {
            str(ranks): partial(run_program, mpirun_command(ranks), OURS, ["mlp"], backend=backend)
            for ranks in counts
        }
        times = ([found["mlp"] for found in results] for results in in_turns(jobs, rounds).values())
        rows.append([f"MLP, {backend}: ms per step", *map(with_spread, times)])
    calls = (
        run_program(mpirun_command(ranks), OURS, ["mlp"], backend="horovod", count_calls=True)
        for ranks in counts
    )
    rows.append(["function calls per step on rank 0", *(f"{found['mlp']:.0f}" for found in calls)])
    print_table(["ranks", *map(str, counts)], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    by_ranks(parser.parse_args().rounds)
