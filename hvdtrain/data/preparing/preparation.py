"""Turns stored samples into what the model takes. The preparation is saved and exported with the run."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel

from hvdtrain.data.preparing.words import FIRST_TOKEN_ID, UNKNOWN_ID, category_of, tokens_of
from hvdtrain.formats.selection import PRESENT, WORDS, role_of
from hvdtrain.formats.source import MISSING_CLASS, Field, Rows, as_objects

Numbers = float | list[float]  # One for all values, or one for each place on the last axis.
_MOST_DEVIATIONS_IN_FLOAT32 = 1e4
_MOST_QUOTED = 40  # This counts characters.


class Scale(BaseModel):
    mean: Numbers
    deviation: Numbers

    @property
    def needs_float64(self) -> bool:
        """Returns whether float32 would round away much of the variation, as it does for timestamps."""
        return bool((np.abs(self.mean) > _MOST_DEVIATIONS_IN_FLOAT32 * np.array(self.deviation)).any())

    def fits(self, shape: Sequence[Any]) -> bool:
        """Returns whether the scale suits an output's shape, which may add an axis of 1 to the target's."""
        return np.size(self.mean) in (1, shape[-1]) or tuple(shape[-2:]) == (np.size(self.mean), 1)

    def restored(self, values: Any) -> Any:
        """Returns a TensorFlow or Keras tensor with the normalisation undone."""
        from keras import ops

        dtype = "float64" if values.dtype == "float64" or self.needs_float64 else "float32"
        shape = (-1, 1) if np.size(self.mean) > 1 and values.shape[-1] == 1 else (-1,)
        mean, deviation = (np.array(numbers, dtype).reshape(shape) for numbers in (self.mean, self.deviation))
        return ops.add(ops.multiply(ops.cast(values, dtype), deviation), mean)

    def for_metrics(self) -> "Scale":
        """Returns the scale for metrics, which compute in float32.

        A large mean is left out, which changes no difference between two values.
        """
        without_mean = (0 * np.array(self.mean)).tolist()
        return Scale(mean=without_mean, deviation=self.deviation) if self.needs_float64 else self


class Encoding(BaseModel):
    """How an input is made from columns of words. One-hot columns follow any numbers of that input."""

    kind: Literal["one_hot", "id", "tokens"]
    columns: list[str]


def float_for(dtype: Any) -> np.dtype:
    return np.result_type(dtype, np.float32)


def _each(values: np.ndarray, change: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    return as_objects(map(change, values)) if values.dtype == object else change(values)


class Preparation(BaseModel):
    """Fills, scales and encodes samples. Its dicts go by a sample's keys, but `vocabularies` by column."""

    settings: str  # The preparation was made under these settings.
    raw: dict[str, Field]  # A training sample, before it is prepared.
    inputs: list[str]  # They are in the model's order.
    fills: dict[str, Numbers] = {}
    scales: dict[str, Scale] = {}
    masked: list[str] = []  # Targets that may be missing.
    has_classes: bool = False
    encodings: dict[str, Encoding] = {}
    vocabularies: dict[str, list[str]] = {}
    token_split: str = "words"
    most_tokens: int | None = None
    pad: float | None = None

    @property
    def changes_values(self) -> bool:
        return bool(self.fills or self.scales or self.encodings)

    @cached_property
    def _places(self) -> dict[str, dict[str, int]]:
        return {
            column: {word: place for place, word in enumerate(words)}
            for column, words in self.vocabularies.items()
        }

    @cached_property
    def _columns_warned_of(self) -> set[str]:
        return set()

    def _in_order(self, by_key: Mapping[str, Any]) -> dict[str, Any]:
        others = [key for key in by_key if role_of(key) not in ("x", "words")]
        return {key: by_key[key] for key in [*self.inputs, *others]}

    def _encoded_field(self, encoding: Encoding, numbers: Field | None, words: Field) -> Field:
        if encoding.kind == "tokens":
            return Field((None,), "int32")
        if encoding.kind == "id":
            return Field(words.shape or (1,), "int32")
        width = sum(len(self.vocabularies[column]) for column in encoding.columns)
        if numbers is None:
            return Field((*words.shape, width), "float32")
        return Field((*numbers.shape[:-1], numbers.shape[-1] + width), float_for(numbers.dtype).name)

    def fields(self, raw: Mapping[str, Field]) -> dict[str, Field]:
        """Returns the prepared fields. An axis that varied in training stays open, to pad all data alike."""
        fields = {}
        for key, found in raw.items():
            sizes = zip(found.shape, self.raw.get(key, found).shape, strict=True)
            shape = tuple(None if trained is None else size for size, trained in sizes)
            fields[key] = Field(shape, float_for(found.dtype).name if key in self.scales else found.dtype)
        for key, encoding in self.encodings.items():
            fields[key] = self._encoded_field(encoding, fields.get(key), raw[WORDS + encoding.columns[0]])
        masks = {PRESENT + key: Field(fields[key].shape, "bool") for key in self.masked if key in fields}
        return self._in_order(fields | masks)

    def is_present(self, key: str, values: np.ndarray) -> np.ndarray:
        return values != MISSING_CLASS if self.has_classes and key == "y" else ~np.isnan(values)

    def _numbers(self, key: str, values: np.ndarray) -> np.ndarray:
        if key in self.fills and values.dtype.kind == "f":
            values = np.where(np.isnan(values), np.array(self.fills[key], values.dtype), values)
        is_present = self.is_present(key, values) if key in self.masked else None
        if scale := self.scales.get(key):
            dtype = float_for(values.dtype)
            values = values - np.array(scale.mean, dtype)
            values /= np.array(scale.deviation, dtype)
        return values if is_present is None else np.where(is_present, values, 0)

    def fills_like_padding(self, key: str) -> bool:
        gap = np.full(np.size(self.scales[key].mean if key in self.scales else self.fills[key]), np.nan)
        return bool((self._numbers(key, gap) == self.pad).all())

    def _category_places(self, column: str, values: np.ndarray) -> np.ndarray:
        """Returns each value's place in the column's vocabulary, or -1 if it is missing or unknown."""
        known = self._places[column]
        places = {}
        for value in set(values.ravel().tolist()):
            category = category_of(value)
            if category is not None and category not in known and column not in self._columns_warned_of:
                self._columns_warned_of.add(column)
                warnings.warn(
                    f'data.categorical: "{column}" has values that the training data lacks, such as '
                    f"{category[:_MOST_QUOTED]!r}. The model sees them as unknown. If many are new, leave "
                    "the column out of data.x.",
                    stacklevel=2,
                )
            places[value] = known.get(category or "", -1)
        return np.reshape([places.get(value, -1) for value in values.ravel().tolist()], values.shape)

    def _token_ids(self, column: str, text: str | None) -> np.ndarray:
        known = self._places[column]
        # A text without tokens counts as one unknown token, since a model cannot average over nothing.
        tokens = tokens_of(text, self.token_split, self.most_tokens) or [""]
        return np.array(
            [FIRST_TOKEN_ID + known[token] if token in known else UNKNOWN_ID for token in tokens], np.int32
        )

    def _encoded(self, encoding: Encoding, numbers: np.ndarray | None, rows: Rows) -> np.ndarray:
        if encoding.kind == "tokens":
            (column,) = encoding.columns
            return as_objects(self._token_ids(column, text) for text in rows[WORDS + column])
        places = {column: self._category_places(column, rows[WORDS + column]) for column in encoding.columns}
        if encoding.kind == "id":
            (own,) = places.values()
            return (own.reshape(len(own), -1) + 1).astype(np.int32)
        pieces = [
            own[..., None] == np.arange(len(self.vocabularies[column])) for column, own in places.items()
        ]
        if numbers is None:
            return np.concatenate(pieces, axis=-1, dtype=np.float32)
        return np.concatenate([numbers, *pieces], axis=-1, dtype=float_for(numbers.dtype))

    def apply(self, rows: Rows) -> Rows:
        """Returns the rows filled, scaled and encoded. Samples that vary in length are not yet padded."""
        prepared = dict(rows)
        for key in rows.keys() & {*self.fills, *self.scales, *self.masked}:
            prepared[key] = _each(rows[key], partial(self._numbers, key))
        for key, encoding in self.encodings.items():
            prepared[key] = self._encoded(encoding, prepared.get(key), rows)
        for key in filter(rows.__contains__, self.masked):
            prepared[PRESENT + key] = _each(rows[key], partial(self.is_present, key))
        return self._in_order(prepared)
