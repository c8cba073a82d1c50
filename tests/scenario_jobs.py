"""Running the scenarios in a few jobs, so that one that breaks fails its own tests and no others."""

import json
import sys
import traceback

import pytest

from tests import scenarios
from tests.jobs import Job, launcher

# (ranks, launcher) -> backend -> scenarios. The relays pass through the first four in this order.
JOBS = {
    (4, "mpirun"): {"horovod": "validation exact exact_relay moving", "mpi": "exact exact_relay"},
    (1, "in this process"): {"mpi": "validation order padded adamw exact exact_relay moving"},
    (3, "mpirun"): {
        "horovod": "validation order first_weights batchnorm delays adamw infinite early_stopping exact "
        "exact_relay moving compression straggler trained synchronized_layer masked_output",
        "mpi": "validation adamw infinite exact exact_relay compression batchnorm",
    },
    (2, "mpirun"): {
        "horovod": "validation dropout batchnorm padded exact exact_relay moving",
        "mpi": "validation exact",
    },
    (2, "gloo"): {"gloo": "validation exact"},
    (3, "gloo"): {"gloo": "adamw batchnorm compression trained"},
}
RELAYS = ("exact_relay", "moving")


def _scenarios_of(job):
    return [(backend, name) for backend, names in JOBS[job].items() for name in names.split()]


def places_of(scenario):
    """Each (ranks, backend) on which it runs."""
    return [(job[0], backend) for job in JOBS for backend, name in _scenarios_of(job) if name == scenario]


class ScenarioJobs:
    """A job runs when a test first asks for one of its findings."""

    def __init__(self, folder):
        self._folder = folder
        self._done = set()
        self._failures = {}

    def _file(self, ranks, backend, name):
        return self._folder / f"{ranks}-{backend}" / f"{name}.json"

    def _start(self, job, names):
        """Returns what it printed."""
        ranks, kind = job
        arguments = [self._folder, *(f"{backend}:{name}" for backend, name in names)]
        if ranks > 1:
            command = [*launcher(ranks, kind), sys.executable, "-m", "tests.scenarios", *arguments]
            timeline = {"HOROVOD_TIMELINE": "DYNAMIC"} if ("horovod", "straggler") in names else {}
            finished = Job(command, **timeline).wait(seconds=600)
            assert finished.process.returncode == 0 or not self._file(ranks, *names[-1]).exists(), (
                finished.output
            )
            return finished.output
        try:
            scenarios.main(*arguments)
        except Exception:
            return traceback.format_exc()

    def _run(self, job):
        if job in self._done:
            return
        self._done.add(job)
        if any(name in RELAYS for _, name in _scenarios_of(job)):
            for earlier in list(JOBS)[: list(JOBS).index(job)]:
                self._run(earlier)
        left = _scenarios_of(job)
        while left:
            output = self._start(job, left)
            left = [scenario for scenario in left if not self._file(job[0], *scenario).exists()]
            if left:  # The first of them ended the job. The rest get a new one.
                self._failures[job[0], *left.pop(0)] = output

    def findings(self, ranks, backend, name):
        """Each rank's."""
        (job,) = (job for job in JOBS if job[0] == ranks and backend in JOBS[job])
        self._run(job)
        if not self._file(ranks, backend, name).exists():
            output = self._failures.get((ranks, backend, name), "Its job did not end.")
            pytest.fail(
                f"The scenario {name} failed on {ranks} ranks with {backend}:\n{output}", pytrace=False
            )
        return json.loads(self._file(ranks, backend, name).read_text())
