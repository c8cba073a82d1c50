"""A SavedModel whose `serve` gives what `predict` gives."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from hvdtrain.engine.task import Task
from hvdtrain.internals.keras_internals import declares_inputs, export_signature
from hvdtrain.tasks.model_inputs import ModelInputs


def _signatures(model: keras.Model, inputs: ModelInputs | None) -> list[list[Any]]:
    """The model's own and, if it declares no dtypes or prepares its inputs, the data's."""
    if inputs is None or (declares_inputs(model) and not inputs.has_preprocessor):
        return [export_signature(model)]

    def batch_of(spec: tf.TensorSpec, dtype: Any = None) -> tf.TensorSpec:
        return tf.TensorSpec((None, *spec.shape[1:]), dtype or spec.dtype)

    in_floats = tf.nest.map_structure(lambda spec: batch_of(spec, model.variable_dtype), inputs.specs)
    signatures = [[in_floats], [tf.nest.map_structure(batch_of, inputs.specs)]]
    if not inputs.has_preprocessor:
        with suppress(ValueError):  # Keras cannot infer one for every subclassed model.
            signatures.insert(0, export_signature(model))
    return signatures


def write_saved_model(task: Task, path: Path) -> None:
    model = task.model
    inputs: ModelInputs | None = getattr(task, "model_inputs", None)

    @tf.autograph.experimental.do_not_convert
    def serve(*arguments: Any) -> Any:
        x = arguments[0] if len(arguments) == 1 else list(arguments)
        # Keras's own export leaves `training` unset, which its augmenting layers take for True.
        return model(inputs(x) if inputs else x, training=False)

    archive = keras.export.ExportArchive()
    archive.track(model)
    signatures = _signatures(model, inputs)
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
