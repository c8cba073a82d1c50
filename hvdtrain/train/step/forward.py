"""One forward pass as a pure function: it changes no variable, and its randomness comes from a seed."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from hvdtrain.errors import InputError
from hvdtrain.train.step.objective import LossInParts, LossPart, Pair, is_fixed_by_shapes
from hvdtrain.train.step.pass_scope import PassScope
from hvdtrain.train.task import Task


class ForwardResult(NamedTuple):
    parts: list[Pair]  # The loss is the sum of their means. Most losses have one.
    weight: tf.Tensor  # The one that the task gave for the whole loss.
    terms: dict[str, Pair]  # Only to be logged.
    scope: PassScope  # It holds what the pass would have assigned, as BatchNorm does.
    divisors: Sequence[tf.Tensor] = ()  # Of the means within a loss that has applied the part factors itself.


def sum_dtype(model: keras.Model) -> tf.DType:
    """The dtype in which sums travel."""
    return tf.float64 if any(weight.dtype == "float64" for weight in model.weights) else tf.float32


def _is_pair(pair: Any) -> bool:
    if not isinstance(pair, tuple) or len(pair) != 2:
        return False
    return not any(tf.convert_to_tensor(part).shape.rank for part in pair)


def _named_pairs(result: Any, task: Task) -> dict[str, Pair]:
    method = f"{type(task).__name__}.loss"
    if not isinstance(result, tuple) or len(result) not in (2, 3):
        raise InputError(f"{method} must return (sum, weight) or (sum, weight, terms).")
    terms = result[2] if len(result) == 3 else {}
    if "loss" in terms:
        raise InputError(f'{method}: a term named "loss" would hide the loss itself. Name it otherwise.')
    pairs = {"loss": result[:2], **terms}
    for name, pair in pairs.items():
        if not _is_pair(pair):
            raise InputError(f'{method}: "{name}" must be two scalars, its sum and its weight.')
    return pairs


def forward(
    task: Task,
    batch: dict[str, Any],
    seed: tf.Tensor,
    training: bool,
    global_samples: Any,
    zeroed: Sequence[keras.Variable] = (),
) -> ForwardResult:
    """`batch` is a piece of a batch of `global_samples`. The variables in `zeroed` are read as zeros."""
    dtype = sum_dtype(task.model)

    def widened(total: Any, weight: Any) -> Pair:
        return tf.cast(total, dtype), tf.stop_gradient(tf.cast(weight, dtype))

    with PassScope(task, seed, zeroed) as scope:
        result = task.loss(batch, training)
        pairs = _named_pairs(result, task)
        penalties = [tf.cast(tf.reduce_sum(penalty), dtype) for penalty in task.model.losses]
    loss = LossPart(*pairs.pop("loss"))
    parts = []
    for part in result.parts if isinstance(result, LossInParts) else [loss]:
        total, weight = widened(part.total, part.weight)
        parts.append((total * tf.cast(global_samples, dtype) if part.is_sum else total, weight))

    # Times a weight, so that after the global division the penalties count once per update.
    if penalties and len(parts) == 1 and (is_fixed_by_shapes(loss.weight) or not scope.losses):
        total, weight = parts[0]
        parts = [(total + sum(penalties) * weight, weight)]
    elif penalties:
        # What layers add to the loss is a mean over the samples, whatever their masks or weights.
        samples = tf.cast(tf.shape(tf.nest.flatten(batch)[0])[0], dtype)
        parts.append((sum(penalties) * samples, samples))
    weight = parts[0][1] if len(parts) == 1 else widened(*loss[:2])[1]
    return ForwardResult(parts, weight, {name: widened(*pair) for name, pair in pairs.items()}, scope)
