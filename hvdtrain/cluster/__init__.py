"""The ranks of a job: start-up, collectives and liveness. Only this package imports Horovod and mpi4py."""
