"""Steps on 2 to 8 ranks, the work of rank 0 in each, and steps across a rate-limited link (as root)."""

import argparse
import os
import statistics
from functools import partial

from benchmarks.cost_model import CostModel
from benchmarks.harness import in_turns, print_table, run_program, with_spread
from benchmarks.two_hosts import two_hosts
from hvdtrain.system.launcher import mpirun_command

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
    times: dict[int, dict[str, list[float]]] = {}
    with two_hosts() as hosts:
        latencies = {
            backend: run_program(hosts.mpirun(1, 1), "benchmarks.cost_model", [backend])
            for backend in ("horovod", "mpi")
        }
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
            times[megabits] = {
                name: [found["transformer"] for found in results]
                for name, results in in_turns(jobs, rounds).items()
            }
    rows = ([f"{megabits:,} Mbit/s", *map(with_spread, found.values())] for megabits, found in times.items())
    print_table(["transformer on two hosts, ms per step", *ways], rows)
    for backend, latency in latencies.items():
        medians = {megabits: statistics.median(found[backend]) for megabits, found in times.items()}
        print_projection(backend, CostModel.fitted(medians, latency))


def print_projection(backend: str, model: CostModel) -> None:
    counts = (64, 256, 1024)
    print(f"{backend}: own {model.own:.1f} ms, latency {model.latency:.3f} ms, wire {model.wire:.2f}")
    rows = (
        [f"{megabits:,} Mbit/s", *(f"{model.step(ranks, megabits):.1f}" for ranks in counts)]
        for megabits in (100_000, 10_000, 1000)
    )
    print_table(["projected ms per step, on ranks", *map(str, counts)], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    by_ranks(options.rounds)
    by_link(options.rounds) if os.geteuid() == 0 else print("Two hosts need root, for network namespaces.")
