"""From the `optimizer` setting to a built Keras optimizer."""

from typing import Any

import keras

from hvdtrain.config.references import construct, is_reference, resolve
from hvdtrain.config.settings import Named
from hvdtrain.errors import InputError, did_you_mean
from hvdtrain.internals.keras_internals import copy_decay_exclusions, has_decay_exclusions, has_plain_rate


def _stock_class(name: str) -> Any:
    known = {found.lower(): kind for found, kind in vars(keras.optimizers).items() if isinstance(kind, type)}
    if name.lower() not in known:
        raise InputError(f'optimizer: Keras has no "{name}".{did_you_mean(name, known)}')
    return known[name.lower()]


def _keras_arguments(setting: Named) -> dict[str, Any]:
    arguments = setting.arguments
    arguments.pop("decay_all", None)
    if (betas := arguments.pop("betas", None)) is not None:
        if not isinstance(betas, list | tuple) or len(betas) != 2:
            raise InputError(
                f"optimizer.betas: expected two numbers, such as [0.9, 0.99], but got {betas!r}."
            )
        arguments |= {"beta_1": betas[0], "beta_2": betas[1]}
    if "lr" in arguments:
        raise InputError("optimizer.lr: unknown key. Use optimizer.learning_rate, or schedule.value.")
    if isinstance(arguments.get("learning_rate"), int):
        arguments["learning_rate"] = float(arguments["learning_rate"])
    return arguments


def _fresh_copy(optimizer: keras.Optimizer) -> keras.Optimizer:
    """Its state must come from the run alone."""
    fresh = type(optimizer).from_config(optimizer.get_config())
    copy_decay_exclusions(optimizer, fresh)
    return fresh


def _require_supported(optimizer: Any) -> None:
    is_scaling = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    if is_scaling or not isinstance(optimizer, keras.Optimizer):
        raise InputError(
            "optimizer: expected a plain Keras optimizer. For loss scaling set precision: mixed_float16."
        )
    if optimizer.gradient_accumulation_steps:
        raise InputError(
            "optimizer.gradient_accumulation_steps: use micro_batch_size, which keeps schedules right."
        )
    if not has_plain_rate(optimizer):
        raise InputError("optimizer: give the learning rate's course as `schedule`, not as a Keras schedule.")


def make_optimizer(setting: Named, model: keras.Model) -> keras.Optimizer:
    """Call it once the model has its initial weights, which some optimizers copy."""
    arguments = _keras_arguments(setting)
    if isinstance(setting.name, str) and not is_reference(setting.name):
        given = _stock_class(setting.name)
    else:
        given = resolve(setting.name, "optimizer")
    if isinstance(given, keras.Optimizer):
        optimizer = _fresh_copy(given)
    else:
        optimizer = construct(given, arguments, "optimizer")
    _require_supported(optimizer)
    if not model.trainable_weights:
        raise InputError("model: it has no trainable weights. Is every layer frozen?")
    if not setting.arguments.get("decay_all") and not has_decay_exclusions(optimizer):
        # Attention's biases have two axes.
        spared = [weight for weight in model.weights if weight.ndim < 2 or weight.name == "bias"]
        optimizer.exclude_from_weight_decay(var_list=spared)
    optimizer.build(model.trainable_weights)
    return optimizer
