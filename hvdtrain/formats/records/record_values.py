"""One named value of each record, such as a TFRecord's feature or a tar sample's member, as a field."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from hvdtrain.config.data_settings import DataConfig
from hvdtrain.errors import InputError
from hvdtrain.formats.encoded.sample_decoder import SampleDecoder
from hvdtrain.formats.info import FileInfo
from hvdtrain.formats.selection import WORDS, Selection
from hvdtrain.formats.source import TEXT, Field, as_objects
from hvdtrain.formats.surveys import PADDING_ADVICE, Survey, as_rows, fitting
from hvdtrain.formats.tables.table_file import (
    MISSING_ADVICE,
    MOST_CLASSES,
    has_long_integers,
    mean_bytes,
    number_labels,
    without_target_words,
)

Kind = Literal["numbers", "label", "category", "text", "image"]
# Numbers, a word, an encoded image or volume, or several as frames. None if the record lacks it.
Value = np.ndarray | str | bytes | list[bytes] | None
NO_STEPS = np.empty(0)  # An empty sequence, which shows neither its dtype nor the shape of a step.
_WORD_FIELDS = {"label": Field((), "int32"), "category": Field((), TEXT), "text": Field((), TEXT)}


def chosen_names(selection: Selection, default_x: str, default_y: str, has_default_x: bool) -> dict[str, str]:
    """Returns the name in the records for each key. With inputs of words, the default input may be absent."""
    names = without_target_words(selection.arrays(default_x, default_y), selection, default_y)
    if selection.config.x is None and not has_default_x and any(key.startswith(WORDS) for key in names):
        names.pop("x", None)
    return names


def kind_by_config(key: str, name: str, selection: Selection) -> Kind | None:
    config = selection.config
    if key.startswith(WORDS):
        return "text" if name in config.text else "category"
    return "label" if key == "y" and name in config.categorical else None


@dataclass
class ValueReader:
    """Turns one named value of each record into rows. It is part of a file's layout."""

    name: str
    kind: Kind
    stored: Field
    decoder: SampleDecoder | None = None

    def _sample(self, value: Any, where: str) -> np.ndarray:
        if value is None:
            return np.full([1 if size is None else size for size in self.stored.shape], np.nan)
        if value is NO_STEPS:
            return np.empty([0, *(size or 0 for size in self.stored.shape[1:])], self.stored.dtype)
        if self.decoder and isinstance(value, list):
            value = np.stack([self.decoder.decode(frame, where) for frame in value])
        elif self.decoder:
            value = self.decoder.decode(value, where)
        return fitting(value, self.stored, where)

    def rows(self, values: list[Any], where: Callable[[int], str], classes: Mapping[str, int]) -> np.ndarray:
        """Returns the values as rows. `where` names a value in errors, given its place in the list."""
        if self.kind == "text":
            return as_objects(values)
        if self.kind in _WORD_FIELDS:
            words = [word or None for word in values]
            return number_labels(words, classes) if self.kind == "label" else as_objects(words)
        return as_rows([self._sample(value, where(row)) for row, value in enumerate(values)], self.stored)


class ValueSurvey(Survey):
    """Surveys one named value over all records. Unless the config says its kind, the first value decides."""

    def __init__(self, key: str, name: str, selection: Selection) -> None:
        super().__init__(selection.config)
        self.name = name
        self.kind = kind_by_config(key, name, selection)
        self.labels: set[str] = set()
        self.decoder = SampleDecoder.for_key(key, name, selection)
        self._first_gap: str | None = None
        self._has_empty_lists = False
        self._has_long_integers = False

    def add_value(self, value: Value, where: str) -> None:
        if value is None or (isinstance(value, str) and not value and self.kind != "text"):
            if not self._config.handles_missing:
                raise InputError(f"{where} is missing. Add it, remove that sample, or {MISSING_ADVICE}.")
            self._first_gap = self._first_gap or where
            return
        if value is NO_STEPS:
            if not self._config.takes_any_shapes:
                raise InputError(f"{where} is an empty list. {PADDING_ADVICE}.")
            self._has_empty_lists = True
            return
        kind = _kind_of(value)
        if self.kind is None:
            self.kind = kind
        elif kind != self.kind and not (kind == "label" and self.kind in _WORD_FIELDS):
            raise InputError(
                f"{where} is not of the same kind as those before it: numbers, class names or images. Mend "
                "it, or list it under data.categorical if all are class names."
            )
        if isinstance(value, np.ndarray):
            self.add(Field(value.shape, value.dtype.name), where)
            self._has_long_integers = self._has_long_integers or has_long_integers(value)
        elif isinstance(value, str):
            self._add_word(value, where)
        elif isinstance(value, bytes):
            self.add_encoded(value, self.decoder, where)
        else:
            self._add_frames(value, where)

    def _add_word(self, word: str, where: str) -> None:
        if self.kind != "label":
            self.total_bytes += len(word)
            return
        self.labels.add(word)
        if len(self.labels) > MOST_CLASSES:
            raise InputError(f"{where}: over {MOST_CLASSES:,} different texts are too many for classes.")

    def _add_frames(self, frames: list[bytes], where: str) -> None:
        each = Survey(DataConfig())  # The frames of one sample must be alike, whatever the config allows.
        for number, frame in enumerate(frames):
            each.add_encoded(frame, self.decoder, f"{where}, frame {number},")
        assert each.field is not None
        self.take_remarks(each)
        self.holds_images = each.holds_images
        self.add(Field((len(frames), *each.field.shape), each.field.dtype), where)

    def reader(self) -> ValueReader:
        kind = self.kind or "numbers"
        stored = _WORD_FIELDS.get(kind) or self.field or Field((), "float64")
        if self._has_empty_lists:
            stored = Field((None, *stored.shape[1:]), stored.dtype)
        if self._first_gap and kind == "image":
            raise InputError(f"{self._first_gap} is missing. Add the image, or remove that sample.")
        if self._first_gap and kind == "numbers" and np.dtype(stored.dtype).kind not in "fc":
            stored = Field(stored.shape, "float64")
        if self._has_long_integers and np.dtype(stored.dtype).kind == "f":
            self.faults.append(
                "its integers pass 2**53, and would be rounded, since other samples are missing or hold "
                "floats. List it under data.categorical, or give every sample an integer."
            )
        return ValueReader(self.name, kind, stored, self.decoder if kind == "image" else None)


def _kind_of(value: Value) -> Kind:
    if isinstance(value, np.ndarray):
        return "numbers"
    return "label" if isinstance(value, str) else "image"


def note_surveys(info: FileInfo[Any], surveys: Mapping[str, ValueSurvey]) -> None:
    """Notes in `info` what the surveys have found. `info` must already have its fields."""
    info.labels = sorted({label for survey in surveys.values() for label in survey.labels})
    info.image_keys = [key for key, survey in surveys.items() if survey.holds_images]
    for key, survey in surveys.items():
        survey.note_remarks(info, survey.name)
        survey.note_meaning(info, [key])
    content_bytes = sum(surveys[key].total_bytes for key, found in info.fields.items() if found.holds_objects)
    info.mean_bytes = mean_bytes(info.fields, content_bytes, info.length)
