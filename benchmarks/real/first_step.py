"""Seconds from the launch to the end of ResNet-50's first step, on 2 ranks: anew and on a resume."""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import print_table, with_spread
from benchmarks.real.referee import Contender
from benchmarks.real.workloads import write_data
from hvdtrain.cluster.placement import mpirun_command


def seconds_of_two_starts() -> list[float]:
    command = [*mpirun_command(2), sys.executable, "-m", "benchmarks.real.ours"]
    seconds = []
    with tempfile.TemporaryDirectory() as folder:
        write_data(Path(folder, "data.h5"), "resnet", 8)
        for _ in range(2):
            job = Contender(
                command, "resnet", {"data": f"{folder}/data.h5", "run_dir": f"{folder}/run"}, 2, 300
            )
            seconds.append(job.first_step_seconds)
            job.finish()
    return seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = [seconds_of_two_starts() for _ in range(parser.parse_args().rounds)]
    print_table(["new run", "resume"], [[*map(with_spread, zip(*rounds, strict=True))]])
