"""The outputs as a table, in CSV or Parquet, with what tells each row's sample."""

import csv
import math
import re
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np

from hvdtrain.data.class_scores import UNKNOWN_CLASS, ClassScores
from hvdtrain.data.views.windows import Windows
from hvdtrain.data.writing.forecast_times import ForecastTimes
from hvdtrain.data.writing.predictions import Predictions
from hvdtrain.files import inert_cell
from hvdtrain.formats.source import Rows
from hvdtrain.formats.storage.locations import open_binary

Column = tuple[str, list[str] | np.ndarray]  # A name, and texts or numbers.
_NEGATIVE_NUMBER = re.compile(r"-[0-9]+(\.[0-9]+)?")  # Such an id is no formula.
_ROW_GROUP_BYTES = 4 << 20


def _scores_for_classes(predictions: Predictions) -> str | None:
    """Returns the output with a score for each class, or one score for the second of two."""
    shapes: list[tuple[int, ...]] = [(len(predictions.classes),)]
    if len(predictions.classes) == 2:
        shapes += [(1,), ()]
    for shape in shapes:
        for name, found in predictions.fields.items():
            if found.shape == shape and np.dtype(found.dtype).kind == "f":
                return name
    return None


def _predicted_classes(predictions: Predictions, scores: np.ndarray) -> list[str]:
    is_binary = scores.size != len(scores) * len(predictions.classes)
    numbers = ClassScores(is_binary, predictions.logits).classes(scores).ravel()
    return ["" if number == UNKNOWN_CLASS else predictions.classes[number] for number in numbers]


def _scores_for_numbered_classes(predictions: Predictions) -> str | None:
    """Returns the one output that chooses a class for the whole sample, where classes have no names."""
    if predictions.classes or len(predictions.class_scores) != 1:
        return None
    ((name, scores),) = predictions.class_scores.items()
    shape = predictions.fields[name].shape
    return name if (shape in ((), (1,)) if scores.is_binary else len(shape) == 1) else None


def _sample_columns(predictions: Predictions, samples: np.ndarray) -> list[Column]:
    captions, dataset = predictions.captions(samples), predictions.dataset
    columns: list[Column] = []
    if dataset is not None and (predictions.classes or not captions):
        names, within = dataset.places_in_files(samples) if dataset.origin.files else ([], samples)
        columns = [("file", names)] * bool(names) + [("sample", np.array(within))]
    return [*columns, *captions.items()]


def _names_of(predictions: Predictions, output: str, width: int) -> list[str]:
    if output == _scores_for_classes(predictions):
        return list(predictions.classes[-width:])
    return [output] if width == 1 else [f"{output}_{index}" for index in range(width)]


class _Table:
    """Yields the columns of each piece of the predictions. A roll-out has a row for each of its leads."""

    def __init__(self, predictions: Predictions) -> None:
        self._predictions = predictions
        windows = predictions.dataset
        self._leads = predictions.leads if isinstance(windows, Windows) and windows.steps else []
        self._clock = ForecastTimes.of(windows, predictions.time_step) if self._leads else None

    def _for_each_lead(self, columns: list[Column], samples: np.ndarray) -> list[Column]:
        count = len(self._leads)
        columns = [
            (
                name,
                np.repeat(own, count)
                if isinstance(own, np.ndarray)
                else [text for text in own for _ in range(count)],
            )
            for name, own in columns
        ]
        columns.append(("lead", np.tile(self._leads, len(samples))))
        if self._clock:
            columns.append(
                ("valid_time", self._clock.as_text(self._clock.valid_times(samples, self._leads).ravel()))
            )
        return columns

    def _columns(self, samples: np.ndarray, piece: Rows) -> list[Column]:
        predictions = self._predictions
        leading = _sample_columns(predictions, samples)
        if self._leads:
            leading = self._for_each_lead(leading, samples)
        if (scores := _scores_for_classes(predictions)) is not None:
            leading.append(("predicted_class", _predicted_classes(predictions, piece[scores])))
        elif (scores := _scores_for_numbered_classes(predictions)) is not None and not self._leads:
            numbers = predictions.class_scores[scores].classes(piece[scores])
            leading.append(("predicted_class", numbers.ravel()))
        outputs: list[Column] = []
        for name, values in piece.items():
            rows = len(samples) * (len(self._leads) or 1)
            matrix = values.reshape(rows, math.prod(values.shape) // rows)
            outputs += zip(_names_of(predictions, name, matrix.shape[1]), matrix.T, strict=True)
        # A class may be called "file", and so may the column of ids.
        while {name for name, _ in leading} & {name for name, _ in outputs}:
            leading = [(f"_{name}", own) for name, own in leading]
        return [*dict(leading).items(), *outputs]

    def __iter__(self) -> Iterator[list[Column]]:
        return (self._columns(samples, piece) for samples, piece in self._predictions.numbered())


def _cells(values: list[str] | np.ndarray) -> list[str]:
    if isinstance(values, np.ndarray):
        return values.astype(str).tolist()
    return [text if _NEGATIVE_NUMBER.fullmatch(text) else inert_cell(text) for text in values]


def write_csv(path: Path, predictions: Predictions) -> None:
    with path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        writer = csv.writer(file)
        for number, columns in enumerate(_Table(predictions)):
            if number == 0:
                writer.writerow(inert_cell(name) for name, _ in columns)
            writer.writerows(zip(*(_cells(values) for _, values in columns), strict=True))


def _stored_types(predictions: Predictions) -> dict[str, Any]:
    """Returns the types that a Parquet input has for its ids, series and times.

    These are read as text. Written in the input's types, they let the output be joined to the input.
    """
    import pyarrow.parquet as pq

    dataset = predictions.dataset
    if dataset is None or list(dataset.origin.formats) != ["Parquet"]:
        return {}
    columns = {predictions.ids.name: predictions.ids} if predictions.ids else {}
    if isinstance(dataset, Windows):
        calendar = dataset.calendar
        columns |= dict.fromkeys(["time", "valid_time"], calendar.coordinate) | {"series": calendar.series}  # type: ignore[arg-type]
    with open_binary(dataset.origin.files[0]) as file:
        types = {field.name: field.type for field in pq.read_schema(file)}
    return {name: types[own.name] for name, own in columns.items() if getattr(own, "name", None) in types}


def _as_arrow(values: list[str] | np.ndarray, stored_type: Any) -> Any:
    import pyarrow as pa

    if isinstance(values, np.ndarray):
        return pa.array(values)
    texts = pa.array([text.encode(errors="backslashreplace") for text in values]).cast(pa.string())
    if stored_type is None or pa.types.is_dictionary(stored_type):
        return texts
    with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
        is_time = pa.types.is_timestamp(stored_type) or pa.types.is_date(stored_type)
        return (texts.cast(pa.timestamp("us")) if is_time else texts).cast(stored_type)
    return texts


def write_parquet(path: Path, predictions: Predictions) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    def row_groups() -> Iterator[Any]:
        types, waiting = _stored_types(predictions), []
        for columns in _Table(predictions):
            waiting.append(pa.table({name: _as_arrow(own, types.get(name)) for name, own in columns}))
            if len(waiting) * waiting[0].nbytes > _ROW_GROUP_BYTES:
                yield pa.concat_tables(waiting)
                waiting = []
        if waiting:
            yield pa.concat_tables(waiting)

    with ExitStack() as closing:
        writer = None
        for group in row_groups():
            writer = writer or closing.enter_context(pq.ParquetWriter(path, group.schema))
            writer.write_table(group)
