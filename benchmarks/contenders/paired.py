"""The Trainer's speed as a share of the limit's. They take turns within one job, ten steps at a time."""

import statistics
import time

import hvdtrain
from benchmarks.contenders.ours import cluster, train
from benchmarks.workloads import compete

from benchmarks.contenders.local_step import local_step  # isort: skip  (after the import that calls init)

TURN, TURNS = 10, 15


class Turns(hvdtrain.Hook):
    def __init__(self, name: str) -> None:
        self._step, self._resumed = local_step(name, cluster.rank), 0.0
        self.shares: list[float] = []

    def after_step(self, run: hvdtrain.Run) -> None:
        if run.progress.step % TURN:
            return
        paused = time.perf_counter()
        for _ in range(TURN):
            self._step()
        limit = float(cluster.max(time.perf_counter() - paused))
        if self._resumed:
            self.shares.append(limit / (paused - self._resumed))
        self._resumed = time.perf_counter()


def measure(name: str) -> float:
    train(name, TURN * (TURNS + 1), turns := Turns(name))
    return statistics.median(turns.shares)


if __name__ == "__main__":
    compete(measure, cluster.rank)
