"""The fits of one process: which folder each one gets, and what it knows of those before it."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras

from hvdtrain.fitting.arguments import FitArguments, Inputs
from hvdtrain.runs.checkpoints.variables import weights_sha256
from hvdtrain.train.resuming.definition import Recorded


def _is_same(one: Any, other: Any) -> bool:
    if isinstance(one, tuple) and isinstance(other, tuple):
        return len(one) == len(other) and all(map(_is_same, one, other))
    return one is other or (isinstance(one, int | float) and isinstance(other, int | float) and one == other)


@dataclass
class Unfinished:
    """A notebook calls `fit` again with the very objects that an attempt has already moved on."""

    model: keras.Model
    optimizer: Any
    arguments: FitArguments
    inputs: Inputs
    recorded: Recorded | None = None  # Once training has begun.

    def inputs_for(self, arguments: FitArguments) -> Inputs | None:
        then, now = vars(self.arguments), vars(arguments)
        of_data = then.keys() - {"epochs", "verbose", "callbacks"}
        return self.inputs if all(_is_same(then[name], now[name]) for name in of_data) else None

    def record_for(self, model: keras.Model) -> Recorded | None:
        return self.recorded if self.model is model and self.optimizer is model.optimizer else None


@dataclass
class FitSequence:
    """The fits under one folder."""

    number: int = 1  # Of the next one.
    last_weights: str | None = None
    last_model: Callable[[], Any] = lambda: None
    unfinished: Unfinished | None = None

    def has_just_trained(self, model: keras.Model) -> bool:
        """The object itself, or one that has been given its weights."""
        if self.last_weights is None:
            return False
        return self.last_model() is model or weights_sha256(model) == self.last_weights

    def pass_over(self, digest: str | None) -> None:
        self.number += 1
        self.last_weights = digest
        self.unfinished = None

    def finish(self, model: keras.Model, digest: str) -> None:
        self.pass_over(digest)
        self.last_model = weakref.ref(model)


_sequences: dict[Path, FitSequence] = {}


def sequence_in(folder: Path, model: keras.Model, is_named: bool) -> FitSequence:
    """In a folder that the call itself names, another model starts at the first fit again."""
    sequence = _sequences.setdefault(folder, FitSequence())
    is_resumed = sequence.unfinished is not None and sequence.unfinished.model is model
    if is_named and not (is_resumed or sequence.has_just_trained(model)):
        sequence = _sequences[folder] = FitSequence()
    return sequence


def has_fitted() -> bool:
    return bool(_sequences)
