"""The outputs as the model gives them, in HDF5 or a .npy file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hvdtrain.data.writing.predictions import Predictions


def _encoded(texts: Sequence[str]) -> list[bytes]:
    return [text.encode(errors="backslashreplace") for text in texts]


def _texts_beside(predictions: Predictions, samples: np.ndarray) -> dict[str, list[str]]:
    texts, dataset = predictions.captions(samples), predictions.dataset
    if (
        dataset
        and dataset.origin.files
        and not dataset.is_view
        and dataset.stored_length == len(dataset.parts)
    ):
        texts["file"] = dataset.places_in_files(samples)[0]
    return {name: own for name, own in texts.items() if name not in predictions.fields}


def write_hdf5(path: Path, predictions: Predictions) -> None:
    """Writes each output as a dataset.

    An output that varies in size is a group, with a dataset under each sample's number.
    """
    import h5py

    dataset = predictions.dataset
    is_part_of_data = dataset is not None and not dataset.is_view and len(dataset) < dataset.stored_length
    with h5py.File(path, "w", locking=False) as file:
        for name, found in predictions.fields.items():
            if found.is_ragged:
                file.create_group(name, track_order=True)
            else:
                file.create_dataset(name, (predictions.count, *found.shape), found.dtype)
        if predictions.classes and "classes" not in file:
            file.create_dataset("classes", data=_encoded(predictions.classes), dtype=h5py.string_dtype())
        if predictions.leads and "lead" not in file:
            file["lead"] = predictions.leads
        for samples, piece in predictions.numbered():
            place = slice(samples[0], samples[-1] + 1)
            for name, texts in _texts_beside(predictions, samples).items():
                column: Any = file.require_dataset(name, (predictions.count,), h5py.string_dtype())
                column[place] = _encoded(texts)
            if is_part_of_data and dataset and "sample" not in predictions.fields:
                numbers: Any = file.require_dataset("sample", (predictions.count,), np.int64)
                numbers[place] = dataset.stored(samples)
            for name, values in piece.items():
                if predictions.fields[name].is_ragged:
                    file[name].update(zip(map(str, samples), values, strict=True))
                else:
                    file[name][place] = values


def write_npy(path: Path, predictions: Predictions) -> None:
    ((name, found),) = predictions.fields.items()
    shape = (predictions.count, *found.shape)
    with path.open("wb") as file:
        header = {"descr": np.dtype(found.dtype).str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        for piece in predictions.pieces:
            file.write(piece[name].tobytes())
