"""Long-lived ranks that call functions for the tests, since starting a job takes many seconds.

A test calls `pools.of(3).run(function, ...)`, and gets each rank's result. Requests and results are JSON
files, so that an idle rank sleeps and does not spin in MPI.
"""

import importlib
import itertools
import json
import os
import sys
import time
import traceback
from pathlib import Path

import pytest

from hvdtrain.cluster.simulated_gpu import simulates_gpu
from tests.helpers.jobs import ON_SIMULATED_GPU, Job, launcher, wait_until

_USUAL = (3, "mpirun")  # Three ranks share a batch unevenly, and show mistakes of order.


def _write(path, value):
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps(value, default=lambda path: {"path": os.fspath(path)}))
    draft.rename(path)


def _read(path):
    return json.loads(path.read_text(), object_hook=lambda found: _as_path(found) or found)


def _as_path(found):
    return Path(found["path"]) if found.keys() == {"path"} else None


class Pool:
    """A function that fails or hangs fails its own test. The next call gets new ranks."""

    def __init__(self, size, command, folders, **variables):
        self._size, self._command, self._folders, self._variables = size, command, folders, variables
        self._job = None

    def _start(self):
        self._folder = self._folders.mktemp("pool")
        self._numbers = itertools.count()
        command = [*self._command, sys.executable, "-m", "tests.helpers.pool", self._folder]
        self._job = Job(command, outlives_test=True, HOROVOD_TIMELINE="DYNAMIC", **self._variables)

    def run(self, function, *arguments, seconds=300, **keywords):
        """Returns each rank's result. What the ranks printed meanwhile is then in `output`."""
        if self._job is None:
            self._start()
        job, number = self._job, next(self._numbers)
        printed_before = len(job.output)
        request = [function.__module__, function.__name__, arguments, keywords]
        _write(self._folder / f"{number}.request", request)
        results = [self._folder / f"{number}.{rank}.result" for rank in range(self._size)]
        try:
            wait_until(
                lambda: all(map(Path.exists, results)) or job.process.poll() is not None,
                seconds,
                lambda: job.output[printed_before:],
            )
        finally:
            self.output = job.output[printed_before:]
            if not all(map(Path.exists, results)):
                self.close()
        if self._job is None:
            pytest.fail(f"{function.__name__} failed on {self._size} ranks:\n{self.output}", pytrace=False)
        return [_read(result) for result in results]

    def close(self):
        if self._job:
            self._job.kill()
        self._job = None


class Pools:
    """The usual pool lasts for all tests. Any other lasts until the end of the module that asked for it."""

    def __init__(self, folders):
        self._folders = folders
        self._pools = {}

    def of(self, size, kind="mpirun"):
        """The kind "gpu" is mpirun's, with a simulated GPU for each rank."""
        if (size, kind) not in self._pools:
            command = launcher(size, "mpirun" if kind == "gpu" else kind)
            variables = ON_SIMULATED_GPU if kind == "gpu" else {}
            self._pools[size, kind] = Pool(size, command, self._folders, **variables)
        return self._pools[size, kind]

    def close(self, keep_usual=False):
        for key, pool in self._pools.items():
            if not (keep_usual and key == _USUAL):
                pool.close()


def check_ops_if_simulating():
    if simulates_gpu():
        from tests.helpers.gpu_kernels import refuse_our_ops_without_gpu_kernel

        refuse_our_ops_without_gpu_kernel()


def _serve(folder):
    import hvdtrain

    rank = hvdtrain.init(threads=1).rank
    check_ops_if_simulating()
    for number in itertools.count():
        request = folder / f"{number}.request"
        while not request.exists():
            time.sleep(0.05)
        module, name, arguments, keywords = _read(request)
        try:
            found = getattr(importlib.import_module(module), name)(*arguments, **keywords)
            sys.stdout.flush()
            _write(folder / f"{number}.{rank}.result", found)
        except BaseException:
            traceback.print_exc()
            os._exit(1)


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
