"""The private parts of Keras through which its objects are taken apart and put together again.

tests/train/test_kept_code.py holds their contracts.
"""

import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import FunctionType
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras.src import activations
from keras.src.models.functional import Functional
from keras.src.saving import object_registration, serialization_lib
from keras.src.utils import python_utils

from hvdtrain.upstream.patching import replaced

# Configs


@dataclass
class Held:
    """A live object inside a config, where Keras would have put its serialized form."""

    value: Any


def _stand_in(name: str) -> dict[str, Any]:
    """Returns the config of a function of this name, which stands in for any object.

    Keras looks a function up among the custom objects, and takes whatever it finds.
    """
    return {"module": "builtins", "class_name": "function", "config": name, "registered_name": "function"}


def _mapped(config: Any, change: Any) -> Any:
    config = change(config)
    if isinstance(config, dict):
        return {key: _mapped(value, change) for key, value in config.items()}
    if isinstance(config, list):
        return [_mapped(value, change) for value in config]
    return tuple(_mapped(value, change) for value in config) if isinstance(config, tuple) else config


def _lambda_config(layer: keras.layers.Lambda) -> dict[str, Any]:
    """Returns a Lambda's config with its functions as they are. Its own config would hold their bytecode."""
    functions = {"function": layer.function, "output_shape": layer._output_shape, "mask": layer.mask}
    return keras.Layer.get_config(layer) | functions | {"arguments": dict(layer.arguments)}


def config_of(value: Any) -> dict[str, Any]:
    """Returns an object's `get_config()`, with each object, function or array inside it as a `Held`."""
    serialize = serialization_lib.serialize_keras_object
    held: dict[str, Held] = {}

    def hold(inner: Any) -> Any:
        if (
            isinstance(inner, keras.DTypePolicy)
            and inner.quantization_mode is None
            and type(inner).__name__ != "DTypePolicyMap"
        ):
            return inner.name
        if not (callable(inner) or hasattr(inner, "get_config") or isinstance(inner, np.ndarray | tf.Tensor)):
            return serialize(inner)
        name = f"held>{len(held)}"
        held[name] = Held(inner)
        return _stand_in(name)

    def unwrap(part: Any) -> Any:
        name = part.get("config") if isinstance(part, dict) else part
        return held.get(name, part) if isinstance(name, str) else part

    def name_of(inner: Any) -> str:
        """Returns a held function's stand-in name, or else the registered name.

        Before 3.16, Keras puts an activation's own name back in the place of the stand-in's.
        """
        is_foreign = isinstance(inner, FunctionType) and inner not in activations.ALL_OBJECTS
        names = [name for name, own in held.items() if is_foreign and own.value is inner]
        return names[-1] if names else registered_name(inner)

    registered_name = object_registration.get_registered_name
    try:
        with (
            replaced(serialization_lib, "serialize_keras_object", hold),
            replaced(object_registration, "get_registered_name", name_of),
        ):
            config = _lambda_config(value) if isinstance(value, keras.layers.Lambda) else value.get_config()
    except AttributeError as error:
        if not type(value).__module__.startswith("keras_hub."):
            raise
        raise NotImplementedError from error  # Llama's inner layers read an attribute that they do not have.
    return _mapped(config, unwrap)


_held_numbers = itertools.count()


def from_config(kind: Any, config: dict[str, Any]) -> Any:
    objects = {}

    def wrap(part: Any) -> Any:
        if not isinstance(part, Held):
            return part
        name = f"held>{next(_held_numbers)}"
        objects[name] = part.value
        return _stand_in(name)

    def make(given: dict[str, Any]) -> Any:
        given = _mapped(given, wrap)
        with keras.saving.custom_object_scope(objects):
            return kind(**given) if kind is keras.layers.Lambda else kind.from_config(given)

    try:
        return make(config)
    except TypeError:  # TextVectorization, for one, gives a function as it is and takes it serialized.
        return make({key: Held(value) if callable(value) else value for key, value in config.items()})


def serialized(value: Any) -> Any:
    """Returns Keras's config of an object, in which a layer that two models share stays one layer."""
    with serialization_lib.ObjectSharingScope():
        return keras.saving.serialize_keras_object(value)


def deserialized(config: Any, custom_objects: Mapping[str, Any] | None = None) -> Any:
    """Makes an object from its config, in Keras's safe mode unless the caller vouches for custom objects."""
    is_safe = custom_objects is None
    with serialization_lib.ObjectSharingScope(), serialization_lib.SafeModeScope(is_safe):
        return keras.saving.deserialize_keras_object(config, dict(custom_objects or {}), safe_mode=is_safe)


def deserialized_inside(config: Any) -> Any:
    """Makes an object from its config inside a `from_config`, where the outer call's scopes still hold."""
    return keras.saving.deserialize_keras_object(config, safe_mode=False)


def plain_arguments(layer: keras.Layer) -> dict[str, Any] | None:
    """Returns a layer's constructor arguments, which Keras notes if they are numbers, texts or nests."""
    noted = getattr(layer, "_auto_config", None)
    return noted and dict(noted.config)


@contextmanager
def lambdas_by_name(name_of: Callable[[Any], str], named: Callable[[str], Any]) -> Iterator[None]:
    """Makes Keras write and read a lambda in a config by its name.

    Keras would write a lambda's bytecode and closure, and read it without its globals.
    """
    with (
        replaced(python_utils, "func_dump", lambda function: (name_of(function), None, None)),
        replaced(
            python_utils,
            "func_load",
            lambda name, **rest: named(name[0] if isinstance(name, list | tuple) else name),
        ),
        warnings.catch_warnings(action="ignore"),
    ):
        yield


def register(value: Any, name: str) -> None:
    """Registers an object as `register_keras_serializable` does, without displacing the user's own."""
    object_registration.GLOBAL_CUSTOM_OBJECTS.setdefault(name, value)
    object_registration.GLOBAL_CUSTOM_NAMES[value] = name


def rate_setting(optimizer: keras.Optimizer) -> Any:
    """Returns the optimizer's rate, which is a schedule, a function or a number."""
    rate = optimizer._learning_rate
    return float(rate.numpy()) if isinstance(rate, keras.Variable) else rate


def decay_exclusions(optimizer: keras.Optimizer, weights: Sequence[keras.Variable]) -> list[Any]:
    """Returns the names that `exclude_from_weight_decay` was given, and the places of its variables."""
    pattern = getattr(optimizer, "_exclude_from_weight_decay_pattern", None)
    keys = getattr(optimizer, "_exclude_from_weight_decay", ())
    places = [place for place, weight in enumerate(weights) if optimizer._var_key(weight) in keys]
    return [*(sorted(pattern.pattern.split("|")) if pattern else ()), *places]


# Wiring


class LayerCall(NamedTuple):
    operation: keras.Operation
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    outputs: list[keras.KerasTensor]


class Wiring(NamedTuple):
    inputs: Any
    steps: list[LayerCall]
    outputs: Any


def wiring_of(layer: keras.Layer) -> Wiring | None:
    """Returns the calls of a functional or sequential model in their order, or None for any other layer."""
    model = layer._functional if isinstance(layer, keras.Sequential) else layer
    if not isinstance(model, Functional):
        return None
    nodes = [node for _, level in sorted(model._nodes_by_depth.items(), reverse=True) for node in level]
    steps = [
        LayerCall(node.operation, node.arguments.args, node.arguments.kwargs, node.outputs)
        for node in nodes
        if node.operation is not None and not node.is_input
    ]
    return Wiring(model._inputs_struct, steps, model._outputs_struct)
