"""The private parts of Keras through which a layer or a metric is rebuilt from its attributes.

Format 2 kept them in that way. tests/released/test_format_2.py holds their contracts.
"""

from typing import Any

import keras
from keras.src.models.functional import Functional
from keras.src.saving import serialization_lib

from hvdtrain.upstream.keras_internals import child_layers, own_weights

_SET_BY_USERS = (
    *("_input_spec", "_supports_masking", "supports_jit", "_auto_config", "_build_shapes_dict"),
    *("_convert_input_args", "_allow_non_tensor_positional_args"),
    *("_call_context_args", "_call_has_context_arg"),
)


def _base_of(kind: type) -> type:
    bases = (Functional, keras.Sequential, keras.Model, keras.Layer, keras.Metric)
    return next(base for base in bases if issubclass(kind, base))


def members(layer: keras.Layer) -> list[Any]:
    return [*own_weights(layer), *child_layers(layer)]


def initialize(value: Any, settings: dict[str, Any], ends: tuple[Any, Any] | None) -> None:
    """Runs Keras's part of an object's `__init__`. `ends` are a functional model's inputs and outputs."""
    base: Any = _base_of(type(value))
    if base is keras.Metric:
        base.__init__(value, **settings)
        return
    if base is Functional and ends:
        base.__init__(value, *ends, name=settings["name"])
    else:
        base.__init__(value, name=settings["name"])
    # The setters are avoided, since they would pass these values on to the inner layers.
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
