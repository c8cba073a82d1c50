"""The axes of a gridded output that come before a sample's own: its series, its time and its lead."""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from hvdtrain.data.views.windows import Windows
from hvdtrain.data.writing.forecast_times import ForecastTimes, stored_coordinate
from hvdtrain.data.writing.predictions import Predictions

_SAMPLES_AT_ONCE = 10_000


class Coordinate(NamedTuple):
    name: str
    axes: list[str]
    values: np.ndarray
    attributes: dict[str, Any]
    is_grid_mapping: bool = False


class RowAxes:
    """The axes before a sample's axes. This base class has none, for a file that holds a single sample."""

    def __init__(self) -> None:
        self.sizes: dict[str, int] = {}
        self.coordinates: list[Coordinate] = []
        self.along = ""  # The axis along which neighbouring samples lie.

    def blocks(self, samples: np.ndarray, values: np.ndarray) -> Iterator[tuple[tuple[Any, ...], np.ndarray]]:
        """Yields where in a variable each part of the samples' values goes."""
        yield (...,), values[0]


class InInputOrder(RowAxes):
    def __init__(self, predictions: Predictions) -> None:
        super().__init__()
        dataset, column = predictions.dataset, predictions.row_coordinate
        axis = dataset.origin.sample_axis if dataset else ""
        self.along = axis if axis not in ("", "file") else "sample"
        self.sizes[self.along] = predictions.count
        self._add_leads(predictions.leads)
        if dataset is None:
            return
        samples = np.arange(predictions.count)
        if column:
            values, attributes = stored_coordinate(column)
            self.coordinates.append(
                Coordinate(self.along, [self.along], values[dataset.stored_rows(samples)], attributes)
            )
        texts = predictions.captions(samples)
        if column is None and dataset.origin.files:
            files, within = dataset.places_in_files(samples)
            texts["file"] = files
            self.coordinates.append(Coordinate("place_in_file", [self.along], np.array(within), {}))
        for name in texts.keys() - {self.along}:
            self.coordinates.append(Coordinate(name, [self.along], np.array(texts[name], object), {}))

    def _add_leads(self, leads: list[int]) -> None:
        if leads:
            self.sizes["lead"] = len(leads)
            self.coordinates.append(
                Coordinate("lead", ["lead"], np.array(leads), {"long_name": "rows ahead"})
            )

    def blocks(self, samples: np.ndarray, values: np.ndarray) -> Iterator[tuple[tuple[Any, ...], np.ndarray]]:
        yield (slice(samples[0], samples[-1] + 1),), values


def _as_numbers_if_they_are(names: np.ndarray) -> np.ndarray:
    """Returns ids as integers if none changes by it. Ids are read as text, so 007 stays apart from 7."""
    with suppress(ValueError, OverflowError):
        if names.dtype.kind == "U" and (names.astype(np.int64).astype(str) == names).all():
            return names.astype(np.int64)
    return names


class ByValidTime(RowAxes):
    """Puts each forecast at the time that it is for, like the truth. Times without one are left missing."""

    def __init__(self, predictions: Predictions, windows: Windows, clock: ForecastTimes) -> None:
        super().__init__()
        self._windows, self._clock = windows, clock
        self._has_leads = bool(predictions.leads)
        self._leads = predictions.leads or windows.config.leads(1)
        times, series = clock.values[:0], np.empty(0, np.int64)
        for start in range(0, predictions.count, _SAMPLES_AT_ONCE):
            samples = np.arange(start, min(start + _SAMPLES_AT_ONCE, predictions.count))
            times = np.union1d(times, clock.valid_times(samples, self._leads))
            series = np.union1d(series, self._series_of(samples))
        self._times, self._series = times, series
        if groups := windows.calendar.series:
            self._add(getattr(groups, "name", "file"), _as_numbers_if_they_are(groups.groups[0][series]), {})
        self.along = windows.origin.sample_axis or clock.name
        self.sizes[self.along] = len(times)
        attributes = clock.attributes | {"long_name": "time that the forecast is for"}
        self.coordinates.append(Coordinate(clock.name, [self.along], times, attributes))
        if self._has_leads:
            self._add("lead", np.array(self._leads), {"long_name": "time steps after the last input"})
        if lengths := clock.lead_times(self._leads):
            axes, values = (["lead"], lengths[0]) if self._has_leads else ([], lengths[0][0])
            self.coordinates.append(Coordinate("lead_time", axes, np.asarray(values), lengths[1]))

    def _add(self, name: str, values: np.ndarray, attributes: dict[str, Any]) -> None:
        self.sizes[name] = len(values)
        self.coordinates.append(Coordinate(name, [name], values, attributes))

    def _series_of(self, samples: np.ndarray) -> np.ndarray:
        groups = self._windows.calendar.series
        return groups.groups[1][self._windows.stored_rows(samples)] if groups else np.zeros(len(samples), int)

    def blocks(self, samples: np.ndarray, values: np.ndarray) -> Iterator[tuple[tuple[Any, ...], np.ndarray]]:
        places = np.searchsorted(self._times, self._clock.valid_times(samples, self._leads))
        series = np.searchsorted(self._series, self._series_of(samples))
        for lead, own in enumerate(places.T):
            breaks = np.flatnonzero((np.diff(own) != 1) | (np.diff(series) != 0)) + 1
            for start, stop in itertools.pairwise([0, *breaks, len(own)]):
                where: tuple[Any, ...] = (slice(own[start], own[stop - 1] + 1),)
                where = (int(series[start]), *where) if self._windows.calendar.series else where
                yield (
                    ((*where, lead), values[start:stop, lead])
                    if self._has_leads
                    else (where, values[start:stop])
                )


def row_axes_of(predictions: Predictions) -> RowAxes:
    clock = ForecastTimes.of(predictions.dataset, predictions.time_step)
    if clock and isinstance(predictions.dataset, Windows):
        return ByValidTime(predictions, predictions.dataset, clock)
    return InInputOrder(predictions)
