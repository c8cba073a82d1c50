"""A task rebuilt from a checkpoint, with its weights."""

from collections.abc import Mapping
from typing import Any

import keras

from hvdtrain.build import build_task, make_task, precision
from hvdtrain.checkpoint.manifest import Checkpoint
from hvdtrain.cluster.cluster import Cluster
from hvdtrain.config.references import blamed_on
from hvdtrain.config.settings import PYTHON_OBJECT, Config
from hvdtrain.data.source import Field
from hvdtrain.engine.state import TrainState
from hvdtrain.engine.task import Task
from hvdtrain.errors import InputError


def _is_python_object(value: Any) -> bool:
    return isinstance(value, str) and value.startswith(PYTHON_OBJECT)


def _from_keras_config(manifest: dict[str, Any], custom_objects: Mapping[str, Any] | None) -> keras.Model:
    lead = "A model from Python cannot be rebuilt; pass it as model=, or its classes as custom_objects="
    if manifest["keras_model"] is None:
        raise InputError(f"{lead}.")
    with blamed_on(lead):
        return keras.models.model_from_json(manifest["keras_model"], custom_objects=custom_objects)


def restore_task(
    config: Config,
    manifest: dict[str, Any],
    checkpoint: Checkpoint | None,
    cluster: Cluster | None,
    custom_objects: Mapping[str, Any] | None = None,
) -> Task:
    """Only rank 0 needs the `checkpoint`."""
    with precision(config.precision):
        if _is_python_object(config.model):
            config = config.model_copy(update={"model": _from_keras_config(manifest, custom_objects)})
        task = make_task(config)
        task.assets.update(manifest["assets"])
        build_task(
            task, {key: Field(tuple(shape), dtype) for key, (shape, dtype) in manifest["fields"].items()}
        )
    state = TrainState(task.model)
    saved = list(manifest["identity"]["weights"].values())
    if [f"{tuple(weight.shape)} {weight.dtype}" for weight in state.variables] != saved:
        raise InputError(
            f"The model's weights are not those of step {manifest['step']}. Has its code or model_args "
            "changed?"
        )
    if checkpoint:
        state.assign(checkpoint.weights().values())
    if cluster:
        state.broadcast(cluster)
    return task
