"""A picture of a few samples as the model gets them: a row for each, and a panel for each of its arrays."""

import textwrap
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hvdtrain.data.last_axes import MOST_CHANNELS
from hvdtrain.data.preparing.preparation import Preparation
from hvdtrain.data.preparing.words import FIRST_TOKEN_ID
from hvdtrain.formats.schema import Schema
from hvdtrain.formats.selection import PRESENT, leaves
from hvdtrain.formats.source import Rows

_PANEL_INCHES = (3.4, 2.4)
_MOST_LINES, _MOST_AS_TEXT, _MOST_BARS, _MOST_TICKS = 8, 4, 64, 12
_TEXT_WIDTH, _TEXT_LINES = 44, 9


def _write(panel: Any, text: str) -> None:
    lines = textwrap.wrap(text, _TEXT_WIDTH, max_lines=_TEXT_LINES, placeholder=" ...")
    panel.text(0, 0.95, "\n".join(lines), va="top", fontsize=9, parse_math=False)
    panel.set_axis_off()


def _as_text(key: str, values: np.ndarray, schema: Schema, preparation: Preparation | None) -> str | None:
    encoding = preparation.encodings.get(key) if preparation else None
    if preparation and encoding and encoding.kind == "tokens":
        words = ["_"] * (FIRST_TOKEN_ID - 1) + ["[?]", *preparation.vocabularies[encoding.columns[0]]]
        return (" " if preparation.token_split == "words" else "").join(words[number] for number in values)
    if key == "y" and schema.classes and values.size == 1:
        return f"{values.item()}: {schema.classes[int(values.item())]}"
    if values.size <= _MOST_AS_TEXT:
        return ", ".join(f"{value:.5g}" for value in values.ravel().tolist())
    return None


def _plane(values: np.ndarray) -> tuple[np.ndarray, str]:
    """Returns a slice with two axes, or three for colour, and words that say which slice it is."""
    index: list[Any] = [slice(None)] * values.ndim
    extent = list(range(values.ndim))
    if values.ndim > 2 and values.shape[-1] <= MOST_CHANNELS:
        extent.pop()
        if values.ndim > 3 or values.shape[-1] != 3:
            index[-1] = 0
    for axis in sorted(extent, key=lambda axis: values.shape[axis])[:-2]:
        index[axis] = values.shape[axis] // 2
    shown = ", ".join(":" if part == slice(None) else str(part) for part in index)
    return values[tuple(index)], f" at [{shown}]" if any(part != slice(None) for part in index) else ""


def _column_names(key: str, schema: Schema, preparation: Preparation | None) -> list[str]:
    names = leaves(schema.columns.get(key))
    if preparation and key in preparation.encodings:
        for column in preparation.encodings[key].columns:
            names += (f"{column}={word}" for word in preparation.vocabularies[column])
    return [textwrap.shorten(name, 18, placeholder="...") for name in names]


def _draw(panel: Any, values: np.ndarray, names: list[str], colours: str) -> str:
    """Draws the values, and returns words for the panel's title. Masked values are NaN and stay blank."""
    if values.ndim == 1 and len(values) <= _MOST_BARS:
        panel.bar(np.arange(len(values)), values)
        if len(names) == len(values):
            panel.set_xticks(range(len(names)), names, rotation=90, parse_math=False)
        return ""
    if values.ndim == 1 or (values.ndim == 2 and values.shape[1] <= _MOST_LINES):
        panel.plot(values, marker=".", linewidth=1)
        return ""
    plane, part = _plane(values)
    if plane.ndim == 3:
        low, high = np.nanmin(plane), np.nanmax(plane)
        panel.imshow(np.nan_to_num((plane - low) / ((high - low) or 1), nan=1), interpolation="nearest")
        return f", {low:.3g} to {high:.3g}"
    levels = np.unique(plane[~np.isnan(plane)])
    are_classes = len(levels) <= _MOST_TICKS and (levels % 1 == 0).all()
    image = panel.imshow(plane, cmap=colours, interpolation="nearest")
    panel.figure.colorbar(image, ax=panel, ticks=levels if are_classes else None).ax.tick_params(labelsize=7)
    return part


def _shown(rows: Mapping[str, np.ndarray], key: str, row: int) -> np.ndarray:
    values = rows[key][row]
    values = np.array(np.abs(values) if values.dtype.kind == "c" else values, np.float64)
    if PRESENT + key in rows:
        values[~rows[PRESENT + key][row]] = np.nan
    return values


def draw_samples(
    path: Path, rows: Rows, places: Sequence[str], schema: Schema, preparation: Preparation | None, kind: str
) -> None:
    """Draws the samples into the file at `path`.

    `places` say where each sample is from. `kind` is the file's format, such as "png".
    """
    from matplotlib.figure import Figure

    keys = [key for key in rows if not key.startswith(PRESENT)]
    width, height = _PANEL_INCHES
    figure = Figure((width * max(len(keys), 2), height * len(places)), layout="constrained")
    for row, strip in enumerate(figure.subfigures(len(places), squeeze=False)[:, 0]):
        strip.suptitle(places[row], x=0.01, ha="left", fontsize=9, fontweight="bold", parse_math=False)
        for key, panel in zip(keys, strip.subplots(1, len(keys), squeeze=False)[0], strict=True):
            values = _shown(rows, key, row)
            part = ""
            if np.isnan(values).all():
                _write(panel, "(nothing)")
            elif (text := _as_text(key, rows[key][row], schema, preparation)) is not None:
                _write(panel, text)
            else:
                is_picture = key == "x" and schema.time_step is None
                names = _column_names(key, schema, preparation)
                part = _draw(panel, values, names, "gray" if is_picture else "viridis")
            panel.set_title(f"{key} {values.shape or ''}{part}", loc="left", fontsize=8, parse_math=False)
            panel.tick_params(labelsize=7)
    with warnings.catch_warnings(action="ignore"):  # A font lacks some scripts' letters.
        figure.savefig(path, format=kind, dpi=110)
