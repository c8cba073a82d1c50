"""The times of rows and of forecasts, in the units that the data has, so that the two line up exactly."""

from datetime import timedelta
from typing import Any, Self

import numpy as np

from hvdtrain.data.dataset import Dataset
from hvdtrain.data.views.side_columns import SideColumn
from hvdtrain.data.views.times import SINCE_1970, Times, seconds_of
from hvdtrain.data.views.windows import Windows
from hvdtrain.upstream.extras import import_extra

_DAY = 86_400
_MANY_UNITS = 1e15  # One nanosecond would vanish beside a date.
_DAYS_IN_MONTHS = {1: (28, 31), 3: (89, 92), 6: (181, 184), 12: (365, 366)}


def stored_coordinate(column: SideColumn, times: Times | None = None) -> tuple[np.ndarray, dict[str, str]]:
    """Returns a coordinate's values and attributes. If files count from several dates, 1970 is used."""
    stored, parts = column.stored, column.dataset.parts
    if stored.dtype == object and times:
        return times.values, {"units": SINCE_1970, "calendar": "standard"} if times.are_dates else {}
    units = [column.time_units(number) for number in range(len(parts))]
    if units[0] is None or None in units:
        return (times.values, {"units": SINCE_1970}) if times and times.are_dates else (stored, {})
    if len(set(units)) == 1:
        return stored, dict(zip(("units", "calendar"), units[0], strict=True))
    pieces = np.split(stored.astype(np.float64), np.cumsum([part.length for part in parts])[:-1])
    seconds = [seconds_of(piece, *own) for piece, own in zip(pieces, filter(None, units), strict=True)]
    return np.concatenate(seconds).round(3), {"units": SINCE_1970, "calendar": units[0][1]}


def _start_of_month(date: Any) -> Any:
    return date.replace(day=1, hour=0, minute=0, second=0, microsecond=0)


def _months_later(date: Any, months: int) -> Any:
    year, month = divmod(date.year * 12 + date.month - 1 + months, 12)
    first = date.replace(year=year, month=month + 1, day=1)
    if date - _start_of_month(date) == timedelta(days=date.daysinmonth / 2):  # CMIP stamps a month's middle.
        return _start_of_month(first) + timedelta(days=first.daysinmonth / 2)
    is_last_day = date.day == date.daysinmonth
    return first.replace(day=first.daysinmonth if is_last_day else min(date.day, first.daysinmonth))


class ForecastTimes:
    def __init__(
        self, windows: Windows, column: SideColumn, times: Times, trained_step: float | None
    ) -> None:
        self._windows = windows
        self._times = times
        self.name = column.name
        self.values, self.attributes = stored_coordinate(column, times)
        self._epoch: tuple[str, str] | None = None
        self._start, self._unit = 0.0, 1.0  # These turn `values` into the values of `times`.
        if "units" in self.attributes:
            self._epoch = self.attributes["units"], self.attributes.get("calendar", "standard")
        if self._epoch and self._epoch[0] != SINCE_1970:
            self._start, later = seconds_of(np.array([0.0, _MANY_UNITS]), *self._epoch)
            self._unit = float(f"{(later - self._start) / _MANY_UNITS:.9g}")
        steps = np.diff(np.unique(times.values))
        seconds = (
            windows.time_step
            or trained_step
            or (np.quantile(steps, 0.5, method="lower") if len(steps) else 1)
        )
        self._months = self._months_in(seconds, steps) if times.are_dates else 0
        self.step = None if self._months else float(f"{self._in_own_units(seconds):.12g}")
        if self.values.dtype.kind in "iu" and self.step is not None and self.step % 1 == 0:
            self.values, self.step = self.values.astype(np.int64), int(self.step)
        else:
            self.values = self.values.astype(np.float64)

    @classmethod
    def of(cls, windows: Dataset | None, trained_step: float | None) -> Self | None:
        """Returns None unless these are windows with times."""
        if not isinstance(windows, Windows) or not (column := windows.calendar.coordinate):
            return None
        assert windows.calendar.times is not None
        return cls(windows, column, windows.calendar.times, trained_step)

    def _in_own_units(self, seconds: float) -> float:
        """Converts seconds to the coordinate's units.

        A nanosecond is no exact float, so dividing by it would miss the whole number.
        """
        return seconds / self._unit if self._unit >= 1 else seconds * round(1 / self._unit)

    def _months_in(self, seconds: float, steps: np.ndarray) -> int:
        """Returns how many months a step is, or 0 where all steps are equally long."""
        is_even = len(steps) > 3 and np.ptp(steps) == 0
        if is_even or (self._epoch and self._epoch[1] == "360_day"):
            return 0
        return next(
            (months for months, (low, high) in _DAYS_IN_MONTHS.items() if low <= seconds / _DAY <= high), 0
        )

    def valid_times(self, samples: np.ndarray, leads: list[int]) -> np.ndarray:
        """Returns a time for each sample and lead. Past the end of the data, the usual step goes on."""
        rows, beyond = self._windows.rows_after(samples, np.array(leads))
        times = self.values[rows]
        if self.step is not None:
            return times + beyond * self.step
        assert self._epoch is not None
        for place in map(tuple, np.argwhere(beyond)):
            cftime = import_extra("cftime", "netcdf", "Going on by months")
            last = cftime.num2date(self._times.values[rows[place]], SINCE_1970, self._epoch[1])
            date = _months_later(last, int(beyond[place]) * self._months)
            times[place] = self._in_own_units(cftime.date2num(date, SINCE_1970, self._epoch[1]) - self._start)
        return times

    def as_text(self, values: np.ndarray) -> list[str]:
        return self._times.as_text(self._start + values * self._unit if self._epoch else values)

    def lead_times(self, leads: list[int]) -> tuple[np.ndarray, dict[str, str]] | None:
        """Returns how long each lead is, with its units, unless the steps are months."""
        if self.step is None:
            return None
        if not self._times.are_dates:
            return np.array(leads) * self.step, {}
        return np.array(leads) * (self.step * self._unit / 3600), {"units": "hours"}
