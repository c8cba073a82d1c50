"""`hvdtrain.fit` against `Trainer` on 2 ranks, and against Keras's own `fit` in one process."""

import argparse
import statistics
from collections.abc import Sequence
from functools import partial
from typing import Any

from benchmarks.harness import in_turns, print_table, run_program, with_spread
from benchmarks.workloads import WORKLOADS
from hvdtrain.cluster.placement import mpirun_command


def _row(label: str, ours: Sequence[Any], way: str, theirs: Sequence[Any], their_way: str) -> list[str]:
    """Our speed over theirs, round by round."""
    rounds = list(zip(ours, theirs, strict=True))
    ratios = [[other[model][their_way] / own[model][way] for own, other in rounds] for model in ours[0]]
    return [
        label,
        *map(with_spread, ratios),
        f"{statistics.geometric_mean(map(statistics.median, ratios)):.2f}",
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--models", nargs="+", default=list(WORKLOADS), choices=list(WORKLOADS))
    options = parser.parse_args()
    job = partial(run_program, module="benchmarks.contenders.fits", arguments=options.models)
    contenders = {
        "2 ranks": partial(job, mpirun_command(2), ways=["trainer", "arrays"], turns=2),
        "ours": partial(job, [], ways=["arrays", "dataset"]),
        "keras": partial(job, [], ways=["arrays", "dataset"], keras=True),
    }
    found = in_turns(contenders, options.rounds)
    rows = [
        _row("over `Trainer`, 2 ranks, arrays", found["2 ranks"], "arrays", found["2 ranks"], "trainer"),
        _row("over `model.fit`, one process, arrays", found["ours"], "arrays", found["keras"], "arrays"),
        _row("over `model.fit`, one process, `tf.data`", found["ours"], "dataset", found["keras"], "dataset"),
    ]
    print_table(["The speed of `fit`", *options.models, "geometric mean"], rows)
