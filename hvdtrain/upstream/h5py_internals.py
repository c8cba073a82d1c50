"""What hvdtrain uses of h5py beyond its documented API. tests/test_hdf5.py has the contract."""

from typing import Any

import h5py


def library_lock() -> Any:
    """The re-entrant lock that h5py holds around its calls into HDF5."""
    return h5py._objects.phil


def read_stored_chunk(dataset: h5py.Dataset, corner: tuple[int, ...]) -> tuple[int, bytes]:
    """A bit for each filter that the chunk skipped, and its bytes as they are in the file."""
    with library_lock():  # h5py omits its lock here, and HDF5 crashes when two threads are in it.
        return dataset.id.read_direct_chunk(corner)
