"""Windows of consecutive rows. With history 3, lead 2, horizon 2 and stride 2:

rows        0 1 2 3 4 5 6 7 8
window 0    x x x . y y
window 1        x x x . y y
"""

import math
from collections.abc import Mapping
from concurrent.futures import Executor

import numpy as np

from hvdtrain.config.units import counted
from hvdtrain.config.view_settings import TimeConfig
from hvdtrain.data.dataset import Dataset, Take
from hvdtrain.data.views.stacking import Stack
from hvdtrain.data.views.timeline import Calendar, Timeline
from hvdtrain.data.views.view import View
from hvdtrain.errors import InputError
from hvdtrain.formats.selection import role_of
from hvdtrain.formats.source import Field, Rows

# A block of windows also reads the rows and the chunk in which it ends. This keeps those to a seventh of it,
# and is part of what defines a run.
_ROWS_PER_WASTED_ROW = 7
_SINGLE_ROWS = TimeConfig(history=1, lead=0)


def is_input(key: str) -> bool:
    return role_of(key) in ("x", "words")


def _offsets(key: str, config: TimeConfig) -> np.ndarray:
    """Returns how far the key's rows lie from a window's first row. A single row of targets has no axis."""
    if is_input(key):
        return np.arange(config.history)
    first = config.history - 1 + config.lead
    return np.array(first) if config.horizon == 1 else first + np.arange(config.horizon)


class Windows(View):
    """A view whose samples are windows of consecutive rows.

    The rows are held, and a window is put together when it is taken. So each row is read and kept once.

    With `steps`, a sample is that many windows, each moved on as far as the one before it predicts. The
    targets then get an axis for the steps, and so do the inputs if `with_later_inputs` is set.
    """

    noun = "window"
    has_same_epochs = True

    def __init__(
        self,
        rows: Dataset,
        calendar: Calendar,
        timeline: Timeline,
        stacks: Mapping[str, Stack],
        config: TimeConfig,
        key: str,
        steps: int | None = None,
        with_later_inputs: bool = True,
    ) -> None:
        self.calendar = calendar
        self._timeline = timeline
        self.time_step = timeline.step
        self.stacks = stacks
        self.config = config
        self.steps = steps
        self._key = key
        self._offsets = {name: _offsets(name, config) for name in stacks}
        shifts = config.advance * np.arange(steps or 1)
        for name in stacks if steps else ():
            if with_later_inputs or not is_input(name):
                self._offsets[name] = np.add.outer(shifts, self._offsets[name])
        self._read_offsets = np.unique(np.concatenate([own.ravel() for own in self._offsets.values()]))
        span = config.history + config.advance * len(shifts)
        if config.open_end and not any(role_of(name) == "y" for name in stacks):
            span = int(self._read_offsets[-1]) + 1

        lengths = np.diff(timeline.stretch_edges)
        self._edges = np.append(0, np.cumsum(np.maximum((lengths - span) // config.stride + 1, 0)))
        if self._edges[-1] == 0:
            raise InputError(
                f"{key}: a window spans {span} rows, but the longest stretch without a gap has "
                f"{lengths.max()}. "
                "Shorten it, use more data, or set data.time.gap if the times are uneven. To predict past "
                "the end, set data.time.open_end: true."
            )
        self._wasted_rows = max(span - config.stride, 0) + rows.parts[0].chunk_length - 1
        chunk = max(1, math.ceil(_ROWS_PER_WASTED_ROW * self._wasted_rows / config.stride))
        fields = {
            name: Field((*self._offsets[name].shape, *stack.field.shape), stack.field.dtype)
            for name, stack in stacks.items()
        }
        super().__init__(rows, int(self._edges[-1]), chunk, fields)
        row_bytes = sum(stack.field.nbytes for stack in stacks.values())
        self.sample_bytes = row_bytes * min(config.stride, len(self._read_offsets))

    @property
    def gathered_bytes(self) -> int:
        return sum(found.nbytes for found in self.fields.values())

    @property
    def basis(self) -> Dataset:
        return Windows(self.base, self.calendar, self._timeline, self.stacks, _SINGLE_ROWS, self._key)

    def rolled_out(self, steps: int | None, with_later_inputs: bool = True) -> "Windows":
        parts = self.base, self.calendar, self._timeline, self.stacks, self.config, self._key
        return Windows(*parts, steps, with_later_inputs)

    @property
    def summary(self) -> str:
        coordinate = self.calendar.coordinate
        order = f'by "{coordinate.name}"' if coordinate else "in stored order"
        stretches = len(self._edges) - 1
        gaps = f"{stretches:,} stretches that no window leaves" if stretches > 1 else "no gap in time"
        rows = self.base.summary.replace("sample", "row", 1)
        return f"{counted(len(self), 'window')} from {rows} {order}, with {gaps}"

    def has_channels(self, key: str) -> bool | None:
        if key not in self.stacks:
            return None
        stack = self.stacks[key]
        return stack.has_channels or (len(stack.grid) == 1 and not self.origin.axes)

    def read_factor(self, run: float) -> float:
        rows = min(run, self.parts[0].chunk_length) * self.config.stride
        return 1 + self._wasted_rows / max(rows, 1) + self.origin.lead_in

    def _first_places(self, samples: np.ndarray) -> np.ndarray:
        stretch = np.searchsorted(self._edges, samples, side="right") - 1
        return self._timeline.stretch_edges[stretch] + (samples - self._edges[stretch]) * self.config.stride

    def places_in_files(self, samples: np.ndarray) -> tuple[list[str], list[int]]:
        return self.base.places_in_files(self._timeline.rows_at(self._first_places(samples)))

    def locate(self, sample: int, epoch: int = 0) -> str:
        place = super().locate(sample)
        return place if self.config is _SINGLE_ROWS else f"the window that starts at {place}"

    def captions(self, samples: np.ndarray) -> dict[str, list[str]]:
        """Returns the series and the time of each window's last row of x, when the forecast is made."""
        return self.calendar.captions(self.stored_rows(samples))

    def stored_rows(self, samples: np.ndarray) -> np.ndarray:
        return self.rows_after(samples, np.array(0))[0]

    def rows_after(self, samples: np.ndarray, leads: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the stored rows that lie `leads` after each window's last row of x.

        Where the data ends before that, its last row stands in. The second array counts the missing rows.
        """
        wanted = np.add.outer(self._first_places(samples) + self.config.history - 1, leads)
        ends = self._timeline.stretch_edges[np.searchsorted(self._edges, samples, side="right")]
        places = np.minimum(wanted.T, ends - 1).T
        return self.base.stored(self._timeline.rows_at(places)), wanted - places

    def _needed_places(self, firsts: np.ndarray) -> np.ndarray:
        """Returns the places of all rows that the windows need, in rising order.

        It does not list every window's rows, which would take as much memory as the windows themselves.
        """
        firsts = np.unique(firsts)
        runs = np.split(self._read_offsets, np.flatnonzero(np.diff(self._read_offsets) > 1) + 1)
        places = []
        for run in runs:
            lengths = np.minimum(np.diff(firsts, append=firsts[-1] + len(run)), len(run))
            before = np.cumsum(lengths) - lengths
            places.append(np.repeat(firsts + run[0] - before, lengths) + np.arange(lengths.sum()))
        return np.unique(np.concatenate(places))

    def hold(self, samples: np.ndarray, readers: Executor | None, epoch: int) -> Take:
        firsts = self._first_places(samples)
        places = self._needed_places(firsts)
        rows = self.base.gather(self._timeline.rows_at(places), readers)
        stacked = {name: stack.of(rows) for name, stack in self.stacks.items()}

        def take(chosen: slice | np.ndarray) -> Rows:
            return {
                name: values[np.searchsorted(places, np.add.outer(firsts[chosen], self._offsets[name]))]
                for name, values in stacked.items()
            }

        return take
