"""A step's time on many ranks, projected from two hosts. As a program: the time of a tiny reduction."""

import json
import math
import statistics
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, Self

import hvdtrain
from hvdtrain.cluster.cluster import Cluster

GRADIENT_MEGABITS = 23_244_800 * 32 / 1e6  # The GPT's.


class CostModel(NamedTuple):
    """In milliseconds."""

    own: float  # A rank's work, which no link speeds up.
    latency: float  # For each doubling of the ranks.
    wire: float  # The time on the link, over that of the gradients' bare bits.
    hidden: float  # The most of that time which passes during the backward pass.

    @classmethod
    def fitted(cls, steps: Mapping[int, float], latency: float) -> Self:
        """To overlapped steps, by megabits per second. The two slowest links must outlast the pass."""
        on_fastest = steps[max(steps)]
        slowest = sorted(steps)[:2]
        bare = [1000 * GRADIENT_MEGABITS / megabits for megabits in slowest]
        added = [steps[megabits] - on_fastest for megabits in slowest]
        # Noise can give a slope below 1, but no link is faster than its rate.
        wire = max(statistics.linear_regression(bare, added).slope, 1.0)
        hidden = wire * statistics.mean(bare) - statistics.mean(added)
        return cls(on_fastest - latency, latency, wire, hidden)

    def step(self, ranks: int, megabits: int) -> float:
        bare = 2 * (ranks - 1) / ranks * 1000 * GRADIENT_MEGABITS / megabits
        return self.own + self.latency * math.log2(ranks) + max(self.wire * bare - self.hidden, 0)


def tiny_reduction_milliseconds(cluster: Cluster) -> float:
    import tensorflow as tf

    vector, taken = tf.ones(4), []
    for _ in range(1000):
        start = time.perf_counter()
        cluster.backend.sum_gradients(vector)
        taken.append(time.perf_counter() - start)
    return float(cluster.max(1000 * statistics.median(taken)))


if __name__ == "__main__":
    cluster = hvdtrain.init(sys.argv[2])
    milliseconds = tiny_reduction_milliseconds(cluster)
    if cluster.rank == 0:
        Path(sys.argv[1]).write_text(json.dumps(milliseconds))
