"""A task rebuilt from a checkpoint, with its weights."""

from collections.abc import Mapping
from typing import Any

import keras

from hvdtrain import build
from hvdtrain.checkpoint.manifest import Definition
from hvdtrain.checkpoint.resume import Saved
from hvdtrain.cluster.cluster import Cluster
from hvdtrain.config.references import blamed_on
from hvdtrain.config.settings import PYTHON_OBJECT, Config
from hvdtrain.engine.precision import precision
from hvdtrain.engine.task import Task
from hvdtrain.engine.variables import Variables
from hvdtrain.errors import InputError
from hvdtrain.tasks.choice import build_model


def _from_keras_config(definition: Definition, custom_objects: Mapping[str, Any] | None) -> keras.Model:
    lead = "A model from Python cannot be rebuilt; pass it as model=, or its classes as custom_objects="
    if definition.keras_model is None:
        raise InputError(f"{lead}.")
    with blamed_on(lead):
        return keras.models.model_from_json(definition.keras_model, custom_objects=custom_objects)


def restore_task(
    config: Config, saved: Saved, cluster: Cluster | None, custom_objects: Mapping[str, Any] | None = None
) -> Task:
    definition = saved.manifest.definition
    with precision(config.precision):
        if isinstance(config.model, str) and config.model.startswith(PYTHON_OBJECT):
            config = config.model_copy(update={"model": _from_keras_config(definition, custom_objects)})
        task = build.task(config, definition.assets)
        build_model(task, definition.fields)
    variables = Variables(task.model)
    saved_shapes = definition.identity.weights
    shapes = [f"{tuple(weight.shape)} {weight.dtype}" for weight in variables.weights.values()]
    if shapes != list(saved_shapes.values()):
        raise InputError(
            f"The model's weights are not those of step {saved.manifest.step}. Has its code or model_args "
            "changed?"
        )
    if saved.checkpoint:
        with saved.checkpoint.values() as values:
            variables.load_model(values)
    if cluster:
        variables.broadcast(cluster)
    return task
