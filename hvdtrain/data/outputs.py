"""Writing predictions, piece by piece, to HDF5, .npy or CSV."""

import csv
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from hvdtrain.data.source import Field, Rows
from hvdtrain.errors import InputError
from hvdtrain.system.files import inert_cell, replacing


def _to_hdf5(path: Path, pieces: Iterable[Rows], fields: Mapping[str, Field], count: int) -> None:
    import h5py

    with h5py.File(path, "w", locking=False) as file:
        datasets = {
            name: file.create_dataset(name, (count, *found.shape), found.dtype)
            for name, found in fields.items()
        }
        start = 0
        for piece in pieces:
            for name, values in piece.items():
                datasets[name][start : start + len(values)] = values
            start += len(values)


def _to_npy(path: Path, pieces: Iterable[Rows], fields: Mapping[str, Field], count: int) -> None:
    ((name, found),) = fields.items()
    with path.open("wb") as file:
        header = {"descr": np.dtype(found.dtype).str, "fortran_order": False, "shape": (count, *found.shape)}
        np.lib.format.write_array_header_1_0(file, header)
        for piece in pieces:
            file.write(piece[name].tobytes())


def _to_csv(path: Path, pieces: Iterable[Rows], fields: Mapping[str, Field], count: int) -> None:
    widths = {name: int(np.prod(found.shape)) for name, found in fields.items()}
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(
            inert_cell(name if width == 1 else f"{name}_{index}")
            for name, width in widths.items()
            for index in range(width)
        )
        for piece in pieces:
            writer.writerows(
                np.hstack([piece[name].reshape(-1, width).astype(str) for name, width in widths.items()])
            )


_WRITERS = {".h5": _to_hdf5, ".hdf5": _to_hdf5, ".npy": _to_npy, ".csv": _to_csv}


def require_writable(path: Path, fields: Mapping[str, Field]) -> None:
    if path.suffix.lower() not in _WRITERS:
        raise InputError(f"{path}: end the name in one of {', '.join(_WRITERS)} to choose a format.")
    if path.suffix.lower() == ".npy" and len(fields) > 1:
        raise InputError(
            f"{path}: a .npy file holds one array, and the model has {len(fields)} outputs. Use .h5."
        )


def write_outputs(path: Path | None, pieces: Iterable[Rows], fields: Mapping[str, Field], count: int) -> None:
    """Without a path the pieces are only drawn, as the ranks that do not write must."""
    if path is None:
        for _ in pieces:
            pass
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as draft:
        _WRITERS[path.suffix.lower()](draft, pieces, fields, count)
