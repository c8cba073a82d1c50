"""Start-up, collectives and the watchdog. The only importer of Horovod and mpi4py."""
