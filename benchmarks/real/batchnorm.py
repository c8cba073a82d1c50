"""What BatchNorm over the whole batch costs on a rate-limited link between two hosts. Needs root."""

import argparse
import statistics
import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

from benchmarks.harness import print_table, with_spread
from benchmarks.real.referee import Contender
from benchmarks.real.workloads import write_data
from benchmarks.two_hosts import two_hosts

MEGABITS = (10_000, 1000)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=("resnet", "unet"), default="resnet")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    times: dict[tuple[int, bool], list[float]] = defaultdict(list)
    with ExitStack() as cleanup:
        hosts = cleanup.enter_context(two_hosts())
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        write_data(folder / "data.h5", options.model, 2 * (options.rounds * len(MEGABITS) + 3))
        command = [*hosts.mpirun(1, 1), sys.executable, "-m", "benchmarks.real.ours"]
        running = {}
        for is_whole in (True, False):
            places = {"data": str(folder / "data.h5"), "run_dir": str(folder / str(is_whole))}
            settings = places | {"threads": 1, "sync_batchnorm": is_whole}
            running[is_whole] = Contender(command, options.model, settings, 2, patience=300)
            cleanup.callback(running[is_whole].kill)
            running[is_whole].turn(1)
        for number in range(options.rounds):
            for megabits in MEGABITS:
                hosts.limit_rate(megabits)
                for is_whole in list(running)[:: -1 if number % 2 else 1]:
                    times[megabits, is_whole].append(running[is_whole].turn(1))
    rows = []
    for megabits in MEGABITS:
        whole, own = times[megabits, True], times[megabits, False]
        ratio = statistics.median(whole) / statistics.median(own)
        rows.append([f"{megabits:,} Mbit/s", with_spread(whole), with_spread(own), f"{ratio:.2f}"])
    print_table(["ms per step", "default", "sync_batchnorm: false", "ratio"], rows)


if __name__ == "__main__":
    main()
