"""One forward pass as a pure function: it changes no variable, and its randomness comes from a seed."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from hvdtrain.engine.task import Task
from hvdtrain.errors import InputError


class Pass(NamedTuple):
    pairs: dict[str, tuple[tf.Tensor, tf.Tensor]]  # (sum, weight) of "loss", then of each named term.
    scope: keras.StatelessScope  # Holds the values that the pass would have assigned.
    assigned: list[Any]  # The variables that it would have assigned, such as BatchNorm's statistics.


def wide_dtype(model: keras.Model) -> tf.DType:
    """The dtype in which sums travel."""
    return tf.float64 if any(weight.dtype == "float64" for weight in model.weights) else tf.float32


def seed_states(task: Task) -> list[Any]:
    owners = (task, *task.model._flatten_layers())
    generators = {
        id(value): value
        for owner in owners
        for value in (*vars(owner).values(), *getattr(owner, "_seed_generators", ()))
        if isinstance(value, keras.random.SeedGenerator)
    }
    with tf.init_scope():
        shared = (
            keras.src.random.seed_generator.global_seed_generator()
        )  # Serves keras.random without a seed.
    return [shared.state, *(generator.state for generator in generators.values())]


def _pairs(result: Any, task: Task) -> dict[str, Any]:
    if not isinstance(result, tuple) or len(result) not in (2, 3):
        raise InputError(f"{type(task).__name__}.loss must return (sum, weight) or (sum, weight, terms).")
    pairs = {"loss": result[:2], **(result[2] if len(result) == 3 else {})}
    for name, pair in pairs.items():
        if (
            not isinstance(pair, tuple)
            or len(pair) != 2
            or any(tf.convert_to_tensor(part).shape.rank for part in pair)
        ):
            raise InputError(
                f'{type(task).__name__}.loss: "{name}" must be two scalars, its sum and its weight.'
            )
    return pairs


def forward(
    task: Task, batch: dict[str, Any], seed: tf.Tensor, training: bool, zeroed: Sequence[Any] = ()
) -> Pass:
    """`seed` is two int64s. The variables in `zeroed` are read as zeros."""
    model, dtype = task.model, wide_dtype(task.model)
    # A generator counts its draws in the second number, so leave each room for a million.
    mapping = [
        (state, tf.cast(tf.add(seed, [0, index << 20]), state.dtype))
        for index, state in enumerate(seed_states(task))
    ]
    mapping += [(variable, tf.zeros(variable.shape, variable.dtype)) for variable in zeroed]
    # Keras's regularizers see only the weights that the scope holds.
    mapping += [
        (weight, tf.convert_to_tensor(weight.value)) for weight in model.weights if weight.regularizer
    ]
    with keras.StatelessScope(mapping, collect_losses=True) as scope:
        before = dict(scope.state_mapping)
        pairs = {
            name: (tf.cast(total, dtype), tf.stop_gradient(tf.cast(weight, dtype)))
            for name, (total, weight) in _pairs(task.loss(batch, training), task).items()
        }
        if penalties := [tf.cast(tf.reduce_sum(penalty), dtype) for penalty in model.losses]:
            # Times the weight, so that after the global division it counts once per update.
            total, weight = pairs["loss"]
            pairs["loss"] = (total + sum(penalties) * weight, weight)
    assigned = [
        weight
        for weight in (*model.weights, *zeroed)
        if scope.get_current_value(weight) is not before.get(id(weight))
    ]
    return Pass(pairs, scope, assigned)
