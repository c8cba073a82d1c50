"""Milliseconds per step of hvdtrain, its peers and the limit, on four models."""

import argparse
import os
import statistics
import subprocess
import sys
from functools import partial
from typing import Any

from benchmarks.harness import in_turns, print_table, run_program, with_spread
from benchmarks.workloads import WORKLOADS
from hvdtrain.cluster.placement import mpirun_command

CONTENDERS: dict[str, tuple[str, dict[str, Any]]] = {
    "horovod": ("ours", {"backend": "horovod"}),
    "mpi": ("ours", {"backend": "mpi"}),
    "textbook": ("textbook", {}),
    "mirrored": ("mirrored", {}),
    "ddp": ("ddp", {}),
    "limit": ("limit", {}),
    "horovod-exact": ("ours", {"backend": "horovod", "exact": True}),
    "mpi-exact": ("ours", {"backend": "mpi", "exact": True}),
    "bfloat16": ("ours", {"backend": "mpi", "precision": "mixed_bfloat16"}),
}
GROUPS = {"best peer": ("textbook", "mirrored", "ddp"), "faster backend": ("horovod", "mpi")}
RATIOS = (
    ("horovod", "textbook"),
    ("horovod", "best peer"),
    ("faster backend", "best peer"),
    ("faster backend", "limit"),
    ("horovod-exact", "horovod"),
    ("mpi-exact", "mpi"),
    ("bfloat16", "mpi"),
)


def print_ratios(medians: dict[str, list[float]], models: list[str]) -> None:
    for group, members in GROUPS.items():
        if present := [medians[name] for name in members if name in medians]:
            medians[group] = [min(times) for times in zip(*present, strict=True)]
    rows = []
    for one, other in RATIOS:
        if one in medians and other in medians:
            ratios = [theirs / ours for ours, theirs in zip(medians[one], medians[other], strict=True)]
            ratios.append(statistics.geometric_mean(ratios))
            rows.append([f"{one} / {other}", *(f"{ratio:.2f}" for ratio in ratios)])
    print_table(["speed", *models, "geometric mean"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS)[:-1])
    parser.add_argument("--torch-python", default=sys.executable, help="a Python that has PyTorch")
    options = parser.parse_args()
    has_torch = [options.torch_python, "-c", "import torch"]
    if "ddp" in options.only and subprocess.run(has_torch, capture_output=True).returncode:
        print("Leaving out PyTorch DDP: pip install torch, or give --torch-python.", file=sys.stderr)
        options.only.remove("ddp")
    # hvdtrain switches oneDNN on. TensorFlow does so itself only on some processors, so help its peers too.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    programs = {
        name: partial(
            run_program,
            mpirun_command(options.ranks),
            f"benchmarks.contenders.{CONTENDERS[name][0]}",
            options.models,
            options.torch_python if name == "ddp" else sys.executable,
            **CONTENDERS[name][1],
        )
        for name in options.only
    }
    times = {
        name: [[found[model] for found in rounds] for model in options.models]
        for name, rounds in in_turns(programs, options.rounds).items()
    }
    print_table(["ms per step", *options.models], ([name, *map(with_spread, times[name])] for name in times))
    print_ratios({name: [*map(statistics.median, times[name])] for name in times}, options.models)


if __name__ == "__main__":
    main()
