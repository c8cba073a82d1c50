"""What callbacks have noted in their attributes, as JSON and arrays for a checkpoint."""

import hashlib
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from hvdtrain.runs.checkpoints.stable_names import by_class_name

_MOST_VALUES_IN_JSON = 256
# Keras turns its sign on first use, along with a function that cannot be saved.
_NOT_SAVED = ("min_delta", "params", "_model")


class _NotPlainError(Exception):
    pass


class _Weights(NamedTuple):
    values: list[np.ndarray]


class Memory:
    """Only attributes that change after it is made are saved, so a new `patience` holds on a resume."""

    def __init__(
        self, callbacks: Sequence[keras.callbacks.Callback], saved_weights: Sequence[Any] = ()
    ) -> None:
        self._saved_weights = set(map(id, saved_weights))
        self._callbacks = by_class_name(callbacks)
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

    def _encoded(self, value: Any) -> Any:
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, np.number | np.bool_):
            return value.item()
        if isinstance(value, list | deque):
            return [self._encoded(item) for item in value]
        if type(value) is tuple:
            return {"tuple": [self._encoded(item) for item in value]}
        if isinstance(value, dict):
            return {"dict": [[self._encoded(key), self._encoded(item)] for key, item in value.items()]}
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
        for name, value in vars(callback).items():
            with suppress(_NotPlainError):
                if name not in _NOT_SAVED:
                    found[name] = self._encoded(value)
        return found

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
                key: value
                for key, value in self._attributes(callback).items()
                if key not in at_first or at_first[key] != value or (name, key) in self._restored
            }
        text = str(changed)
        return changed, {name: array for name, array in self._arrays.items() if name in text}

    def restore(self, saved: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
        for name, callback in self._callbacks.items():
            for key, value in saved.get(name, {}).items():
                with suppress(_NotPlainError):  # A model that the callback has not made this time.
                    setattr(callback, key, _merged(vars(callback).get(key), _decoded(value, arrays)))
                self._restored.add((name, key))


def _decoded(value: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    if isinstance(value, list):
        return [_decoded(item, arrays) for item in value]
    if not isinstance(value, dict):
        return value
    if "tuple" in value:
        return tuple(_decoded(value["tuple"], arrays))
    if "weights" in value:
        return _Weights(_decoded(value["weights"], arrays))
    if "dict" in value:
        return dict(_decoded(value["dict"], arrays))
    if "array" in value:
        return arrays[value["array"]].copy()
    return np.array(value["values"], value["dtype"]).reshape(value["shape"])


def _merged(held: Any, value: Any) -> Any:
    """Into the object that is held where that can be, since the script or the loss may hold it too."""
    if isinstance(value, _Weights):
        if not isinstance(held, keras.Layer):
            raise _NotPlainError
        held.set_weights(value.values)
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
        held.clear()
        held.update(entries)
    else:
        return value
    return held
