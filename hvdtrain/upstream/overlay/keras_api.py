"""Provides the functions of `horovod.tensorflow.keras` that depend on which Keras is in use."""

import inspect
import re
from collections.abc import Callable
from typing import Any

import horovod._keras
import horovod.tensorflow as hvd
import keras
import tensorflow as tf

from . import internals, keras2
from .optimizer import distribute_in_place, distributed_copy
from .reduction import Reduction
from .update import Settings
from .versions import IS_KERAS_2

_create_for_keras_2 = horovod._keras.create_distributed_optimizer


def _require_this_keras(optimizer: Any) -> None:
    """Raises unless the optimizer is from the Keras in use. Any other would train each rank alone."""
    is_keras_3 = isinstance(optimizer, keras.Optimizer)
    is_keras_2 = any(cls.__module__.startswith("tf_keras.") for cls in type(optimizer).__mro__)
    if is_keras_3 and IS_KERAS_2:
        raise TypeError(
            "This is a Keras 3 optimizer, but TF_USE_LEGACY_KERAS selects Keras 2. Unset that, or take "
            "Keras from TensorFlow: `from tensorflow import keras`."
        )
    if is_keras_2 and not IS_KERAS_2:
        raise TypeError("This is a Keras 2 optimizer. Start the script with TF_USE_LEGACY_KERAS=1.")
    if not (is_keras_2 or is_keras_3):
        raise TypeError(f"DistributedOptimizer needs a Keras optimizer object, not {optimizer!r}.")


def create_distributed_optimizer(keras: Any, optimizer: Any, **options: Any) -> Any:
    """Returns a distributed copy of `optimizer`.

    Horovod's `DistributedOptimizer` calls this after it has checked its arguments.
    """
    _require_this_keras(optimizer)
    if IS_KERAS_2:
        distributed = _create_for_keras_2(keras, optimizer, **options)
        keras2.combine_in_hand_written_loops(distributed)
        return distributed
    name = options.pop("name") or f"Distributed{type(optimizer).__name__}"
    passes = options.pop("backward_passes_per_step")
    averages = options.pop("average_aggregated_gradients")
    scope = re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")
    return distributed_copy(optimizer, Settings(Reduction(**options), scope, passes, averages))


def load_model(
    filepath: Any,
    custom_optimizers: list[type] | None = None,
    custom_objects: dict[str, Any] | None = None,
    compression: Any = hvd.Compression.none,
    legacy_opts: bool = False,
) -> Any:
    """Loads a model whose optimizer keeps its state and is distributed, with default settings."""
    if legacy_opts and not IS_KERAS_2:
        raise ValueError("Keras 3 has no legacy optimizers. Drop legacy_opts, or set TF_USE_LEGACY_KERAS=1.")
    known = {cls.__name__: cls for cls in custom_optimizers or []} | (custom_objects or {})
    model = tf.keras.models.load_model(filepath, custom_objects=known)
    if getattr(model, "optimizer", None) is None:
        return model
    if IS_KERAS_2:
        keras2.distribute_loaded(
            model, lambda plain: hvd.DistributedOptimizer(plain, compression=compression)
        )
    else:
        if str(filepath).endswith((".h5", ".hdf5")):
            internals.reload_optimizer_from_h5(model, filepath)
        reduction = Reduction(hvd.Average, compression, hvd.global_process_set)
        distribute_in_place(model.optimizer, Settings(reduction, "Distributed"))
    return model


def with_all_options(narrow: Callable[..., Any], full: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a function that calls `full`, but takes positional arguments in the order of `narrow`.

    `narrow` is Horovod's version of the same function that lacks some of the options.
    """

    def wrapper(*arguments: Any, **options: Any) -> Any:
        return full(**inspect.signature(narrow).bind_partial(*arguments).arguments, **options)

    wrapper.__name__ = narrow.__name__
    wrapper.__doc__ = narrow.__doc__
    return wrapper


def PartialDistributedOptimizer(
    optimizer: Any, name: str | None = None, local_layers: Any = None, **options: Any
) -> Any:
    """Returns a `DistributedOptimizer` that keeps the gradients of `local_layers` on their rank."""
    from horovod.tensorflow.keras import DistributedOptimizer

    if isinstance(local_layers, tf.keras.layers.Layer):
        local_layers = [local_layers]
    distributed = DistributedOptimizer(optimizer, name, **options)
    for layer in local_layers or []:
        if not isinstance(layer, tf.keras.layers.Layer):
            raise ValueError(f"local_layers must hold Keras layers, not {type(layer).__name__}.")
        if not layer.built:
            raise ValueError(f"The local layer {layer.name} has no variables yet. Build the model first.")
        for variable in layer.trainable_weights:
            distributed.register_local_var(variable)
    return distributed
