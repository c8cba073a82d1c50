"""Saves what callbacks have changed, in their attributes and outside them, and puts it back."""

import io
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import keras
import numpy as np

from hvdtrain.config.libraries import is_library_class
from hvdtrain.runs.checkpoints.stable_names import by_class_name
from hvdtrain.train.callbacks.outside_state import OutsideState
from hvdtrain.train.callbacks.plain_values import Codec, NotPlainError, merged, without_unchanged

_SHARED = "(shared)"
_MADE_AGAIN = (str, io.IOBase, os.PathLike)  # A secret, an open file or a path.
# Keras turns its sign on first use, along with a function that cannot be saved.
_NOT_SAVED = ("min_delta", "params", "_model")


def _values_of(owner: Any) -> dict[str, Any]:
    return (
        {name: own.get() for name, own in owner.items()} if isinstance(owner, OutsideState) else vars(owner)
    )


def _texts_in(value: dict[str, Any] | list[Any]) -> Iterator[str]:
    for item in value.values() if isinstance(value, dict) else value:
        if type(item) is str:
            yield item
        elif type(item) in (dict, list):
            yield from _texts_in(item)


class Memory:
    """Saves and restores the attributes of callbacks, and the state that they share with the script.

    Only what changes after this object is made is saved, so a new `patience` holds on a resume.
    """

    def __init__(
        self,
        callbacks: Sequence[keras.callbacks.Callback],
        model: keras.Model | None = None,
        shared: OutsideState | None = None,
    ) -> None:
        self._codec = Codec(model)
        self._callbacks: dict[str, Any] = by_class_name(callbacks) | ({_SHARED: shared} if shared else {})
        self._held_at_first = {
            name: dict(_values_of(own))
            for name, own in self._callbacks.items()
            if name == _SHARED or not is_library_class(type(own))
        }
        self.unsaved: list[str] = []  # What the latest save had to leave out.
        self._at_first = {name: self._attributes(callback) for name, callback in self._callbacks.items()}
        self._restored: set[tuple[str, str]] = set()

    def _attributes(self, callback: keras.callbacks.Callback) -> dict[str, Any]:
        found = {}
        for name, value in _values_of(callback).items():
            with suppress(NotPlainError):
                if name not in _NOT_SAVED:
                    found[name] = self._codec.encoded(value, name)
        return found

    def _unsaved(self, name: str, saved: Collection[str]) -> list[str]:
        """Returns the names of what a user's callback has come to hold that no checkpoint can store."""
        if name not in self._held_at_first:
            return []
        at_first, lost = self._held_at_first[name], []
        for key, value in _values_of(self._callbacks[name]).items():
            if key in _NOT_SAVED or value is at_first.get(key):
                continue
            if isinstance(value, keras.Layer):  # Its weights are saved, but only a clone can be made again.
                is_lost = key in saved and not self._codec.is_clone(value)
            else:
                is_lost = not (key in saved or callable(value) or isinstance(value, _MADE_AGAIN))
            if is_lost:
                lost.append(f"callbacks.{name}.{key} (a {type(value).__name__} that the fit has made)")
        return lost

    def not_made_again(self, unsaved: Collection[str]) -> list[str]:
        """Returns the names in an earlier `unsaved` that the callbacks did not make anew when they began."""
        if unsaved:
            self.save()
        return sorted(set(unsaved) - set(self.unsaved))

    def save(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Returns the changed attributes of each callback, and the arrays that those name."""
        stoppers = [own for own in self._callbacks.values() if type(own) is keras.callbacks.EarlyStopping]
        self._codec.begin(constant=[array for own in stoppers for array in own.best_weights or ()])
        changed: dict[str, Any] = {}
        self.unsaved = []
        for name, callback in self._callbacks.items():
            at_first, now = self._at_first[name], self._attributes(callback)
            self.unsaved += self._unsaved(name, now)
            changed[name] = {
                key: without_unchanged(value, at_first.get(key))
                for key, value in now.items()
                if key not in at_first or at_first[key] != value or (name, key) in self._restored
            }
        texts = set(_texts_in(changed)) if self._codec.arrays else ()
        return changed, {name: array for name, array in self._codec.arrays.items() if name in texts}

    def restore(self, saved: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> list[str]:
        """Puts the saved values back, and returns the names of those that have no place to go.

        An example is the weights of a model that the callback has not made.
        """
        lost = []
        for name, callback in self._callbacks.items():
            held = _values_of(callback)
            for key, value in saved.get(name, {}).items():
                self._restored.add((name, key))
                try:
                    restored = merged(held.get(key), self._codec.decoded(value, arrays))
                except NotPlainError:
                    lost.append(f"callbacks.{name}.{key}")
                    continue
                if not isinstance(callback, OutsideState):
                    setattr(callback, key, restored)
                elif key in callback:
                    callback[key].set(restored)
        return lost
