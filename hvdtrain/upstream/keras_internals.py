"""The private parts of Keras that we rely on. tests/upstream/test_internals.py holds their contracts."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import keras
import tensorflow as tf

# Layers


def all_layers(model: keras.Layer) -> list[keras.Layer]:
    """The model itself and every layer inside it, at any depth."""
    return model._flatten_layers()


def child_layers(layer: keras.Layer) -> list[keras.Layer]:
    return layer._flatten_layers(include_self=False, recursive=False)


def own_weights(layer: keras.Layer) -> list[keras.Variable]:
    """Without those of its children, in an order that freezing does not change."""
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def output_shapes(layer: keras.Layer) -> list[tuple[int | None, ...]]:
    """Of its first use in a functional model, if it has one."""
    return [tensor.shape for node in layer._inbound_nodes[:1] for tensor in node.output_tensors]


def declares_inputs(model: keras.Model) -> bool:
    """Whether it has keras.Input tensors, to whose dtypes it casts what it is given."""
    return bool(getattr(model, "_inputs", None) or getattr(model, "_functional", None))


def mask_of(tensor: tf.Tensor) -> tf.Tensor | None:
    return getattr(tensor, "_keras_mask", None)


def comes_from_logits(tensor: tf.Tensor) -> bool:
    """Whether it is the output of Keras's sigmoid or softmax."""
    return hasattr(tensor, "_keras_logits")


def export_signature(model: keras.Model) -> list[Any]:
    """The arguments that `model.export` would give the SavedModel."""
    export_utils = keras.src.export.export_utils
    return keras.tree.map_structure(export_utils.make_tf_tensor_spec, export_utils.get_input_signature(model))


def is_seed_state(variable: keras.Variable) -> bool:
    return variable.name == "seed_generator_state"


def seed_generators(owner: object) -> list[keras.random.SeedGenerator]:
    """Those that a layer or any other object holds. One may be listed twice."""
    held = [*vars(owner).values(), *getattr(owner, "_seed_generators", ())]
    return [value for value in held if isinstance(value, keras.random.SeedGenerator)]


def global_seed_generator() -> keras.random.SeedGenerator:
    """It serves the calls of keras.random that give no seed."""
    with tf.init_scope():
        return keras.src.random.seed_generator.global_seed_generator()


@contextmanager
def _methods_replaced(name: str, replacements: Mapping[Any, Callable[..., Any]]) -> Iterator[None]:
    # Through vars(), since a layer's __setattr__ would track the replacement as part of the layer.
    for layer, replacement in replacements.items():
        vars(layer)[name] = replacement
    try:
        yield
    finally:
        for layer in replacements:
            del vars(layer)[name]


def calls_replaced(calls: Mapping[keras.Layer, Callable[..., Any]]) -> Any:
    """A context in which each layer's `call` is another function."""
    return _methods_replaced("call", calls)


def moments_replaced(moments: Mapping[keras.Layer, Callable[..., Any]]) -> Any:
    """A context in which each BatchNormalization gets its mean and variance from `function(inputs, mask)`."""
    return _methods_replaced("_moments", moments)


def batchnorm_axes(layer: keras.layers.BatchNormalization) -> tuple[int, ...]:
    """The axes that it averages over."""
    return layer._reduction_axes


# Losses and metrics


def loss_arguments(loss: keras.Loss) -> dict[str, Any]:
    """What a stock loss passes on to its function, such as from_logits."""
    return getattr(loss, "_fn_kwargs", {})


def metric_direction(metric: keras.Metric) -> str | None:
    """Which way is better, "up" or "down", where Keras says so."""
    return getattr(metric, "_direction", None)


# Optimizers


def after_assignment(variable: keras.Variable, callback: Callable[[], None]) -> None:
    """Every way to set a Keras variable, and so an optimizer's rate, goes through its `assign`."""
    assign = variable.assign

    def assign_and_tell(value: Any) -> Any:
        assigned = assign(value)
        callback()
        return assigned

    variable.assign = assign_and_tell


def optimizer_map_of(optimizer: keras.optimizers.MultiOptimizer) -> Callable[[Any], keras.Optimizer]:
    return optimizer._optimizer_map


def weights_of(optimizer: keras.Optimizer) -> list[Any]:
    """Those that it was built for."""
    return optimizer._trainable_variables


def has_plain_rate(optimizer: keras.Optimizer) -> bool:
    """Whether its rate is a variable, as opposed to a schedule or a function."""
    return isinstance(optimizer._learning_rate, keras.Variable)


def has_decay_exclusions(optimizer: keras.Optimizer) -> bool:
    """Whether `exclude_from_weight_decay` has been called."""
    return hasattr(optimizer, "_exclude_from_weight_decay")


def copy_decay_exclusions(source: keras.Optimizer, target: keras.Optimizer) -> None:
    """An optimizer's config leaves them out."""
    for name, value in vars(source).items():
        if name.startswith("_exclude_from_weight_decay"):
            vars(target)[name] = value


def is_decayed(optimizer: keras.Optimizer, weight: keras.Variable) -> bool:
    return optimizer._use_weight_decay(weight)


def adam_slots(optimizer: keras.optimizers.Adam, weight: Any) -> tuple[keras.Variable, keras.Variable]:
    """A weight's momentum and velocity."""
    index = optimizer._get_variable_index(weight)
    return optimizer._momentums[index], optimizer._velocities[index]


def update_steps_replaced(updates: Mapping[keras.Optimizer, Callable[..., None]]) -> Any:
    """A context in which `apply` calls `update(gradients, weights, rate)`, after its clipping and decay."""
    return _methods_replaced("_backend_update_step", updates)


# Keras's `fit`

# The argument by which it tells `evaluate` to take the validation data as `fit` was given it.
DATA_OF_FIT = "_use_cached_eval_dataset"


def class_with_fit() -> Any:
    """The base of all models that defines it. A subclass's own `fit` ends by calling this one."""
    return keras.src.backend.tensorflow.trainer.Trainer


def training_outputs(model: keras.Model, x: Any, training: bool) -> Any:
    return model(x, training=training) if model._call_has_training_arg else model(x)


def tracked_loss(model: keras.Model, data: Any, training: bool, samples: Any) -> tf.Tensor:
    """The forward half of Keras's own `train_step`: the loss, with all metrics updated."""
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
    outputs = training_outputs(model, x, training)
    loss = model._compute_loss(x=x, y=y, y_pred=outputs, sample_weight=sample_weight, training=training)
    model._loss_tracker.update_state(loss, sample_weight=samples)
    if model._compile_metrics is not None:
        model._compile_metrics.update_state(y, outputs, sample_weight)
    return loss


def output_loss_trackers(model: keras.Model) -> list[keras.Metric]:
    """One for each output, where there are several."""
    return model._compile_loss.metrics if model._compile_loss is not None else []


def compile_arguments(model: keras.Model) -> dict[str, Any]:
    """What `compile` was given about the loss and the metrics."""
    given = model._compile_config.config
    return {name: given[name] for name in ("loss", "loss_weights", "metrics", "weighted_metrics")}


def compile_mark(model: keras.Model) -> Any:
    """An object that each `compile` makes anew."""
    return model._loss_tracker


def compiled_metrics(model: keras.Model) -> list[keras.Metric]:
    """Of all outputs."""
    compiled = model._compile_metrics
    return compiled.metrics if compiled is not None and compiled.built else []


def loss_reduction() -> tuple[Any, str]:
    """The module and name of the function through which every Loss weights, masks and reduces its values."""
    return keras.src.losses.loss, "reduce_weighted_values"


def added_loss_reduction() -> tuple[Any, str]:
    """The class and name of the method that makes one number of each of `model.losses`."""
    return keras.Model, "_aggregate_additional_loss"


def masked_weights(sample_weight: Any, mask: Any, dtype: Any) -> tf.Tensor:
    """The product of the two, either of which may be None."""
    mask = None if mask is None else tf.cast(mask, dtype)
    return tf.cast(keras.src.losses.loss.apply_mask(sample_weight, mask, dtype, "sum"), dtype)


def stored(variable: Any) -> tf.Variable:
    return variable._value if isinstance(variable, keras.Variable) else variable


def is_seed_variable(variable: tf.Variable) -> bool:
    return "seed_generator_state" in variable.name


def is_metric_variable(variable: tf.Variable) -> bool:
    return variable.synchronization == tf.VariableSynchronization.ON_READ
