"""From the `model`, `loss` and `metrics` settings to a task with a built model."""

import warnings
from collections.abc import Mapping
from typing import Any

import keras

from hvdtrain.config.references import blamed_on, construct, is_reference, resolve
from hvdtrain.config.settings import Named
from hvdtrain.errors import InputError, did_you_mean
from hvdtrain.formats.source import Field
from hvdtrain.tasks.supervised.class_weights import by_number
from hvdtrain.tasks.supervised.supervised import Supervised
from hvdtrain.train.step.precision import apply_precision
from hvdtrain.train.task import Task

BUILT_IN = {
    "cosmoflow": "hvdtrain.tasks.built_in.cosmoflow:CosmoFlow",
    "gpt": "hvdtrain.tasks.built_in.gpt:GPT",
    "pinn": "hvdtrain.tasks.built_in.pinn:Burgers",
}


def _look_up(model: Any) -> Any:
    if isinstance(model, str) and not is_reference(model):
        if model not in BUILT_IN:
            hint = did_you_mean(model, BUILT_IN)
            raise InputError(
                f'model: "{model}" is not FILE.py:callable or a built-in ({", ".join(BUILT_IN)}).{hint}'
            )
        model = BUILT_IN[model]
    return resolve(model, "model")


def make_task(model: Any, arguments: Mapping[str, Any], precision: str) -> Task:
    made = _look_up(model)
    is_prebuilt = isinstance(made, keras.Model | Task)
    if is_prebuilt and arguments:
        warnings.warn("model_args are not used, since the model is given as an object.", stacklevel=2)
    if callable(made) and not is_prebuilt:
        made = construct(made, arguments, "model_args" if arguments else "model")
    task = Supervised(made) if isinstance(made, keras.Model) else made
    if not isinstance(task, Task):
        raise InputError(f"model: expected a Keras model or a hvdtrain.Task, but got {type(made).__name__}.")
    if isinstance(getattr(task, "model", None), keras.Model):
        apply_precision(task.model, precision, is_prebuilt=is_prebuilt and task is not made)
    return task


def set_loss_and_metrics(
    task: Task, loss: Named | None, metrics: list[Named], weighted_metrics: bool
) -> None:
    if isinstance(task, Supervised):
        task.loss_setting = loss or task.loss_setting
        task.metric_settings = metrics or task.metric_settings
        task.weighted_metrics = weighted_metrics
    elif loss or metrics or not weighted_metrics:
        raise InputError(
            f"loss, metrics, data.weighted_metrics: the task {type(task).__name__} brings its own. Remove "
            "these keys."
        )


def set_loss_weights(task: Task, loss_weights: Mapping[str, float] | list[float] | None) -> None:
    if loss_weights is not None:
        _supervised(task, "loss_weights").loss_weights = loss_weights


def set_class_weights(task: Task, class_weight: Mapping[str, float] | None, classes: list[str]) -> None:
    if class_weight:
        _supervised(task, "class_weight").class_weights = by_number(class_weight, classes)


def _supervised(task: Task, key: str) -> Supervised:
    if not isinstance(task, Supervised):
        raise InputError(f"{key}: the task {type(task).__name__} brings its own loss. Remove this key.")
    return task


def build_model(task: Task, fields: Mapping[str, Field]) -> None:
    with blamed_on("model: building it for the data failed"):
        task.build(fields)
    if not isinstance(getattr(task, "model", None), keras.Model) or not task.model.weights:
        raise InputError(
            f"model: {type(task).__name__} has no model with weights. Set self.model in __init__ or build, "
            f"and give it a keras.Input or call it once."
        )
