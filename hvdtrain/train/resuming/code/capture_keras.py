"""Capturing Keras's objects: a library's by its config, and a user's by its attributes.

So a layer needs no `get_config`, and a `Lambda` keeps its function as source.
"""

import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from hvdtrain.train.hook import Hook
from hvdtrain.train.resuming.code.capture import Capture, is_library_class
from hvdtrain.train.resuming.code.object_graph import ObjectNode
from hvdtrain.train.run import Run
from hvdtrain.train.task import Task
from hvdtrain.upstream import keras_objects
from hvdtrain.upstream.keras_internals import all_layers, own_weights

_MOST_INITIAL_VALUES = 1000
# Attributes of hooks and tasks that are saved elsewhere, or that `build` makes again.
_OURS = ("state", "assets", "model_inputs", "_heads")


def _is_plain_functional(layer: keras.Layer) -> bool:
    return type(layer) is keras_objects.Functional


def _adapters_inside(layer: keras.Layer) -> list[tuple[int, int, int]]:
    """The place, rank and alpha of each inner layer with LoRA, which the outer one's config does not tell."""
    return [
        (place, inner.lora_rank, inner.lora_alpha)
        for place, inner in enumerate(all_layers(layer))
        if place and getattr(inner, "lora_enabled", False)
    ]


def _assets_of(layer: keras.Layer) -> dict[str, np.ndarray]:
    """The files that it would put into a saved model, such as a tokenizer's. Keras's own are in `tables`."""
    if not hasattr(layer, "save_assets") or type(layer).__module__.startswith("keras."):
        return {}
    with tempfile.TemporaryDirectory() as folder:
        layer.save_assets(folder)
        return {
            file.name: np.fromfile(file, np.uint8)
            for file in sorted(Path(folder).iterdir())
            if file.is_file()
        }


class KerasCapture(Capture):
    """The values of the weights of `model` are left out, since the checkpoint has them."""

    def __init__(self, model: keras.Model | None = None) -> None:
        super().__init__()
        layers = all_layers(model) if model is not None else []
        self._saved = {id(weight) for layer in layers for weight in own_weights(layer)}
        self._tensors: dict[int, int] = {}  # The numbers of the symbolic ones, in the wiring under way.
        # A library's layer makes its members itself, so others that use them must get those.
        self._makers: dict[int, tuple[keras.Layer, int]] = {}
        for layer in layers:
            if is_library_class(type(layer)) and not _is_plain_functional(layer):
                for place, member in enumerate(keras_objects.members(layer)):
                    self._makers.setdefault(id(member), (layer, place))
        self._configuring: set[int] = set()

    def __call__(self, value: Any) -> int:
        if isinstance(value, keras.KerasTensor) and id(value) in self._tensors:
            return self.add(ObjectNode("tensor", str(self._tensors[id(value)])))
        maker, place = self._makers.get(id(value), (None, 0))
        if maker is None or id(maker) in self._configuring or self.has_seen(value):
            return super().__call__(value)
        maker_number = self(maker)
        if self.has_seen(value):  # It was given to the maker, as to a wrapper.
            return super().__call__(value)
        number = super().__call__(value)
        self.graph.nodes[number].parts |= {"(made by)": maker_number, "(place)": self(place)}
        return number

    def class_node(self, kind: type) -> ObjectNode:
        node = super().class_node(kind)
        if (name := keras.saving.get_registered_name(kind)) != kind.__name__:
            node.parts["(registered)"] = self(name)
        return node

    def function_node(self, function: Any) -> ObjectNode:
        node = super().function_node(function)
        if (name := keras.saving.get_registered_name(function)) != function.__name__:
            node.parts["(registered)"] = self(name)
        return node

    def object_node(self, value: Any) -> ObjectNode:
        is_stock = is_library_class(type(value))
        if isinstance(value, keras_objects.Held):
            return ObjectNode("held", parts=self.parts({"(value)": value.value}))
        if keras_objects.is_tracked_container(value):
            return self.container(value)
        if isinstance(value, keras.Variable):
            return self._variable(value)
        if isinstance(value, tf.Variable):
            return self.call(tf.Variable, value.numpy(), trainable=value.trainable)
        if isinstance(value, tf.Tensor):
            return self.call(tf.constant, value.numpy(), value.dtype.name)
        if isinstance(value, keras.KerasTensor | Run | tf.data.Dataset):
            raise TypeError("It has no meaning in another process.")
        if isinstance(value, keras.Layer):
            return self._layer(value)
        if isinstance(value, keras.initializers.Constant) and np.size(value.value) > _MOST_INITIAL_VALUES:
            return self.call(keras.initializers.Zeros)
        if isinstance(value, keras.Optimizer):
            node = self._configured(value)
            node.parts |= self.parts({"(no decay)": keras_objects.decay_exclusions(value)})
            return node
        if isinstance(value, keras.Operation) or (is_stock and hasattr(value, "from_config")):
            with suppress(NotImplementedError):
                return self._configured(value)
        if isinstance(value, keras.Metric):
            return self._by_attributes(value)
        if isinstance(value, keras.Loss):
            return self.instance(value, vars(value))
        if isinstance(value, Hook | Task):
            return self.instance(
                value, {name: item for name, item in vars(value).items() if name not in _OURS}
            )
        return super().object_node(value)

    def _configured(self, value: Any) -> ObjectNode:
        config = keras_objects.config_of(value)
        self._configuring.add(id(value))
        try:
            return ObjectNode("configured", parts=self.parts({"(class)": type(value), **config}))
        finally:
            self._configuring.remove(id(value))

    def _layer(self, layer: keras.Layer) -> ObjectNode:
        node = None
        if is_library_class(type(layer)) and not _is_plain_functional(layer):
            with suppress(NotImplementedError):
                node = self._stock_layer(layer)
        node = node or self._by_attributes(layer)
        if wiring := keras_objects.wiring_of(layer):
            node.parts["(wiring)"] = self._wiring(wiring)
        return node

    def _stock_layer(self, layer: keras.Layer) -> ObjectNode:
        node = self._configured(layer)
        weights = own_weights(layer)
        further: dict[str, Any] = {
            "(build)": layer.get_build_config() if layer.built else None,
            "(activity_regularizer)": layer.activity_regularizer,
            "(regularizers)": [weight.regularizer for weight in weights],
            "(constraints)": [weight.constraint for weight in weights],
        }
        if adapters := _adapters_inside(layer):
            further["(lora)"] = adapters
        if assets := _assets_of(layer):
            further["(assets)"] = assets
        if any(id(weight) not in self._saved for weight in layer.weights):
            further["(values)"] = [np.asarray(weight.numpy()) for weight in layer.weights]
        node.parts |= self.parts(further)
        return node

    def _by_attributes(self, value: keras.Layer | keras.Metric) -> ObjectNode:
        ours = {
            "(class)": type(value),
            "(settings)": keras_objects.base_settings(value),
            "(tracked)": keras_objects.tracked(value),
        }
        return ObjectNode("layer", parts=self.parts(ours | keras_objects.own_attributes(value)))

    def _variable(self, variable: keras.Variable) -> ObjectNode:
        settings = {
            "shape": tuple(variable.shape),
            "dtype": variable.dtype,
            "trainable": variable.trainable,
            "name": variable.name,
            "regularizer": variable.regularizer,
            "constraint": variable.constraint,
        }
        if id(variable) not in self._saved:
            settings["(values)"] = np.asarray(variable.numpy())
        return ObjectNode("variable", parts=self.parts(settings | keras_objects.variable_settings(variable)))

    def _wiring(self, wiring: keras_objects.Wiring) -> int:
        operations = [self(step.operation) for step in wiring.steps]  # They may have wirings of their own.
        tensors = [
            *keras.tree.flatten(wiring.inputs),
            *(made for step in wiring.steps for made in step.outputs),
        ]
        outer, self._tensors = self._tensors, {id(tensor): place for place, tensor in enumerate(tensors)}
        try:
            parts = {
                "(inputs)": self(
                    [keras_objects.input_settings(tensor) for tensor in keras.tree.flatten(wiring.inputs)]
                ),
                "(takes)": self(_fresh(wiring.inputs)),
                "(gives)": self(_fresh(wiring.outputs)),
            }
            for place, step in enumerate(wiring.steps):
                given = self.parts({"(arguments)": _fresh(step.arguments), **_fresh(step.keywords)})
                parts[str(place)] = self.add(ObjectNode("call", parts={"(maker)": operations[place]} | given))
        finally:
            self._tensors = outer
        return self.add(ObjectNode("wiring", parts=parts))


def _fresh(structure: Any) -> Any:
    """New containers, since two models may share a call and number its tensors differently."""
    if isinstance(structure, Mapping):
        return {key: _fresh(item) for key, item in structure.items()}
    if isinstance(structure, list):
        return [_fresh(item) for item in structure]
    return tuple(_fresh(item) for item in structure) if isinstance(structure, tuple) else structure
