"""A real allreduce through the backend named on the command line. `hvdtrain doctor` runs it on two ranks."""

import sys

import numpy as np

from hvdtrain.cluster.startup import connect
from hvdtrain.errors import RunError


def allreduce_works(backend: str) -> str:
    cluster = connect(backend)
    import tensorflow as tf

    total = np.asarray(cluster.backend.sum_gradients(tf.fill([1000], cluster.rank + 1.0)))
    if not (total == cluster.size * (cluster.size + 1) / 2).all():
        raise RunError(f"the allreduce on {cluster.size} ranks gave a wrong sum, {total[0]}")
    return f"allreduce on {cluster.size} ranks of {', '.join(sorted(set(cluster.hosts)))}"


def mpi_library() -> str:
    import mpi4py

    mpi4py.rc.initialize = False
    from mpi4py import MPI

    return MPI.Get_library_version().replace("\n", ",").split(",")[0].strip("\0")


if __name__ == "__main__":
    outcome = allreduce_works(sys.argv[1])
    if connect(None).rank == 0:
        print(outcome)
