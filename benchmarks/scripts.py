"""What a plain Keras script gains and pays on several ranks: its reading, its memory and its short fits."""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.harness import ROOT, in_turns, print_table, with_spread
from benchmarks.two_hosts import two_hosts
from hvdtrain.cluster.placement import mpirun_command

KINDS = {"samples": "`map` on samples", "batches": "`map` on batches", "PyDataset": "`PyDataset`"}
ONE_CORE = ["taskset", "-c", "0"]


def run_script(launcher: Sequence[str], name: str, *arguments: str, is_plain: bool = False) -> Any:
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, "output.json")
        runner = [] if is_plain else ["-m", "hvdtrain", f"run_dir={scratch}/run"]
        script = [f"benchmarks/user_scripts/{name}.py", str(output), *arguments]
        command = [*launcher, sys.executable, *runner, *script]
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=1200)
        if not output.exists():
            sys.exit(f"{name} failed:\n{done.stderr[-4000:]}")
        return json.loads(output.read_text())


def write_images(folder: Path, count: int) -> None:
    rng = np.random.default_rng(0)
    for number in range(count):
        path = folder / str(number % 2) / f"{number}.jpg"
        path.parent.mkdir(exist_ok=True)
        Image.fromarray(rng.integers(255, size=(150, 200, 3), dtype=np.uint8)).resize((800, 600)).save(path)


def _ratios(tops: Sequence[float], bottoms: Sequence[float]) -> str:
    return with_spread([top / bottom for top, bottom in zip(tops, bottoms, strict=True)])


def reading(kind: str, folder: str, rounds: int) -> list[str]:
    def job(launcher: Sequence[str], is_plain: bool = False) -> Any:
        return run_script(launcher, "images", kind, folder, is_plain=is_plain)

    contenders = {
        "plain": partial(job, ONE_CORE, is_plain=True),
        "1 rank": partial(job, ONE_CORE),
        "2 ranks": partial(job, mpirun_command(2)),
    }
    found = in_turns(contenders, rounds)
    plain, one, two = ([own["seconds"] for own in results] for results in found.values())
    shares = [found["2 ranks"][0], *(job(mpirun_command(ranks)) for ranks in (4, 8))]
    with two_hosts() as hosts:
        sent = job(hosts.mpirun(1, 1))["sent"]
    most = [f"{own['largest share'] * ranks:.2f}" for own, ranks in zip(shares, (2, 4, 8), strict=True)]
    return [KINDS[kind], _ratios(plain, one), _ratios(one, two), ", ".join(most), f"{sent:,.0f}"]


def many_fits(kind: str, count: int, rounds: int) -> str:
    contenders = {
        "ours": partial(run_script, mpirun_command(2), "many_fits", kind, str(count)),
        "plain": partial(run_script, [], "many_fits", kind, str(count), is_plain=True),
    }
    return _ratios(*in_turns(contenders, rounds).values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parts = ["reading", "memory", "fits"]
    parser.add_argument("--only", nargs="+", default=parts, choices=parts)
    options = parser.parse_args()
    if "reading" in options.only:
        with tempfile.TemporaryDirectory() as images:
            write_images(Path(images), 1024)
            header = ["Pipeline", "1 rank over plain Python", "2 ranks over 1", "Most bytes, times the ranks"]
            rows = [reading(kind, images, options.rounds) for kind in KINDS]
            print_table([*header, "Bytes that rank 0's host sends for an image"], rows)
    if "memory" in options.only:
        print(f"4 ranks hold {run_script(mpirun_command(4), 'large_arrays'):.2f} copies of 2 GB of arrays.\n")
    if "fits" in options.only:
        cases = [("new", 30), ("same", 30), ("same", 1000)]
        rows = [
            [f"{count} fits, {kind} model", many_fits(kind, count, options.rounds)] for kind, count in cases
        ]
        print_table(["Script", "Time on 2 ranks over plain Python's"], rows)
