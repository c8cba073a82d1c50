"""Holds this package's uses of what is private in Keras 3 and TensorFlow.

The tests in tests/upstream check what these uses rely on.
"""

from collections.abc import Callable, Iterable
from typing import Any

import h5py
import keras
import tensorflow as tf
from keras.src.legacy.saving import legacy_h5_format
from keras.src.saving import object_registration

Step = Callable[[Any], Any]
_DECAY_EXCLUSIONS = ("_exclude_from_weight_decay", "_exclude_from_weight_decay_pattern")


def is_tracing_for_xla() -> bool:
    return not tf.executing_eagerly() and tf.__internal__.get_enclosing_xla_context() is not None


def outermost_function() -> tf.Graph:
    """Returns the graph of the outermost function being traced, even from a branch, loop or inner call."""
    graph = tf.compat.v1.get_default_graph()
    while graph.building_function and graph.outer_graph.building_function:
        graph = graph.outer_graph
    return graph


def call_count(optimizer: keras.Optimizer) -> keras.Variable:
    """Returns the variable behind `iterations`, which schedules read."""
    return optimizer._iterations


def built_variables(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """Returns the model's variables that the optimizer was built for."""
    return list(optimizer._trainable_variables)


def copy_optimizer(optimizer: keras.Optimizer) -> keras.Optimizer:
    """Returns a new optimizer with the same settings and state, including what its config leaves out."""
    # A user's schedule need not be serializable, so the config is taken with a number in its place.
    rate = optimizer._learning_rate
    with_plain_rate = object.__new__(type(optimizer))
    vars(with_plain_rate).update(vars(optimizer))
    if callable(rate):
        vars(with_plain_rate)["_learning_rate"] = tf.constant(0.0)
    config = with_plain_rate.get_config()
    if callable(rate):
        config["learning_rate"] = rate

    copy = type(optimizer).from_config(config)
    for name in _DECAY_EXCLUSIONS:
        if hasattr(optimizer, name):
            setattr(copy, name, getattr(optimizer, name))
    if optimizer.built:
        copy.build(built_variables(optimizer))
    for own, original in zip(copy.variables, optimizer.variables, strict=False):
        own.assign(original)
    return copy


def reload_optimizer_from_h5(model: keras.Model, path: Any) -> None:
    """Replaces the model's optimizer with one that is built for its variables and has the file's state.

    When Keras loads an .h5 file, it builds the optimizer for none of the layers' variables, so the model
    cannot train.
    """
    with h5py.File(path, "r") as file:
        if "optimizer_weights" not in file:
            return
        state = [value[()] for value in legacy_h5_format.load_optimizer_weights_from_hdf5_group(file)]
    optimizer = type(model.optimizer).from_config(model.optimizer.get_config())
    optimizer.build(model.trainable_variables)
    # A file that was saved before the first update holds only the counter and the rate.
    for variable, value in zip(optimizer.variables, state, strict=False):
        variable.assign(value)
    model.optimizer = optimizer


def serialize_as(subclass: type, original: type) -> None:
    """Makes Keras save objects of `subclass` under the name of `original`."""
    is_built_in = getattr(keras.optimizers, original.__name__, None) is original
    subclass.__module__ = "keras.optimizers" if is_built_in else original.__module__
    object_registration.GLOBAL_CUSTOM_NAMES[subclass] = keras.saving.get_registered_name(original)


def is_slot_of(slot: keras.Variable, variable: Any) -> bool:
    """Returns whether an optimizer keeps `slot` for `variable`, judging by the slot's name and shape."""
    path = getattr(variable, "path", variable.name)
    prefix = path.replace("/", "_").replace(":", "_")
    return slot.name.startswith(f"{prefix}_") and slot.shape == variable.shape


def velocities(optimizer: Any) -> Iterable[Any]:
    """Returns the momentum buffers of SGD and RMSprop, which hold the learning rate as a factor."""
    buffers = getattr(optimizer, "momentums", None) or getattr(optimizer, "_momentums", [])
    return [buffer for buffer in buffers if buffer is not None]


def intercept_steps(make: Callable[[keras.Model, Step, Callable[[Step], Any]], Any]) -> None:
    """Makes every model build its train and test functions by calling `make(model, step, as_keras_does)`.

    `as_keras_does(step)` returns the function that Keras itself would build from a step.
    """
    original = keras.Model._make_function

    def _make_function(model: keras.Model, step: Step) -> Any:
        return make(model, step, lambda chosen: original(model, chosen))

    keras.Model._make_function = _make_function


def all_layers(model: keras.Model) -> list[keras.Layer]:
    return list(model._flatten_layers())


def refresh_derived_state(model: keras.Model) -> None:
    """Brings the model's Normalization layers up to date after their weights were assigned.

    Such a layer computes with copies of its weights, which do not follow an assignment.
    """
    for layer in all_layers(model):
        if isinstance(layer, keras.layers.Normalization):
            layer.finalize_state()


class BatchNormalizationWithMoments(keras.layers.BatchNormalization):
    """Lets a subclass compute the batch's statistics in `moments`, in place of Keras's private method."""

    def moments(self, inputs: tf.Tensor, mask: tf.Tensor | None) -> tuple[tf.Tensor, tf.Tensor]:
        raise NotImplementedError

    def _moments(self, inputs: tf.Tensor, mask: tf.Tensor | None) -> tuple[tf.Tensor, tf.Tensor]:
        return self.moments(inputs, mask)
