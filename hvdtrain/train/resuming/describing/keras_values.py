"""Describes the objects of Keras and TensorFlow: a library's by its config, and a user's by its code."""

import inspect
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from hvdtrain.config.libraries import is_library_class, is_library_module
from hvdtrain.formats.source import Arrays
from hvdtrain.formats.storage.contents import FileContents
from hvdtrain.runs.checkpoints.stable_names import named_layers, named_weights
from hvdtrain.train.hook import Hook
from hvdtrain.train.resuming.describing.digests import array_text, digest_of, sketch_of
from hvdtrain.train.resuming.describing.functions import FunctionGraph
from hvdtrain.train.resuming.describing.instructions import reading_of
from hvdtrain.train.resuming.describing.users_code import CodeDescriber
from hvdtrain.train.splitting.graph import PYTHON_CALLS
from hvdtrain.train.task import Task
from hvdtrain.upstream import keras_objects, tensorflow_datasets
from hvdtrain.upstream.keras_internals import own_weights, stored
from hvdtrain.upstream.tensorflow_internals import on_host, python_behind

_SETTING = re.compile(r"[A-Za-z][\w.]{0,30}")  # Such as the name of an activation.
_NO_SETTINGS = {"self", "name", "verbose", "model", "layers", "inputs", "outputs", "metrics", "dtype"}
_OF_KERAS = ("name", "built", "compiled", "history", "optimizer", "loss", "build", "stop_training", "call")
_ABOUT_SPEED = {"workers", "use_multiprocessing", "max_queue_size", "jit_compile"}
_BUILD_PATHS = {"StringJoin", "ReduceJoin", "StringFormat", "StaticRegexReplace", "RegexReplace"}
_READ_FILES = re.compile(
    r"ReadFile|MatchingFiles.*|(TFRecord|TextLine|FixedLengthRecord|CSV|Sql|Load)Dataset.*"
)


@cache
def arguments_of_library(kind: Any) -> frozenset[str]:
    """Returns the names of the arguments that the constructors of a class's library bases take."""
    names: set[str] = set()
    for base in filter(is_library_class, kind.__mro__[:-1]):
        with suppress(TypeError, ValueError):
            parameters = inspect.signature(base.__init__).parameters.values()
            names |= {own.name for own in parameters if own.kind not in (own.VAR_KEYWORD, own.VAR_POSITIONAL)}
    return frozenset(names - _NO_SETTINGS - _ABOUT_SPEED)


def _is_numeric(variable: Any) -> bool:
    dtype = tf.as_dtype(variable.dtype)
    return dtype.is_floating or dtype.is_integer or dtype.is_bool


class KerasDescriber(CodeDescriber):
    """Describes Keras and TensorFlow objects as well as the user's code.

    The model under training, and its layers and weights, are known by place wherever they are used.
    """

    def __init__(self, model: keras.Model, contents: FileContents | None = None) -> None:
        super().__init__(contents)
        self._model = model
        self._is_in_config = False
        self.reads_length = False  # Whether a callback looks at the number of epochs.
        self.label(model, "the model")
        # Their names may hold numbers that Keras gives out anew in each process.
        for place, (_, layer) in enumerate(named_layers(model), 1):
            self.label(layer, f"layer {place}")
        for place, weight in enumerate(named_weights(model).values(), 1):
            self.label(weight, f"weight {place}")

    def add_model(self) -> None:
        self._layer("model", self._model)
        for name, layer in named_layers(self._model):
            self._layer(f"layers.{name}", layer)

    def parts_of_model(self) -> dict[str, Any]:
        layers = {f"layer {place}": layer for place, (_, layer) in enumerate(named_layers(self._model), 1)}
        optimizer = getattr(self._model, "optimizer", None)
        return {"the model": self._model, **layers, **({"the optimizer": optimizer} if optimizer else {})}

    def add_uses_of_model(self) -> None:
        """Describes the user's attributes and methods on the model's parts that the code may use.

        No trace shows those.
        """
        done = set(_OF_KERAS)
        while names := self.attributes_read - done:
            done |= names
            for key, part in self.parts_of_model().items():
                for name in sorted(names - arguments_of_library(part.__class__)):
                    self._add_member(f"{key}.{name}", part, name)

    def _add_member(self, key: str, part: Any, name: str) -> None:
        member = inspect.getattr_static(part, name, None)
        if name not in vars(part):
            holder = next((base for base in type(part).__mro__ if name in vars(base)), object)
            if is_library_class(holder):
                return
            member = getattr(member, "fget", getattr(member, "__func__", member))
        # The variables are among the starting values.
        if member is not None and not isinstance(member, keras.Variable | tf.Variable | keras.Metric):
            self.met[key] = member
            self.add(key, member)

    def add_optimizer(self, key: str, optimizer: keras.Optimizer) -> None:
        self.add(key, optimizer)
        self.label(optimizer, key)
        if not is_library_class(type(optimizer)):
            self.add(f"{key}.learning_rate", keras_objects.rate_setting(optimizer))

    def variable(self, key: str, variable: Any) -> None:
        if _is_numeric(variable):
            self.facts.sketches[key] = sketch_of(on_host(tf.identity(stored(variable))))
        else:
            self.array(key, np.asarray(variable.numpy()))

    def text(self, key: str, text: str) -> None:
        if self._is_in_config and _SETTING.fullmatch(text):
            self.facts.firm[key] = text
        else:
            super().text(key, text)

    def visit_object(self, key: str, value: Any) -> None:
        was_in_config = self._is_in_config
        self._is_in_config &= isinstance(value, list | tuple | dict)
        if isinstance(value, keras_objects.Held):
            self.visit(key, value.value)
        elif isinstance(value, keras.Variable | tf.Variable):
            self.variable(key, value)
        elif isinstance(value, tf.Tensor) and tf.is_symbolic_tensor(value):
            self.facts.firm[key] = "a tensor of a trace"
        elif isinstance(value, tf.Tensor) and value.dtype not in (tf.resource, tf.variant):
            self.array(key, np.asarray(value.numpy(), value.dtype.as_numpy_dtype))
        elif isinstance(value, tf.RaggedTensor | tf.SparseTensor):
            self.items(key, tf.nest.flatten(value, expand_composites=True))
        elif isinstance(value, tf.DType | tf.TensorShape | tf.TypeSpec | keras.DTypePolicy):
            self.facts.firm[key] = str(value)
        elif isinstance(value, tf.data.Dataset):
            self._dataset(key, value)
        elif isinstance(value, keras.Layer):
            self._other_model(key, value)
        elif isinstance(value, keras.callbacks.Callback):
            self._callback(key, value)
        elif isinstance(value, Arrays):
            self.members(key, value.arrays)
        elif isinstance(value, Hook | Task | keras.utils.PyDataset) or _has_config(value):
            self._configured(key, value)
        else:
            super().visit_object(key, value)
        self._is_in_config = was_in_config

    def _configured(self, key: str, value: Any) -> None:
        kind = type(value)
        self.facts.firm[key] = kind.__name__ if is_library_class(kind) else "your class"
        if is_library_class(kind) and _has_config(value):
            with suppress(NotImplementedError):
                self._config(key, keras_objects.config_of(value))
                return
        if is_library_class(kind) and isinstance(value, keras.utils.PyDataset):
            self.instance(key, value, lambda name: not name.startswith("_") and name not in _ABOUT_SPEED)
        else:
            self.instance(key, value, self._settings_of(value))

    @staticmethod
    def _settings_of(value: Any) -> Callable[[str], bool]:
        """Returns a test of whether an attribute of the object counts as a setting.

        The arguments of its library's constructors count. So does a function that is set on the object, such
        as a `train_step`, since that takes the place of a method.
        """
        arguments = arguments_of_library(value.__class__)
        return lambda name: (
            name in arguments
            or (
                inspect.isroutine(vars(value).get(name))
                and hasattr(type(value), name)
                and name not in ("build", "loss")
            )
        )

    def _config(self, key: str, config: Mapping[str, Any]) -> None:
        self._is_in_config = True
        for name, setting in config.items():
            if name == "seed":  # Keras may draw it anew in each process.
                self.facts.loose[f"{key}.seed"] = str(setting)
            elif name not in ("name", "layers", "input_layers", "output_layers", "build_input_shape"):
                self.visit(f"{key}.{name}", setting)
        self._is_in_config = False

    def _layer(self, key: str, layer: keras.Layer) -> None:
        if wiring := keras_objects.wiring_of(layer):
            self._wiring(key, wiring)
        if type(layer) in (keras.Sequential, keras_objects.Functional):
            self.instance(key, layer, self._settings_of(layer))
        else:
            self._configured(key, layer)
        self.facts.firm[f"{key}.trainable"] = str(layer.trainable)
        self.facts.firm[f"{key}.dtype"] = layer.dtype_policy.name
        penalties = {weight.name: weight.regularizer for weight in own_weights(layer) if weight.regularizer}
        self.items(f"{key}.penalties", [*penalties.values(), *filter(None, [layer.activity_regularizer])])

    def _wiring(self, key: str, wiring: keras_objects.Wiring) -> None:
        tensors = [
            *keras.tree.flatten(wiring.inputs),
            *(made for step in wiring.steps for made in step.outputs),
        ]
        for place, tensor in enumerate(tensors):
            self.label(tensor, f"tensor {place}")
        calls = {
            str(place): [step.operation, step.arguments, step.keywords]
            for place, step in enumerate(wiring.steps)
        }
        outer = self.facts
        self.facts = outer.model_copy(update={"firm": {}})
        self.members(key, calls | {"ends": [wiring.inputs, wiring.outputs]})
        outer.firm[f"{key}.wiring"] = f"calls ({digest_of(self.facts.firm)})"
        self.facts = outer

    def _other_model(self, key: str, model: keras.Layer) -> None:
        """Describes a model other than the trained one, such as a teacher.

        No checkpoint holds its weights, so they count too.
        """
        layers = list(named_layers(model))
        for place, (_, layer) in enumerate(layers, 1):
            if id(layer) not in self._seen:
                self.label(layer, f"its layer {place}")
        self._layer(key, model)
        for name, layer in layers:
            self._layer(f"{key}.{name}", layer)
        for name, weight in named_weights(model).items():
            self.visit(f"{key}.{name}", weight)

    def _callback(self, key: str, callback: keras.callbacks.Callback) -> None:
        kind = type(callback)
        for function in self.instance(key, callback, self._settings_of(callback)):
            reading = reading_of(function.__code__)
            self.reads_length |= "params" in reading.attributes and "epochs" in reading.texts
        if isinstance(callback, keras.callbacks.EarlyStopping | keras.callbacks.ReduceLROnPlateau):
            self.visit(f"{key}.min_delta", abs(callback.min_delta))  # Keras turns its sign on first use.
        for base in filter(is_library_class, kind.__mro__[:-1]):
            self._use_of(key, base.__module__)

    def _dataset(self, key: str, dataset: tf.data.Dataset) -> None:
        stages = tensorflow_datasets.stages_of(dataset)
        functions = []
        self.facts.firm[key] = ", ".join(map(tensorflow_datasets.stage_of, stages))
        for place, stage in enumerate(stages):
            kind = tensorflow_datasets.stage_of(stage)
            settings = tensorflow_datasets.settings_of(stage)
            if not settings and len(tensorflow_datasets.stages_of(stage)) == 1:
                self.note_unknown(key, f"a {kind} dataset")
            for name, setting in settings.items():
                inner = f"{key}.{place}.{kind}.{name}"
                if isinstance(setting, tf.types.experimental.ConcreteFunction):
                    functions.append(FunctionGraph(setting))
                    self._map_function(inner, functions[-1])
                elif name.startswith("seed"):  # It follows the draws that came before it in this process.
                    self.facts.loose[inner] = digest_of(int(setting))
                else:
                    self.visit(inner, setting)
        self._require_named_files(key, functions)

    def _map_function(self, key: str, function: FunctionGraph) -> None:
        self.facts.firm[key] = f"a function ({function.digest()})"
        tokens = [node.attr["token"].s.decode() for node in function.nodes() if node.op in PYTHON_CALLS]
        for place, called in enumerate(map(python_behind, tokens)):
            if is_library_module(getattr(called, "__module__", None)) or called is None:
                self.note_unknown(key, "a call into Python")
            else:
                self.visit(f"{key}.python.{place}", called)
        for place, captured in enumerate(function.captures()):
            if captured is None:
                self.note_unknown(key, "a resource of TensorFlow")
            elif isinstance(captured, list):
                self.facts.firm[f"{key}.{place}"] = digest_of(list(map(array_text, captured)))
            elif _is_numeric(captured) and not captured.dtype.is_floating:  # A generator's state.
                self.facts.loose[f"{key}.{place}"] = array_text(captured.numpy())
            else:
                self.variable(f"{key}.{place}", captured)

    def _require_named_files(self, key: str, functions: list[FunctionGraph]) -> None:
        """Notes a pipeline's files as unknown, unless it names them and one reader gets those names."""
        nodes = [node for function in functions for node in function.nodes()]
        readers = {node.op for node in nodes if _READ_FILES.fullmatch(node.op)}
        reading = [place for place, own in enumerate(functions) if own.op_types & readers]
        nodes = [node for function in functions[: max(reading, default=0) + 1] for node in function.nodes()]
        builds_paths = any(
            node.op in _BUILD_PATHS or (node.op == "Add" and node.attr["T"].type == tf.string)
            for node in nodes
        )
        if readers and (builds_paths or len(readers) > 1 or not self._has_found_files):
            self.note_unknown(key, "files whose names it works out")


def _has_config(value: Any) -> bool:
    if isinstance(value, type | os.PathLike) or not hasattr(type(value), "get_config"):
        return False
    return any(base.__module__.startswith("keras") for base in type(value).__mro__)
