"""A window's static fields, and the grid that all its variables and files must share."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from hvdtrain.cluster.ranks import Ranks
from hvdtrain.config.view_settings import TimeConfig
from hvdtrain.data.dataset import Dataset
from hvdtrain.data.views.side_columns import Open, is_absent
from hvdtrain.errors import InputError


def _by_file(found: Dataset) -> Iterator[tuple[str, np.ndarray]]:
    edges = itertools.accumulate((part.length for part in found.parts), initial=0)
    for part, (start, stop) in zip(found.parts, itertools.pairwise(edges), strict=True):
        yield part.name, found.gather(np.arange(start, stop))["x"]


def _require_equal(found: Sequence[Dataset], what: str, remedy: str, ranks: Ranks) -> None:
    def compare() -> None:
        first_name, first = next(_by_file(found[0]))
        for name, values in itertools.chain.from_iterable(map(_by_file, found)):
            ranks.tick()
            if values.shape != first.shape or not np.allclose(values, first, 1e-5, 0, equal_nan=True):
                raise InputError(f"{what} differs between {first_name} and {name}. {remedy}")

    ranks.from_chief(compare)


def _opened(reopen: Open, files: str | None, name: str) -> Dataset | None:
    """None if some file lacks it."""
    try:
        return reopen(files, x=name, y=None)
    except InputError as error:
        if is_absent(error, name):
            return None
        raise


def _require_one_order(axes: Mapping[str, Sequence[str]]) -> None:
    for (name, own), (other, theirs) in itertools.combinations(axes.items(), 2):
        if [axis for axis in own if axis in theirs] != [axis for axis in theirs if axis in own]:
            raise InputError(
                f'data.time: "{name}" has the axes ({", ".join(own)}) and "{other}" has '
                f"({', '.join(theirs)}). "
                "Store them in one order."
            )


def _static_field(name: str, rows: Dataset, time: TimeConfig, reopen: Open, ranks: Ranks) -> Dataset:
    try:
        found = reopen(time.static_file or rows.origin.files[:1] or None, x=name, y=None)
    except InputError as error:
        raise InputError(f"data.time.static: {str(error).removeprefix('data.x: ')}") from None
    time_axes = {own[0] for own in rows.origin.axes.values()}
    if len(found) > 1 and time_axes & set(found.origin.axes.get("x", ())):
        raise InputError(f'data.time.static: "{name}" has a time axis. List it in data.x instead.')
    if not time.static_file and len(rows.parts) > 1 and (everywhere := _opened(reopen, None, name)):
        remedy = "All windows get the same one. Give it a time axis, and list it in data.x."
        _require_equal([everywhere], f'data.time.static: "{name}"', remedy, ranks)
    return found


def static_fields(rows: Dataset, time: TimeConfig, reopen: Open, ranks: Ranks) -> dict[str, np.ndarray]:
    """It also refuses variables and files whose grids do not line up, where the format tells."""
    found = {name: _static_field(name, rows, time, reopen, ranks) for name in time.static}
    axes = {key.removeprefix("x."): own for key, own in rows.origin.axes.items()}
    _require_one_order(axes | {name: own.origin.axes.get("x", ()) for name, own in found.items()})

    # Several series may each lie somewhere else.
    has_several_files = (len(rows.parts) > 1 or time.static_file) and not time.series
    for axis in dict.fromkeys(axis for own in axes.values() for axis in own[1:]) if has_several_files else ():
        places = [None, time.static_file] if time.static_file else [None]
        if coordinates := list(filter(None, (_opened(reopen, place, axis) for place in places))):
            remedy = "Bring them onto one grid, in one direction, or set data.time.series: file."
            _require_equal(coordinates, f'data.time: "{axis}"', remedy, ranks)

    values = {name: own.gather(np.arange(len(own)))["x"] for name, own in found.items()}
    return {name: own[0] if len(own) == 1 else own for name, own in values.items()}  # A time axis of one row.
