"""The features of tf.train.Example and tf.train.SequenceExample, as values."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from hvdtrain.errors import InputError
from hvdtrain.formats.images.encoded_images import is_image
from hvdtrain.formats.records.record_values import NO_STEPS, Value, kind_by_config
from hvdtrain.formats.selection import Selection
from hvdtrain.formats.source import require_numbers
from hvdtrain.formats.tables.table_file import WORDS_ADVICE

KIND_DTYPES = {"float_list": "float32", "int64_list": "int64", "bytes_list": "string"}


def parse_example(record: bytes, where: str) -> Any:
    """As a SequenceExample, since an Example is stored as one that has only a context."""
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
    from tensorflow.core.example.example_pb2 import SequenceExample

    try:
        return SequenceExample.FromString(record)
    except DecodeError:
        raise InputError(
            f"{where} is not a tf.train.Example or SequenceExample. Read the file with your own Source."
        ) from None


def names_held(example: Any) -> list[str]:
    filled = [name for name, stored in example.context.feature.items() if stored.WhichOneof("kind")]
    return sorted({*filled, *example.feature_lists.feature_list})


def _printable(content: bytes) -> str | None:
    try:
        text = content.decode()
    except UnicodeDecodeError:
        return None
    return text if text.isprintable() else None


@dataclass
class Feature:
    """How to find one in each record. It is part of a file's layout."""

    name: str
    shape: list[int] | None  # These two as declared. In a feature list, the shape is that of one step.
    dtype: str | None
    is_word: bool
    may_be_label: bool
    empty_is_missing: bool
    # Once a record has shown them:
    kind: str = ""  # A key of KIND_DTYPES.
    is_sequence: bool = False

    @classmethod
    def named(cls, key: str, name: str, selection: Selection) -> "Feature":
        config = selection.config
        declared = config.features.get(name)
        shape, dtype = (declared.shape, declared.dtype) if declared else (None, None)
        if dtype:
            require_numbers(np.dtype(dtype), f"data.features.{name}")
        is_word = kind_by_config(key, name, selection) is not None
        return cls(name, shape, dtype, is_word, key == "y", config.handles_missing and not config.pads)

    def _steps(self, example: Any, where: str) -> list[Any] | None:
        """The lists of values: one, or in a feature list one for each step."""
        is_sequence = self.name not in example.context.feature
        if is_sequence and self.name not in example.feature_lists.feature_list:
            return None
        if is_sequence:
            stored = example.feature_lists.feature_list[self.name].feature
        else:
            stored = [example.context.feature[self.name]]
        kinds = {step.WhichOneof("kind") for step in stored}
        if None in kinds:
            return None
        if kinds and not self.kind:
            self.kind, self.is_sequence = min(kinds), is_sequence
        if kinds and (kinds != {self.kind} or is_sequence != self.is_sequence):
            raise InputError(f"{where} is not stored as in the records before it ({self.kind}). Mend it.")
        self.is_sequence = is_sequence
        return [getattr(step, self.kind).value for step in stored]

    def _word(self, steps: list[Any], where: str) -> str | None:
        values = [value for step in steps for value in step]
        if len(values) > 1:
            raise InputError(f"{where} has {len(values)} values. Store a category or a text as one.")
        if not values:
            return None
        if self.kind == "float_list":
            return (
                None if math.isnan(values[0]) else np.format_float_positional(np.float32(values[0]), trim="-")
            )
        try:
            return values[0].decode() if self.kind == "bytes_list" else str(values[0])
        except UnicodeDecodeError:
            raise InputError(f"{where} is not UTF-8 text. Store it so, or read it as numbers.") from None

    def _undeclared_bytes(self, contents: list[bytes], where: str) -> Value:
        if all(map(is_image, contents)):
            return contents if self.is_sequence or len(contents) > 1 else contents[0]
        text = _printable(contents[0])
        if self.may_be_label and len(contents) == 1 and text is not None:
            return text
        advice = f"data.features: {{{self.name}: {{dtype: int16, shape: [128, 128, 128, 4]}}}}"
        if text is not None:
            advice += f". If they are words, {WORDS_ADVICE}"
        raise InputError(f"{where} is {len(contents[0]):,} raw bytes. Say what they hold, such as {advice}.")

    def _numbers(self, values: Any, where: str) -> np.ndarray:
        if self.kind != "bytes_list":
            numbers = np.array(values, KIND_DTYPES[self.kind])
        elif len(values) != 1 or len(values[0]) % np.dtype(self.dtype).itemsize:
            raise InputError(
                f"data.features.{self.name}: {where} is not one string of whole {self.dtype} values."
            )
        else:
            numbers = np.frombuffer(values[0], self.dtype)
        if self.shape is None:
            return numbers
        if math.prod(self.shape) != len(numbers):
            raise InputError(
                f"data.features.{self.name}: shape {self.shape} does not fit the {len(numbers)} values in "
                f"{where}."
            )
        return numbers.reshape(self.shape)

    def value(self, example: Any, where: str) -> Value:
        """Numbers without a declared shape have an axis for their count, even if it is 1."""
        steps = self._steps(example, where)
        if steps is None or (self.empty_is_missing and not any(steps)):
            return None
        if self.is_word:
            return self._word(steps, where)
        if self.kind == "bytes_list" and not self.dtype:
            contents = [content for step in steps for content in step]
            return self._undeclared_bytes(contents, where) if contents else None
        arrays = [self._numbers(step, where) for step in steps]
        if not self.is_sequence:
            return arrays[0]
        if len({array.shape for array in arrays}) > 1:
            raise InputError(f"{where} has steps of different lengths. Pad them to one length.")
        return np.stack(arrays) if arrays else NO_STEPS
