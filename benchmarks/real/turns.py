"""A contender's side of the benchmark. It stays alive between its turns, so that rounds can be many."""

import json
import os
import socket
import sys
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.real.workloads import WORKLOADS

NAME, REFEREE = sys.argv[1:3]
SETTINGS = json.loads(sys.argv[3])
BATCH = WORKLOADS[NAME].batch_per_rank
RANK = int(os.environ.get("OMPI_COMM_WORLD_RANK", 0))
RANKS = int(os.environ.get("OMPI_COMM_WORLD_SIZE", 1))


def peak_megabytes() -> float:
    """getrusage would count the peak of the process that started this one."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) * 1024 / 1e6


class Turns:
    """Every rank reports after its first step and after each turn, and then waits for its next turn."""

    def __init__(self, scale: float = 1) -> None:
        """`scale` multiplies the times that it reports."""
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(REFEREE)
        self._referee = connection.makefile("rw")
        self._scale = scale
        self._steps = self._left = 1
        self._began = time.perf_counter()

    def after_step(self) -> bool:
        """Returns whether to go on."""
        self._left -= 1
        if self._left:
            return True
        milliseconds = (time.perf_counter() - self._began) * 1000 / self._steps * self._scale
        report = {"pid": os.getpid(), "milliseconds": milliseconds, "megabytes": peak_megabytes()}
        print(json.dumps(report), file=self._referee, flush=True)
        self._steps = self._left = int(self._referee.readline() or 0)
        self._began = time.perf_counter()
        return self._steps > 0


def take_turns(step: Callable[[], object]) -> None:
    turns = Turns()
    step()
    while turns.after_step():
        step()
