"""What callbacks have noted in their attributes, as JSON and arrays for a checkpoint."""

import datetime
import hashlib
import importlib
import io
import os
import random
import sys
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from hvdtrain.config.libraries import is_library_class
from hvdtrain.redaction import HIDDEN, known_secrets, redacted
from hvdtrain.runs.checkpoints.stable_names import by_class_name
from hvdtrain.train.callbacks.outside_state import (
    DEEPEST,
    MOST_SHARED_VALUES,
    OutsideState,
    is_plain_object,
    size_of,
)
from hvdtrain.train.resuming.describing.python_values import GENERATORS
from hvdtrain.train.resuming.differences import firm_changes
from hvdtrain.train.resuming.identity import describe_model
from hvdtrain.upstream.global_generators import global_generators_borrowed

_MOST_VALUES_IN_JSON = 256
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
    original: keras.Model | None  # The model of which their owner is a clone, if it is one.


class _GeneratorState(NamedTuple):
    state: Any


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        raise _NotPlainError


def _is_frame(value: Any) -> bool:
    return "pandas" in sys.modules and type(value) is sys.modules["pandas"].DataFrame


_MAKERS: dict[str, Callable[[Any], Any]] = {
    "tuple": tuple,
    "set": set,
    "moment": datetime.datetime.fromisoformat,
    "dict": dict,
    "object": _Attributes,
    "generator": _GeneratorState,
    "frame": lambda parts: importlib.import_module("pandas").DataFrame.from_dict(parts, "tight"),
}


def _values_of(owner: Any) -> dict[str, Any]:
    return (
        {name: own.get() for name, own in owner.items()} if isinstance(owner, OutsideState) else vars(owner)
    )


class Memory:
    """Only attributes that change after it is made are saved, so a new `patience` holds on a resume."""

    def __init__(
        self,
        callbacks: Sequence[keras.callbacks.Callback],
        model: keras.Model | None = None,
        shared: OutsideState | None = None,
    ) -> None:
        self._model = model
        self._saved_weights = set(map(id, model.weights if model else ()))
        self._clones: dict[int, tuple[keras.Layer, bool]] = {}  # By id, which holding the layer keeps.
        self._callbacks: dict[str, Any] = by_class_name(callbacks) | ({_SHARED: shared} if shared else {})
        self._secrets = known_secrets()
        self._held_at_first = {
            name: dict(_values_of(own))
            for name, own in self._callbacks.items()
            if name == _SHARED or not is_library_class(type(own))
        }
        self.unsaved: list[str] = []  # What the latest save had to leave out.
        self._arrays: dict[str, np.ndarray] = {}
        self._named_bests: dict[int, tuple[str, np.ndarray]] = {}  # By id, which holding the array keeps.
        self._at_first = {name: self._attributes(callback) for name, callback in self._callbacks.items()}
        self._held_back: dict[str, tuple[Any, Any]] = {}  # The value that it has instead, and its own.
        self._restored: set[tuple[str, str]] = set()

    def _name_of(self, array: np.ndarray) -> str:
        """By its content. EarlyStopping never changes its weights in place, so they are read only once."""
        if id(array) in self._named_bests:
            return self._named_bests[id(array)][0]
        digest = hashlib.sha256(np.ascontiguousarray(array).data).hexdigest()
        return f"{array.shape} {array.dtype} {digest[:12]}"

    def _is_clone(self, layer: keras.Layer) -> bool:
        """Returns whether `clone_model` makes it again, as it does the copy in which the best is kept."""
        if self._model is None or type(layer) is not type(self._model):
            return False
        if id(layer) not in self._clones:
            own, other = (describe_model(one, for_predicting=True).facts for one in (layer, self._model))
            self._clones[id(layer)] = (
                layer,
                all(key.endswith(".trainable") for key in firm_changes(own, other)),
            )
        return self._clones[id(layer)][1]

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
        if depth > DEEPEST:
            raise _NotPlainError
        if isinstance(value, list | deque):
            return [self._encoded(item, name, depth + 1) for item in value]
        if type(value) is tuple:
            return {"tuple": [self._encoded(item, name, depth + 1) for item in value]}
        if type(value) is set:
            return {"set": sorted((self._encoded(item, name, depth + 1) for item in value), key=str)}
        if type(value) is datetime.datetime:
            return {"moment": value.isoformat()}
        if isinstance(value, GENERATORS) and not depth and not isinstance(value, random.SystemRandom):
            return {"generator": self._encoded(_state_of(value))}
        if _is_frame(value) and size_of(value) <= MOST_SHARED_VALUES:
            return {"frame": self._encoded(value.to_dict("tight"), name, depth)}
        if isinstance(value, dict):
            return {"dict": self._entries(value, depth + 1)}
        if is_plain_object(value):
            return {"object": self._entries(vars(value), depth + 1)}
        if isinstance(value, keras.Layer) and not set(map(id, value.weights)) <= self._saved_weights:
            weights = [self._encoded(weight) for weight in value.weights]
            return {"weights": weights, "is_clone": self._is_clone(value)}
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

    def _unsaved(self, name: str, saved: Collection[str]) -> list[str]:
        """Names what a callback of the user's has come to hold that no checkpoint can."""
        if name not in self._held_at_first:
            return []
        at_first, lost = self._held_at_first[name], []
        for key, value in _values_of(self._callbacks[name]).items():
            if key in _NOT_SAVED or value is at_first.get(key):
                continue
            if isinstance(value, keras.Layer):  # Its weights are saved, but only a clone can be made again.
                is_lost = key in saved and not self._is_clone(value)
            else:
                is_lost = not (
                    key in saved or callable(value) or isinstance(value, str | io.IOBase | os.PathLike)
                )
            if is_lost:
                lost.append(f"callbacks.{name}.{key} (a {type(value).__name__} that the fit has made)")
        return lost

    def not_made_again(self, unsaved: Collection[str]) -> list[str]:
        """Returns those of an earlier `unsaved` that the callbacks have not made anew at their beginning."""
        if unsaved:
            self.save()
        return sorted(set(unsaved) - set(self.unsaved))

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
        self.unsaved = []
        for name, callback in self._callbacks.items():
            at_first, now = self._at_first[name], self._attributes(callback)
            self.unsaved += self._unsaved(name, now)
            changed[name] = {
                key: _without_unchanged(value, at_first.get(key))
                for key, value in now.items()
                if key not in at_first or at_first[key] != value or (name, key) in self._restored
            }
        if self._held_back:
            changed[_SHARED] |= self._still_held_back()
        text = str(changed)
        return changed, {name: array for name, array in self._arrays.items() if name in text}

    def _decoded(self, value: Any, arrays: Mapping[str, np.ndarray]) -> Any:
        if isinstance(value, list):
            return [self._decoded(item, arrays) for item in value]
        if not isinstance(value, dict):
            return value
        if value == _UNCHANGED:
            return _UNCHANGED
        if "array" in value:
            return arrays[value["array"]].copy()
        if "values" in value:
            return np.array(value["values"], value["dtype"]).reshape(value["shape"])
        if "weights" in value:
            return _Weights(
                self._decoded(value["weights"], arrays), self._model if value.get("is_clone") else None
            )
        ((kind, content),) = value.items()
        return _MAKERS[kind](self._decoded(content, arrays))

    def hold_back(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        """Returns `saved` without what the step must be traced without, as it was in the first epoch."""
        if _SHARED not in self._callbacks or self._model is None:
            return dict(saved)
        shared, values = self._callbacks[_SHARED], saved.get(_SHARED, {})
        without_arrays = [key for key, own in values.items() if "'array'" not in str(own)]
        keys = shared.fixed_by_tracing(without_arrays, self._model)
        self._held_back = {key: (shared[key].get(), values[key]) for key in keys}
        return {**saved, _SHARED: {key: own for key, own in values.items() if key not in keys}}

    def _still_held_back(self) -> dict[str, Any]:
        """One that a callback has set meanwhile keeps that value."""
        shared = self._callbacks[_SHARED]
        return {
            key: own
            for key, (instead, own) in self._held_back.items()
            if np.array_equal(shared[key].get(), instead)
        }

    def release(self) -> None:
        """Restores what was held back."""
        if self._held_back:
            self.restore({_SHARED: self._still_held_back()}, {})
            self._held_back = {}

    def restore(self, saved: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> list[str]:
        """Returns the names of what has no place to go, such as a model that the callback has not made."""
        lost = []
        for name, callback in self._callbacks.items():
            held = _values_of(callback)
            for key, value in saved.get(name, {}).items():
                self._restored.add((name, key))
                try:
                    merged = _merged(held.get(key), self._decoded(value, arrays))
                except _NotPlainError:
                    lost.append(f"callbacks.{name}.{key}")
                    continue
                if not isinstance(callback, OutsideState):
                    setattr(callback, key, merged)
                elif key in callback:
                    callback[key].set(merged)
        return lost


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


def _holds_secret(key: Any, item: Any) -> bool:
    return HIDDEN in str(redacted([key, {str(key): item}]))


def _merged(held: Any, value: Any) -> Any:
    """Into the object that is held where that can be, since the script or the loss may hold it too."""
    if value is _UNCHANGED:
        return held
    if isinstance(value, _Weights):
        if not isinstance(held, keras.Layer) and value.original is not None:
            with global_generators_borrowed():
                held = keras.models.clone_model(value.original)
        if not isinstance(held, keras.Layer):
            raise _NotPlainError
        held.set_weights(value.values)
    elif isinstance(value, _GeneratorState):
        _set_state(held, value.state)
    elif isinstance(held, set) and isinstance(value, set):
        held.clear()
        held.update(value)
    elif isinstance(value, _Attributes):
        if not is_plain_object(held):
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
