"""Writing predictions, piece by piece, to HDF5, .npy or CSV."""

import csv
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hvdtrain.data.dataset import Dataset
from hvdtrain.errors import InputError
from hvdtrain.files import inert_cell, replacing
from hvdtrain.formats.source import Field, Rows


@dataclass(frozen=True)
class _Predictions:
    pieces: Iterable[Rows]
    fields: Mapping[str, Field]
    count: int
    dataset: Dataset | None = None
    classes: Sequence[str] = ()
    logits: bool = False

    @property
    def scores(self) -> str | None:
        """The output with a score for each class, or one score for the second of two."""
        shapes: list[tuple[int, ...]] = [(len(self.classes),)]
        if len(self.classes) == 2:
            shapes += [(1,), ()]
        for shape in shapes:
            for name, found in self.fields.items():
                if found.shape == shape and np.dtype(found.dtype).kind == "f":
                    return name
        return None

    def captions(self, start: int, stop: int) -> dict[str, list[str]]:
        return {} if self.dataset is None else self.dataset.captions(np.arange(start, stop))

    def predicted_classes(self, scores: np.ndarray) -> list[str]:
        """Empty where a score is NaN."""
        if scores.ndim == 1:
            scores = scores[:, None]
        if scores.shape[1] == len(self.classes):
            numbers = scores.argmax(axis=1)
        else:
            threshold = 0.0 if self.logits else 0.5
            numbers = (scores[:, 0] > threshold).astype(int)
        is_unknown = np.isnan(scores).any(axis=1)
        return ["" if unknown else self.classes[n] for n, unknown in zip(numbers, is_unknown, strict=True)]


def _write_texts(file: Any, name: str, texts: Sequence[str]) -> None:
    import h5py

    if name not in file:
        encoded = [text.encode(errors="backslashreplace") for text in texts]
        file.create_dataset(name, data=encoded, dtype=h5py.string_dtype())


def _write_captions(file: Any, predictions: _Predictions) -> None:
    if predictions.classes:
        _write_texts(file, "classes", predictions.classes)
    if (dataset := predictions.dataset) is None:
        return
    samples = np.arange(len(dataset))
    for name, texts in dataset.captions(samples).items():
        _write_texts(file, name, texts)
    if dataset.origin.files and not dataset.is_view and dataset.stored_length == len(dataset.parts):
        _write_texts(file, "file", dataset.places_in_files(samples)[0])


def _to_hdf5(path: Path, predictions: _Predictions) -> None:
    """An output that varies in size is a group, with a dataset under each sample's number."""
    import h5py

    with h5py.File(path, "w", locking=False) as file:
        for name, found in predictions.fields.items():
            if found.is_ragged:
                file.create_group(name, track_order=True)
            else:
                file.create_dataset(name, (predictions.count, *found.shape), found.dtype)
        _write_captions(file, predictions)
        start = 0
        for piece in predictions.pieces:
            for name, values in piece.items():
                if predictions.fields[name].is_ragged:
                    for number, sample in enumerate(values, start):
                        file[name][str(number)] = sample
                else:
                    file[name][start : start + len(values)] = values
            start += len(values)


def _to_npy(path: Path, predictions: _Predictions) -> None:
    ((name, found),) = predictions.fields.items()
    shape = (predictions.count, *found.shape)
    with path.open("wb") as file:
        header = {"descr": np.dtype(found.dtype).str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        for piece in predictions.pieces:
            file.write(piece[name].tobytes())


def _csv_header(predictions: _Predictions) -> list[str]:
    names: list[str] = []
    for name, found in predictions.fields.items():
        width = math.prod(found.shape)
        if name == predictions.scores:
            names += predictions.classes[-width:]
        elif width == 1:
            names.append(name)
        else:
            names += (f"{name}_{index}" for index in range(width))
    leading = []
    if predictions.classes and predictions.dataset is not None:
        leading = ["file", "sample"] if predictions.dataset.origin.files else ["sample"]
    leading += predictions.captions(0, 1)
    if predictions.scores is not None:
        leading.append("predicted_class")
    while set(leading) & set(names):  # A class may be called "file".
        leading = [f"_{name}" for name in leading]
    return [inert_cell(name) for name in leading + names]


def _sample_ids(dataset: Dataset, start: int, stop: int) -> list[list[Any]]:
    """Columns: each sample's file and its number there, or only its number if it has no file."""
    if not dataset.origin.files:
        return [list(range(start, stop))]
    names, within = dataset.places_in_files(np.arange(start, stop))
    return [list(map(inert_cell, names)), within]


def _to_csv(path: Path, predictions: _Predictions) -> None:
    scores = predictions.scores
    with path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        writer = csv.writer(file)
        writer.writerow(_csv_header(predictions))
        start = 0
        for piece in predictions.pieces:
            count = len(next(iter(piece.values())))
            columns: list[Any] = []
            if predictions.classes and predictions.dataset is not None:
                columns += _sample_ids(predictions.dataset, start, start + count)
            columns += (
                [*map(inert_cell, texts)] for texts in predictions.captions(start, start + count).values()
            )
            if scores is not None:
                columns.append([inert_cell(name) for name in predictions.predicted_classes(piece[scores])])
            for name, found in predictions.fields.items():
                columns += piece[name].reshape(count, math.prod(found.shape)).astype(str).T.tolist()
            writer.writerows(zip(*columns, strict=True))
            start += count


_WRITERS = {".h5": _to_hdf5, ".hdf5": _to_hdf5, ".npy": _to_npy, ".csv": _to_csv}


def require_writable(path: Path, fields: Mapping[str, Field]) -> None:
    if path.suffix.lower() not in _WRITERS:
        raise InputError(f"{path}: end the name in one of {', '.join(_WRITERS)} to choose a format.")
    if _WRITERS[path.suffix.lower()] is not _to_hdf5 and any(found.is_ragged for found in fields.values()):
        raise InputError(f"{path}: the outputs differ in size from sample to sample. Use .h5.")
    if path.suffix.lower() == ".npy" and len(fields) > 1:
        raise InputError(
            f"{path}: a .npy file holds one array, and the model has {len(fields)} outputs. Use .h5."
        )


def _write(path: Path | None, predictions: _Predictions) -> None:
    if path is None:
        for _ in predictions.pieces:
            pass
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as draft:
        _WRITERS[path.suffix.lower()](draft, predictions)


def write_rows(path: Path, rows: Rows, fields: Mapping[str, Field]) -> None:
    """Outputs that are all in memory."""
    _write(path, _Predictions([rows], fields, len(next(iter(rows.values())))))


def write_predictions(
    path: Path | None,
    pieces: Iterable[Rows],
    fields: Mapping[str, Field],
    dataset: Dataset,
    schema: Mapping[str, Any] | None = None,
    logits: bool = False,
) -> None:
    """The outputs for all of `dataset`. Without a path they are only drawn, as on ranks that do not write.

    `schema` is the run's, by default the one that the data was opened with. `logits` says that a single
    score for two classes changes sides at 0, not at 0.5.
    """
    classes = schema["classes"] if schema else dataset.origin.schema.classes
    _write(path, _Predictions(pieces, fields, len(dataset), dataset, classes, logits))
