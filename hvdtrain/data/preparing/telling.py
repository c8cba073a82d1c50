"""Describes a preparation in words, for the start of a run and for `check`."""

from collections.abc import Iterator
from typing import Any

from hvdtrain.config.units import counted
from hvdtrain.data.preparing.preparation import Numbers, Preparation
from hvdtrain.data.preparing.words import FIRST_TOKEN_ID
from hvdtrain.formats.selection import role_of

_MOST_SHOWN = 6


def _few(items: list[Any]) -> str:
    return ", ".join(items[:_MOST_SHOWN]) + (", ..." if len(items) > _MOST_SHOWN else "")


def _numbers(numbers: Numbers) -> str:
    return (
        f"[{_few([f'{number:.4g}' for number in numbers])}]"
        if isinstance(numbers, list)
        else f"{numbers:.4g}"
    )


def lines_about(preparation: Preparation) -> Iterator[str]:
    for key, fill in preparation.fills.items():
        by_column = ", by column" if isinstance(fill, list) else ""
        yield f"{key}: missing values become {_numbers(fill)}{by_column}"
    for key in preparation.masked:
        yield f"{key}: missing values are left out of the loss and the metrics"
    for key, scale in preparation.scales.items():
        units = "; metrics and predictions are in its own units" if role_of(key) == "y" else ""
        mean, deviation = _numbers(scale.mean), _numbers(scale.deviation)
        yield f"{key}: normalised by mean {mean} and deviation {deviation}{units}"
    for key, encoding in preparation.encodings.items():
        for column in encoding.columns:
            words = preparation.vocabularies[column]
            if encoding.kind == "one_hot":
                yield f'{key}: "{column}" adds {counted(len(words), "column")}: {_few(words)}'
            elif encoding.kind == "id":
                yield f'{key}: "{column}" becomes ids 1 to {len(words):,}, or 0 if unknown: {_few(words)}'
            else:
                ids = f"ids below {FIRST_TOKEN_ID + len(words):,}, with 0 for padding and 1 if unknown"
                commonest = _few(list(map(repr, words)))
                yield f'{key}: the {preparation.token_split} of "{column}" become {ids}: {commonest}'
