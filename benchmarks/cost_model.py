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
    def fitted(cls, apart: Mapping[int, float], overlapped: Mapping[int, float], latency: float) -> Self:
        """To the steps without and with overlap, by the link's megabits per second."""
        bare = [1000 * GRADIENT_MEGABITS / megabits for megabits in apart]
        wire, rest = statistics.linear_regression(bare, list(apart.values()))
        slowest = min(apart)
        return cls(rest - latency, latency, wire, apart[slowest] - overlapped[slowest])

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
