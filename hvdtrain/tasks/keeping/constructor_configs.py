"""Gives a config to a user's layer that has none: the arguments of its constructor.

Keras notes those only if they are plain. Any other is looked for under its own name among the attributes.
"""

import argparse
import dataclasses
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import keras

from hvdtrain.config.libraries import is_library_class
from hvdtrain.train.resuming.describing.instructions import reading_of
from hvdtrain.upstream import keras_objects
from hvdtrain.upstream.patching import replaced, wrapped

_NAMESPACE = "(namespace)"


def is_users_method(kind: type, method: str) -> bool:
    """Returns whether the class gets this method from the user's code, and not from a library."""
    return not is_library_class(next(base for base in kind.__mro__ if method in vars(base)))


def _lacks_config(kind: Any) -> bool:
    is_layer = isinstance(kind, type) and issubclass(kind, keras.Layer)
    return is_layer and is_users_method(kind, "__init__") and not is_users_method(kind, "get_config")


def _attributes_read_by(kind: type) -> set[str]:
    methods = (own for base in kind.__mro__ if not is_library_class(base) for own in vars(base).values())
    return set().union(*(reading_of(own.__code__).attributes for own in filter(inspect.isfunction, methods)))


def _argument(layer: keras.Layer, parameter: inspect.Parameter) -> Any:
    """Returns the value that the layer has kept of a constructor's parameter, or else the default.

    Of a namespace or dataclass, such as a script's arguments, it takes only the attributes that the class
    reads.
    """
    spellings = (parameter.name, f"_{parameter.name}", f"_{type(layer).__name__}__{parameter.name}")
    names = [name for name in spellings if hasattr(layer, name)]
    if not names and parameter.default is parameter.empty:
        raise NotImplementedError(f"{type(layer).__name__} does not keep its argument {parameter.name}.")
    value = getattr(layer, names[0]) if names else parameter.default
    if not (isinstance(value, argparse.Namespace | SimpleNamespace) or dataclasses.is_dataclass(value)):
        return value
    read = _attributes_read_by(type(layer))
    return {_NAMESPACE: {name: own for name, own in vars(value).items() if name in read}}


def _get_config(layer: keras.Layer) -> dict[str, Any]:
    if (arguments := keras_objects.plain_arguments(layer)) is None:
        parameters = list(inspect.signature(type(layer).__init__).parameters.values())[1:]
        named = [own for own in parameters if own.kind not in (own.VAR_KEYWORD, own.VAR_POSITIONAL)]
        arguments = {own.name: _argument(layer, own) for own in named if own.name != "name"}
    return {
        "arguments": keras.saving.serialize_keras_object(arguments),
        "name": layer.name,
        "dtype": layer.dtype_policy.name,
    }


def _from_config(kind: Any, config: dict[str, Any], custom_objects: Any = None) -> keras.Layer:
    arguments = keras_objects.deserialized_inside(config["arguments"])
    for name, value in arguments.items():
        if isinstance(value, dict) and _NAMESPACE in value:
            arguments[name] = argparse.Namespace(**value[_NAMESPACE])
    layer = kind(**arguments)
    layer.name = config["name"]
    if layer.dtype_policy.name != config["dtype"]:
        layer.dtype_policy = config["dtype"]
    return layer


def _build_if_callable(build: Callable[..., None], model: keras.Model, config: Any) -> None:
    """Builds the model, unless it has no `call`, as with a GAN that only trains the models inside it."""
    if type(model).call is not keras.Model.call:
        build(model, config)


@contextmanager
def constructor_configs(definitions: Iterable[Any]) -> Iterator[None]:
    with ExitStack() as patches:
        for kind in list(filter(_lacks_config, dict.fromkeys(definitions))):
            patches.enter_context(replaced(kind, "get_config", _get_config))
            patches.enter_context(replaced(kind, "from_config", classmethod(_from_config)))
        patches.enter_context(wrapped(keras.Model, "build_from_config", _build_if_callable))
        yield
