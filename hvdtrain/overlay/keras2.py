"""What Horovod's own optimizer lacks on Keras 2."""

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from . import handed_out


def is_distributed(optimizer: Any) -> bool:
    return hasattr(optimizer, "register_local_var")


def combine_in_hand_written_loops(optimizer: Any) -> None:
    """Horovod combines in `compute_gradients`, which a loop with a plain tape never calls."""
    horovod_apply = type(optimizer).apply_gradients

    @tf.autograph.experimental.do_not_convert
    def apply_gradients(self: Any, grads_and_vars: Iterable[Any], *arguments: Any, **options: Any) -> Any:
        pairs = list(grads_and_vars)
        is_combined = self._aggregated_gradients or any(
            handed_out.is_final(gradient, variable) or handed_out.was_combined_for(variable)
            for gradient, variable in pairs
        )
        if pairs and not is_combined:
            gradients, variables = zip(*pairs, strict=True)
            pairs = list(zip(self._allreduce(gradients, variables), variables, strict=True))
            self._aggregated_gradients = False
        return horovod_apply(self, pairs, *arguments, **options)

    type(optimizer).apply_gradients = apply_gradients


def distribute_loaded(model: Any, wrap: Any) -> None:
    """Horovod's `load_model` wraps only the optimizers that Keras looks up under their old names."""
    outer = model.optimizer
    plain = getattr(outer, "inner_optimizer", outer)
    if is_distributed(plain):
        return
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
