"""One forward pass as a pure function: it changes no variable, and its randomness comes from a seed."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from hvdtrain.engine.task import Task
from hvdtrain.errors import InputError
from hvdtrain.internals.keras_internals import all_layers, global_seed_generator, seed_generators

Pair = tuple[Any, Any]  # A sum and its weight.

_DRAWS_PER_GENERATOR = 1 << 20


class ForwardResult(NamedTuple):
    pairs: dict[str, Pair]  # Of "loss", then of each named term.
    assigned: dict[int, tf.Tensor]  # What it would have assigned, as BatchNorm does, by the variable's id.


def sum_dtype(model: keras.Model) -> tf.DType:
    """The dtype in which sums travel."""
    return tf.float64 if any(weight.dtype == "float64" for weight in model.weights) else tf.float32


def _seeded_generators(task: Task, seed: tf.Tensor) -> list[tuple[keras.Variable, tf.Tensor]]:
    """Each generator's state variable, with its value for this pass."""
    generators = [global_seed_generator()]
    for owner in (task, *all_layers(task.model)):
        generators += seed_generators(owner)
    states = []
    for stream, generator in enumerate(dict.fromkeys(generators)):
        # A generator counts its draws in the second number.
        start = tf.add(seed, [0, stream * _DRAWS_PER_GENERATOR])
        states.append((generator.state, tf.cast(start, generator.state.dtype)))
    return states


def _is_pair(pair: Any) -> bool:
    if not isinstance(pair, tuple) or len(pair) != 2:
        return False
    return not any(tf.convert_to_tensor(part).shape.rank for part in pair)


def _pairs_of(result: Any, task: Task, dtype: tf.DType) -> dict[str, Pair]:
    method = f"{type(task).__name__}.loss"
    if not isinstance(result, tuple) or len(result) not in (2, 3):
        raise InputError(f"{method} must return (sum, weight) or (sum, weight, terms).")
    terms = result[2] if len(result) == 3 else {}
    pairs = {}
    for name, pair in {"loss": result[:2], **terms}.items():
        if not _is_pair(pair):
            raise InputError(f'{method}: "{name}" must be two scalars, its sum and its weight.')
        pairs[name] = (tf.cast(pair[0], dtype), tf.stop_gradient(tf.cast(pair[1], dtype)))
    return pairs


def forward(
    task: Task, batch: dict[str, Any], seed: tf.Tensor, training: bool, zeroed: Sequence[Any] = ()
) -> ForwardResult:
    """`seed` is two int64s. The variables in `zeroed` are read as zeros."""
    model = task.model
    dtype = sum_dtype(model)
    values = _seeded_generators(task, seed)
    values += [(variable, tf.zeros(variable.shape, variable.dtype)) for variable in zeroed]
    # Keras's regularizers see only the weights that the scope holds.
    values += [(weight, tf.convert_to_tensor(weight.value)) for weight in model.weights if weight.regularizer]
    with keras.StatelessScope(values, collect_losses=True) as scope:
        before = dict(scope.state_mapping)
        pairs = _pairs_of(task.loss(batch, training), task, dtype)
        if penalties := [tf.cast(tf.reduce_sum(penalty), dtype) for penalty in model.losses]:
            # Times the weight, so that after the global division it counts once per update.
            total, weight = pairs["loss"]
            pairs["loss"] = (total + sum(penalties) * weight, weight)
    assigned = {key: value for key, value in scope.state_mapping.items() if value is not before.get(key)}
    return ForwardResult(pairs, assigned)
