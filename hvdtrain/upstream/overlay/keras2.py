"""Adds what Horovod's own optimizer lacks on Keras 2."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from . import handed_out
from .optimizer import without_loss_scale


def is_distributed(optimizer: Any) -> bool:
    return hasattr(optimizer, "register_local_var")


def _combining_first(apply_gradients: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `apply_gradients` so that it first combines the gradients, unless that has been done.

    Horovod combines them in `compute_gradients`, which a loop with a plain tape never calls.
    """

    @tf.autograph.experimental.do_not_convert
    def combine_and_apply(self: Any, grads_and_vars: Iterable[Any], *arguments: Any, **options: Any) -> Any:
        pairs = list(grads_and_vars)
        optimizer = without_loss_scale(self)
        if not is_distributed(optimizer):
            return apply_gradients(self, pairs, *arguments, **options)
        if optimizer is not self and optimizer._agg_helper:
            warnings.warn(
                "On Keras 2, with backward_passes_per_step and a loss scale, an overflow on one rank makes "
                "the ranks' weights drift apart. Use Keras 3, or mixed_bfloat16.",
                stacklevel=2,
            )
        is_from_tape = any(handed_out.has_variable(variable) for _, variable in pairs)
        if optimizer._aggregated_gradients or is_from_tape or not pairs:
            return apply_gradients(self, pairs, *arguments, **options)
        gradients, variables = zip(*pairs, strict=True)
        try:
            combined = optimizer._allreduce(gradients, variables)  # This sets `_aggregated_gradients`.
            return apply_gradients(self, list(zip(combined, variables, strict=True)), *arguments, **options)
        finally:
            optimizer._aggregated_gradients = False

    return combine_and_apply


def combine_in_hand_written_loops(optimizer: Any) -> None:
    # Horovod makes a new class for each optimizer, so this changes no other optimizer.
    type(optimizer).apply_gradients = _combining_first(type(optimizer).apply_gradients)


def combine_before_the_overflow_check() -> None:
    for kind in tf.keras.mixed_precision.LossScaleOptimizer.__subclasses__():
        kind.apply_gradients = _combining_first(kind.apply_gradients)


def distribute_loaded(model: Any, wrap: Callable[[Any], Any]) -> None:
    """Puts a distributed optimizer with the same state in the place of a loaded model's."""
    outer = model.optimizer
    plain = without_loss_scale(outer)
    distributed = wrap(plain)
    saved = plain.variables()
    if len(saved) > len(distributed.variables()):
        if hasattr(distributed, "build"):
            distributed.build(model.trainable_variables)
        else:
            distributed._create_all_weights(model.trainable_variables)
    for variable, value in zip(distributed.variables(), saved, strict=True):
        variable.assign(value)
    if plain is outer:
        model.optimizer = distributed
    else:
        model.optimizer = tf.keras.mixed_precision.LossScaleOptimizer(
            distributed,
            dynamic=outer.dynamic,
            initial_scale=float(outer.loss_scale),
            dynamic_growth_steps=outer.dynamic_growth_steps,
        )
