"""Sample order, readers and prefetching. Knows nothing of MPI."""
