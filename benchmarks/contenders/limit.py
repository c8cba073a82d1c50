"""The limit: hvdtrain's compiled step on every rank, and nothing else."""

import hvdtrain
from benchmarks.workloads import compete, milliseconds_per_step

cluster = hvdtrain.init("mpi")

from benchmarks.contenders.local_step import local_step  # noqa: E402  (init configures TensorFlow)


def measure(name: str) -> float:
    step = local_step(name, cluster.rank)
    cluster.sum(0)  # All ranks start together, so that they compete for the machine as in a real job.
    return float(cluster.max(milliseconds_per_step(name, step)))


if __name__ == "__main__":
    compete(measure, cluster.rank)
