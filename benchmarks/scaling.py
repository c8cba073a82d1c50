"""Steps on 2 to 8 ranks, the work of rank 0 in each, and steps across a rate-limited link (as root)."""

import argparse
import os
from functools import partial

from benchmarks.harness import in_turns, print_table, run_program, with_spread
from benchmarks.two_hosts import two_hosts
from hvdtrain.core.launcher import mpirun_command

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


def by_link(rounds: int) -> None:
    ways = {
        "horovod": ("horovod", None),
        "mpi": ("mpi", None),
        "mpi, bfloat16 on the wire": ("mpi", "bfloat16"),
    }
    rows = []
    with two_hosts() as hosts:
        jobs = {
            name: partial(
                run_program,
                hosts.mpirun(1, 1),
                OURS,
                ["transformer"],
                backend=backend,
                compression=compression,
            )
            for name, (backend, compression) in ways.items()
        }
        for megabits in (10_000, 1000, 250):
            hosts.limit_rate(megabits)
            times = (
                [found["transformer"] for found in results] for results in in_turns(jobs, rounds).values()
            )
            rows.append([f"{megabits:,} Mbit/s", *map(with_spread, times)])
    print_table(["transformer on two hosts, ms per step", *ways], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    by_ranks(options.rounds)
    by_link(options.rounds) if os.geteuid() == 0 else print("Two hosts need root, for network namespaces.")
