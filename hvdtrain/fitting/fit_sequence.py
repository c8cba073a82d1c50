"""The fits of one process: which folder each one gets, and what it knows of those before it."""

import itertools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras

from hvdtrain.fitting.arguments import FitArguments
from hvdtrain.fitting.course import Course
from hvdtrain.fitting.fit_inputs import Inputs
from hvdtrain.runs.checkpoints.variables import weights_sha256
from hvdtrain.runs.folder import RunFolder


def _is_same(one: Any, other: Any) -> bool:
    if isinstance(one, tuple) and isinstance(other, tuple):
        return len(one) == len(other) and all(map(_is_same, one, other))
    return one is other or (isinstance(one, int | float) and isinstance(other, int | float) and one == other)


@dataclass
class Unfinished:
    """A fit that has begun and not finished, with the data that it opened.

    It is kept since a notebook calls `fit` again with the very objects that an attempt has already moved on.
    """

    model: keras.Model
    arguments: FitArguments
    inputs: Inputs

    def inputs_for(self, arguments: FitArguments) -> Inputs | None:
        then, now = vars(self.arguments), vars(arguments)
        of_data = then.keys() - {"epochs", "verbose", "callbacks"}
        return self.inputs if all(_is_same(then[name], now[name]) for name in of_data) else None


@dataclass
class FitSequence:
    """The fits under one folder."""

    course: Course
    number: int = 1  # It is the number of the next fit.
    last_weights: str | None = None
    last_model: Callable[[], Any] = lambda: None
    unfinished: Unfinished | None = None
    has_failed: bool = False  # It says whether the latest fit has failed.

    def has_just_trained(self, model: keras.Model) -> bool:
        """Returns whether the latest fit trained this model, or one whose weights this model now has."""
        if self.last_weights is None:
            return False
        return self.last_model() is model or weights_sha256(model) == self.last_weights

    def pass_over(self, digest: str | None) -> None:
        self.course.taken.add(self.number)
        self.number = next(own for own in itertools.count(self.number) if own not in self.course.taken)
        self.last_weights, self.has_failed = digest, digest is None
        self.unfinished = None

    def finish(self, model: keras.Model, digest: str) -> None:
        self.pass_over(digest)
        self.last_model = weakref.ref(model)


_sequences: dict[Path, FitSequence] = {}


def sequence_in(folder: Path, model: keras.Model, is_named: bool, is_script: bool) -> FitSequence:
    """Returns the folder's sequence of fits.

    If the call itself names the folder, a model other than the one just trained starts at the first fit.
    """
    if folder not in _sequences:
        _sequences[folder] = FitSequence(Course(RunFolder(folder), is_script))
    sequence = _sequences[folder]
    is_resumed = sequence.unfinished is not None and sequence.unfinished.model is model
    if is_named and not (is_resumed or sequence.has_just_trained(model)):
        sequence = _sequences[folder] = FitSequence(Course(RunFolder(folder), is_script))
    return sequence


def end_courses(is_whole: bool) -> None:
    """Marks the script's fits as ended. Rank 0 calls it once the script is over.

    A sequence that an error has cut short within a fit is not marked, since it may yet go on.
    """
    for sequence in _sequences.values():
        if is_whole or (not sequence.unfinished and not sequence.has_failed):
            sequence.course.end(drops_later_fits=is_whole)


def has_fitted() -> bool:
    return bool(_sequences)
