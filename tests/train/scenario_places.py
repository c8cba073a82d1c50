"""On which ranks and backends each scenario runs."""

from tests.train import scenarios

# (ranks, launcher) -> backend -> scenarios. The relays pass through the first four in this order.
PLACES = {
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
    return [(backend, name) for backend, names in PLACES[job].items() for name in names.split()]


def places_of(scenario):
    """Each (ranks, backend) on which it runs."""
    return [(job[0], backend) for job in PLACES for backend, name in _scenarios_of(job) if name == scenario]


class Findings:
    """A scenario runs when a test first asks for what it finds."""

    def __init__(self, folder, pools):
        self._folder, self._pools = folder, pools
        self._found = {}

    def of(self, ranks, backend, name):
        """Returns each rank's."""
        if (ranks, backend, name) in self._found:
            return self._found[ranks, backend, name]
        if name in RELAYS:
            for earlier in places_of(name)[: places_of(name).index((ranks, backend))]:
                self.of(*earlier, name)
        if ranks == 1:
            found = [scenarios.findings(self._folder, backend, name)]
        else:
            pool = self._pools.of(ranks, "gloo" if backend == "gloo" else "mpirun")
            found = pool.run(scenarios.findings, self._folder, backend, name)
        return self._found.setdefault((ranks, backend, name), found)
