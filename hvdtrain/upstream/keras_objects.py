"""The private parts of Keras through which its objects are taken apart and put together again.

tests/train/test_kept_code.py holds their contracts.
"""

import itertools
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras.src.models.functional import Functional
from keras.src.saving import object_registration, serialization_lib

from hvdtrain.upstream.keras_internals import child_layers, own_weights

# Configs


@dataclass
class Held:
    """A live object inside a config, where Keras would have put its serialized form."""

    value: Any


def _stand_in(name: str) -> dict[str, Any]:
    """Keras looks a function up among the custom objects, and takes whatever it finds."""
    return {"module": "builtins", "class_name": "function", "config": name, "registered_name": "function"}


def _mapped(config: Any, change: Any) -> Any:
    config = change(config)
    if isinstance(config, dict):
        return {key: _mapped(value, change) for key, value in config.items()}
    if isinstance(config, list):
        return [_mapped(value, change) for value in config]
    return tuple(_mapped(value, change) for value in config) if isinstance(config, tuple) else config


def config_of(value: Any) -> dict[str, Any]:
    """Its `get_config()`, with each object, function or array inside it as a `Held`."""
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

    serialization_lib.serialize_keras_object = hold
    try:
        if isinstance(value, keras.layers.Lambda):  # Its own config holds bytecode.
            own = {"function": value.function, "output_shape": value._output_shape, "mask": value.mask}
            config = keras.Layer.get_config(value) | own | {"arguments": dict(value.arguments)}
        else:
            config = value.get_config()
    finally:
        serialization_lib.serialize_keras_object = serialize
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
    except TypeError:  # As TextVectorization, which gives a function as it is and takes it serialized.
        return make({key: Held(value) if callable(value) else value for key, value in config.items()})


def register(value: Any, name: str) -> None:
    """As `register_keras_serializable`, without displacing the user's own."""
    object_registration.GLOBAL_CUSTOM_OBJECTS.setdefault(name, value)
    object_registration.GLOBAL_CUSTOM_NAMES[value] = name


def decay_exclusions(optimizer: keras.Optimizer) -> str:
    """The names given to `exclude_from_weight_decay`."""
    pattern = getattr(optimizer, "_exclude_from_weight_decay_pattern", None)
    return "|".join(sorted(pattern.pattern.split("|"))) if pattern else ""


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
    """The calls of a functional or sequential model, in the order in which it makes them."""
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


def input_settings(tensor: keras.KerasTensor) -> dict[str, Any]:
    """The arguments of the `keras.Input` that made it."""
    config = tensor._keras_history.operation.get_config()
    return config | {"batch_shape": tuple(config["batch_shape"])}


# Layers and metrics by their attributes

_SET_BY_USERS = (
    *("_input_spec", "_supports_masking", "supports_jit", "_auto_config", "_build_shapes_dict"),
    *(
        "_convert_input_args",
        "_allow_non_tensor_positional_args",
        "_call_context_args",
        "_call_has_context_arg",
    ),
)
_SET_LATER = (
    *("optimizer", "history", "stop_training", "stop_evaluating", "stop_predicting", "_eval_epoch_iterator"),
    *(
        "_compile_loss",
        "_compile_metrics",
        "_compile_config",
        "_loss_tracker",
        "_initial_epoch",
        "_compiled_trainable_state",
        "_tracked",
    ),
    *("_saved_model_inputs_spec", "_saved_model_arg_spec", "_auto_config_error_args", "_input_shape_arg"),
)
_STORES = (
    "trainable_variables",
    "non_trainable_variables",
    "layers",
    "metrics",
    "seed_generators",
    "variables",
)


@cache
def _kept_by_keras(base: type) -> frozenset[str]:
    if base is Functional:
        tensor = keras.Input((1,), name="blank")
        blank = Functional(tensor, keras.layers.Identity(name="same")(tensor), name="blank")
    else:
        blank = base(name="blank")
    return frozenset({*vars(blank), *_SET_LATER} - set(_SET_BY_USERS))


def _base_of(kind: type) -> type:
    bases = (Functional, keras.Sequential, keras.Model, keras.Layer, keras.Metric)
    return next(base for base in bases if issubclass(kind, base))


def own_attributes(value: keras.Layer | keras.Metric) -> dict[str, Any]:
    """Those that its own class gave it, as opposed to Keras's bookkeeping."""
    theirs = _kept_by_keras(_base_of(type(value)))
    own = {name: item for name, item in vars(value).items() if name not in theirs and name[:6] != "_self_"}
    if own.get("_auto_config") is not None:
        own["_auto_config"] = own["_auto_config"].config
    if isinstance(value, keras.Model) and not value.compiled and value.loss is not None:
        own["loss"] = value.loss
    return own


def base_settings(value: keras.Layer | keras.Metric) -> dict[str, Any]:
    if isinstance(value, keras.Metric):
        return {"name": value.name, "dtype": value.dtype}
    return {
        "name": value.name,
        "dtype": value.dtype_policy.name,
        "trainable": value.trainable,
        "autocast": value.autocast,
        "activity_regularizer": value.activity_regularizer,
        "built": value.built,
    }


def tracked(value: keras.Layer | keras.Metric) -> dict[str, list[Any]]:
    """Its weights, layers and metrics in Keras's order, on which the order of a checkpoint depends."""
    found = {store: list(getattr(value, f"_{store}")) for store in _STORES if store in value._tracker.config}
    if isinstance(value, keras.Model):
        compiled = [vars(value).get(name) for name in _SET_LATER]
        found["metrics"] = [own for own in found["metrics"] if not any(own is other for other in compiled)]
    if isinstance(value, Functional):  # Its wiring brings them.
        found["layers"] = [layer for layer in found["layers"] if layer not in value.operations]
    return found


def members(layer: keras.Layer) -> list[Any]:
    return [*own_weights(layer), *child_layers(layer)]


def is_tracked_container(value: Any) -> bool:
    """Keras and TensorFlow wrap the lists and dicts that a layer holds."""
    is_theirs = type(value).__name__.startswith(("Tracked", "ListWrapper", "_DictWrapper", "_TupleWrapper"))
    return is_theirs and isinstance(value, list | tuple | dict | set)


def variable_settings(variable: keras.Variable) -> dict[str, Any]:
    return {"autocast": variable._autocast, "aggregation": variable.aggregation}


def initialize(value: Any, settings: dict[str, Any], ends: tuple[Any, Any] | None) -> None:
    """Keras's part of `__init__`. `ends` are the inputs and outputs of a functional model."""
    base: Any = _base_of(type(value))
    if base is keras.Metric:
        base.__init__(value, **settings)
        return
    if base is Functional and ends:
        base.__init__(value, *ends, name=settings["name"])
    else:
        base.__init__(value, name=settings["name"])
    # Not through the setters, which would pass them on to its layers.
    value._trainable = settings["trainable"]
    value._dtype_policy = keras.dtype_policies.get(settings["dtype"])
    value.autocast = settings["autocast"]
    value.activity_regularizer = settings["activity_regularizer"]


def fill(value: Any, stores: dict[str, list[Any]], attributes: dict[str, Any], is_built: bool) -> None:
    for store, items in stores.items():
        for item in items:
            if store == "layers" and isinstance(value, keras.Sequential):
                value.add(item, rebuild=False)
            elif id(item) not in value._tracker.stored_ids[store]:
                value._tracker.add_to_store(store, item)
    for name, item in attributes.items():
        if name == "_auto_config" and item is not None:
            item = serialization_lib.SerializableDict(**item)
        if name in _SET_BY_USERS:
            vars(value)[name] = item
        else:
            setattr(value, name, item)
    if isinstance(value, keras.Sequential):
        value._maybe_rebuild()
    if is_built:
        value.built = True
