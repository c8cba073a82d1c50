"""What callbacks have noted in their attributes, as JSON and arrays for a checkpoint."""

import hashlib
import io
import math
import os
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from hvdtrain.config.libraries import is_library_class
from hvdtrain.redaction import HIDDEN, known_secrets, redacted
from hvdtrain.runs.checkpoints.stable_names import by_class_name
from hvdtrain.train.callbacks.caller import runs_users_code
from hvdtrain.train.resuming.describing.keras_values import KerasDescriber
from hvdtrain.train.resuming.describing.users_code import SharedVariable

_MOST_VALUES_IN_JSON = 256
_MOST_SHARED_VALUES = 100_000
_DEEPEST = 8
_SHARED = "(shared)"
_UNCHANGED = {"unchanged": True}
# Keras turns its sign on first use, along with a function that cannot be saved.
_NOT_SAVED = ("min_delta", "params", "_model")


class _NotPlainError(Exception):
    pass


class _SecretError(_NotPlainError):
    pass


class _Attributes(dict[str, Any]):
    pass


class _Weights(NamedTuple):
    values: list[np.ndarray]


class _SharedVariables(dict[str, SharedVariable]):
    """What the callbacks may change outside themselves."""


def _values_of(owner: Any) -> dict[str, Any]:
    return (
        {name: own.get() for name, own in owner.items()}
        if isinstance(owner, _SharedVariables)
        else vars(owner)
    )


def _size(value: Any, depth: int = 0) -> int:
    """Counts the numbers that it holds, roughly."""
    if isinstance(value, list | tuple | deque | dict) and depth < _DEEPEST:
        items = value.values() if isinstance(value, dict) else value
        return len(value) if len(value) > _MOST_SHARED_VALUES else sum(_size(own, depth + 1) for own in items)
    if _is_plain_object(value) and depth < _DEEPEST:
        return _size(vars(value), depth + 1)
    return math.prod(value.shape) if isinstance(value, np.ndarray | tf.Tensor) else 1


def _is_plain_object(value: Any) -> bool:
    """Such as one with which a script keeps track of its best scores."""
    kinds = type(value).__mro__[:-1]
    return hasattr(value, "__dict__") and (
        type(value) is SimpleNamespace or not any(map(is_library_class, kinds))
    )


def shared_variables(callbacks: Sequence[keras.callbacks.Callback], model: keras.Model) -> _SharedVariables:
    """It leaves out what is as large as data, which callbacks only read."""
    describer = KerasDescriber(model)
    describer.add("callbacks", list(filter(runs_users_code, callbacks)))
    found = describer.changeable.items()
    return _SharedVariables({name: own for name, own in found if _size(own.get()) <= _MOST_SHARED_VALUES})


class Memory:
    """Only attributes that change after it is made are saved, so a new `patience` holds on a resume."""

    def __init__(
        self,
        callbacks: Sequence[keras.callbacks.Callback],
        saved_weights: Sequence[Any] = (),
        shared: _SharedVariables | None = None,
    ) -> None:
        self._saved_weights = set(map(id, saved_weights))
        self._callbacks: dict[str, Any] = by_class_name(callbacks) | ({_SHARED: shared} if shared else {})
        self._secrets = known_secrets()
        self._users = {name: own for name, own in self._callbacks.items() if not is_library_class(type(own))}
        self._held_at_first = {name: dict(vars(own)) for name, own in self._users.items()}
        self._arrays: dict[str, np.ndarray] = {}
        self._named_bests: dict[int, tuple[str, np.ndarray]] = {}  # By id, which holding the array keeps.
        self._at_first = {name: self._attributes(callback) for name, callback in self._callbacks.items()}
        self._restored: set[tuple[str, str]] = set()

    def _name_of(self, array: np.ndarray) -> str:
        """By its content. EarlyStopping never changes its weights in place, so they are read only once."""
        if id(array) in self._named_bests:
            return self._named_bests[id(array)][0]
        digest = hashlib.sha256(np.ascontiguousarray(array).data).hexdigest()
        return f"{array.shape} {array.dtype} {digest[:12]}"

    def _entries(self, entries: Mapping[Any, Any], depth: int) -> list[list[Any]]:
        """A secret is left out, and stays as the script has it when the rest comes back."""
        found = []
        for key, item in entries.items():
            with suppress(_SecretError):
                found.append([self._encoded(key, "", depth), self._encoded(item, str(key), depth)])
        return found

    def _encoded(self, value: Any, name: str = "", depth: int = 0) -> Any:
        if type(value) is str and redacted(value, name, self._secrets) != value:
            raise _SecretError
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, np.number | np.bool_):
            return value.item()
        if depth > _DEEPEST:
            raise _NotPlainError
        if isinstance(value, list | deque):
            return [self._encoded(item, name, depth + 1) for item in value]
        if type(value) is tuple:
            return {"tuple": [self._encoded(item, name, depth + 1) for item in value]}
        if isinstance(value, dict):
            return {"dict": self._entries(value, depth + 1)}
        if _is_plain_object(value):
            return {"object": self._entries(vars(value), depth + 1)}
        if isinstance(value, keras.Layer) and not set(map(id, value.weights)) <= self._saved_weights:
            return {"weights": [self._encoded(weight) for weight in value.weights]}
        if not isinstance(value, np.ndarray | tf.Tensor | tf.Variable | keras.Variable):
            raise _NotPlainError
        array = np.asarray(value)
        if array.dtype.kind not in "biuf":
            raise _NotPlainError
        if array.size <= _MOST_VALUES_IN_JSON:
            return {"values": array.ravel().tolist(), "dtype": array.dtype.name, "shape": list(array.shape)}
        name = self._name_of(array)
        self._arrays[name] = array
        return {"array": name}

    def _attributes(self, callback: keras.callbacks.Callback) -> dict[str, Any]:
        found = {}
        for name, value in _values_of(callback).items():
            with suppress(_NotPlainError):
                if name not in _NOT_SAVED:
                    found[name] = self._encoded(value, name)
        return found

    def unsaved(self) -> list[str]:
        """Names what the user's callbacks have come to hold that no checkpoint can."""
        lost = []
        for name, callback in self._users.items():
            saved, at_first = self._attributes(callback), self._held_at_first[name]
            for key, value in vars(callback).items():
                is_new = key not in saved and key not in _NOT_SAVED and value is not at_first.get(key)
                if is_new and not (callable(value) or isinstance(value, str | io.IOBase | os.PathLike)):
                    lost.append(f"callbacks.{name}.{key} (a {type(value).__name__} that the fit has made)")
        return lost

    def save(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """The attributes by callback, and the arrays that they name."""
        self._arrays = {}
        self._named_bests = {
            id(array): (self._name_of(array), array)
            for callback in self._callbacks.values()
            if type(callback) is keras.callbacks.EarlyStopping
            for array in map(np.asarray, callback.best_weights or ())
        }
        changed: dict[str, Any] = {}
        for name, callback in self._callbacks.items():
            at_first = self._at_first[name]
            changed[name] = {
                key: _without_unchanged(value, at_first.get(key))
                for key, value in self._attributes(callback).items()
                if key not in at_first or at_first[key] != value or (name, key) in self._restored
            }
        text = str(changed)
        return changed, {name: array for name, array in self._arrays.items() if name in text}

    def restore(self, saved: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
        for name, callback in self._callbacks.items():
            for key, value in saved.get(name, {}).items():
                with suppress(_NotPlainError):  # A model that the callback has not made this time.
                    merged = _merged(_values_of(callback).get(key), _decoded(value, arrays))
                    if not isinstance(callback, _SharedVariables):
                        setattr(callback, key, merged)
                    elif key in callback:
                        callback[key].set(merged)
                self._restored.add((name, key))


def _without_unchanged(value: Any, at_first: Any) -> Any:
    """What the script has put into a dict or an object may be a secret that nothing marks as one."""
    kind = next((own for own in ("dict", "object") if isinstance(value, dict) and own in value), None)
    if kind is None or not isinstance(at_first, dict) or kind not in at_first:
        return value
    before = {repr(key): item for key, item in at_first[kind]}

    def saved(key: Any, item: Any) -> Any:
        return (
            _UNCHANGED
            if before.get(repr(key), _UNCHANGED) == item
            else _without_unchanged(item, before.get(repr(key)))
        )

    return {kind: [[key, saved(key, item)] for key, item in value[kind]]}


def _decoded(value: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    if isinstance(value, list):
        return [_decoded(item, arrays) for item in value]
    if not isinstance(value, dict):
        return value
    if value == _UNCHANGED:
        return _UNCHANGED
    if "tuple" in value:
        return tuple(_decoded(value["tuple"], arrays))
    if "weights" in value:
        return _Weights(_decoded(value["weights"], arrays))
    if "dict" in value:
        return dict(_decoded(value["dict"], arrays))
    if "object" in value:
        return _Attributes(_decoded(value["object"], arrays))
    if "array" in value:
        return arrays[value["array"]].copy()
    return np.array(value["values"], value["dtype"]).reshape(value["shape"])


def _holds_secret(key: Any, item: Any) -> bool:
    return HIDDEN in str(redacted([key, {str(key): item}]))


def _merged(held: Any, value: Any) -> Any:
    """Into the object that is held where that can be, since the script or the loss may hold it too."""
    if value is _UNCHANGED:
        return held
    if isinstance(value, _Weights):
        if not isinstance(held, keras.Layer):
            raise _NotPlainError
        held.set_weights(value.values)
    elif isinstance(value, _Attributes):
        if not _is_plain_object(held):
            raise _NotPlainError
        _merged(vars(held), dict(value))
    elif isinstance(held, tf.Variable | keras.Variable):
        held.assign(value)
    elif isinstance(held, list | deque | tuple) and isinstance(value, list | tuple):
        items = list(map(_merged, [*held, *[None] * len(value)], value))
        if isinstance(held, tuple):
            return tuple(items)
        held.clear()
        held.extend(items)
    elif isinstance(held, dict) and isinstance(value, dict):
        entries = {key: _merged(held.get(key), item) for key, item in value.items()}
        secrets = {key: item for key, item in held.items() if _holds_secret(key, item)}  # Never saved.
        held.clear()
        held.update(secrets | entries)
    elif (
        isinstance(held, np.ndarray)
        and held.flags.writeable
        and (held.shape, held.dtype) == (np.shape(value), getattr(value, "dtype", None))
    ):
        held[...] = value
    else:
        return value
    return held
