"""A SavedModel whose `serve` gives what `predict` gives."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from hvdtrain.tasks.keeping.keeping import with_open_sizes
from hvdtrain.tasks.keeping.traced import TracedModel
from hvdtrain.tasks.supervised.model_inputs import ModelInputs, has_preprocessor
from hvdtrain.tasks.trained.fitted import Fitted
from hvdtrain.tasks.trained.language.texts import as_samples
from hvdtrain.train.task import Task
from hvdtrain.upstream.keras_internals import declares_inputs, export_signature


def _in_float32(spec: tf.TensorSpec) -> tf.TensorSpec:
    return tf.TensorSpec(spec.shape, tf.float32, spec.name) if spec.dtype == tf.float64 else spec


def _signatures(model: keras.Model, inputs: ModelInputs | None) -> list[list[Any]]:
    """Returns the model's own signature and, if it declares no dtypes or prepares its inputs, the data's."""
    if inputs is None:
        own = export_signature(model)
        narrow = tf.nest.map_structure(_in_float32, own)  # `tf.constant` makes float32 tensors.
        return [own] if narrow == own else [own, narrow]
    if declares_inputs(model) and not inputs.has_preprocessor:
        return [export_signature(model)]

    def batch_of(spec: tf.TensorSpec, dtype: Any = None) -> tf.TensorSpec:
        return tf.TensorSpec((None, *spec.shape[1:]), dtype or spec.dtype)

    in_floats = tf.nest.map_structure(lambda spec: batch_of(spec, model.variable_dtype), inputs.specs)
    signatures = [[in_floats], [tf.nest.map_structure(batch_of, inputs.specs)]]
    if not inputs.has_preprocessor:
        with suppress(ValueError):  # Keras cannot infer one for every subclassed model.
            signatures.insert(0, export_signature(model))
    return signatures


def _signatures_of_fit(task: Fitted) -> list[list[Any]]:
    model = task.model
    if has_preprocessor(model):
        if hasattr(model.preprocessor, "tokenizer"):
            return [[tf.TensorSpec([None], tf.string)]]
        return [[tf.TensorSpec([None] * 4, dtype)] for dtype in (tf.float32, tf.uint8)]
    if declares_inputs(model) or not task.specs:
        return [export_signature(model)]
    return [[tf.nest.map_structure(with_open_sizes, task.specs)], [task.specs]]


def write_saved_model(task: Task, path: Path) -> None:
    model = task.model
    inputs: ModelInputs | None = getattr(task, "model_inputs", None)

    @tf.autograph.experimental.do_not_convert
    def serve(*arguments: Any) -> Any:
        x = arguments[0] if len(arguments) == 1 else list(arguments)
        if isinstance(task, Fitted):
            is_text = has_preprocessor(model) and getattr(x, "dtype", None) == tf.string
            return task.outputs_for(as_samples(model, x) if is_text else x)
        # Keras's own export leaves `training` unset, which its augmenting layers take for True.
        return model(inputs(x) if inputs else x, training=False)

    archive = keras.export.ExportArchive()
    archive.track(model)
    if isinstance(model, TracedModel):
        signatures = [[model.input_specs], [tf.nest.map_structure(_in_float32, model.input_specs)]]
    else:
        signatures = _signatures_of_fit(task) if isinstance(task, Fitted) else _signatures(model, inputs)
    if len(signatures) == 1:
        archive.add_endpoint("serve", serve, signatures[0])
    else:
        archive.add_endpoint("serve", _traced_for_each(serve, signatures))
    archive.write_out(str(path), verbose=False)


def _traced_for_each(serve: Callable[..., Any], signatures: list[list[Any]]) -> Any:
    function = tf.function(serve, autograph=False)
    failures = []
    for signature in signatures:
        try:
            function.get_concrete_function(*signature)
        except Exception as error:  # A model that takes ids need not take floats.
            failures.append(error)
    if len(failures) == len(signatures):
        raise failures[-1]
    return function
