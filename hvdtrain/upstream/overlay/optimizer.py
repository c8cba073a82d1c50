"""Provides `hvd.DistributedOptimizer` on Keras 3."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import keras
import tensorflow as tf

from . import handed_out, internals
from .accumulation import Accumulator
from .reduction import Gradient
from .tape import DistributedTape
from .update import Settings, Update


class _CallableList(list[keras.Variable]):
    """Returns itself when called, since scripts for Horovod use both `variables` and `variables()`."""

    def __call__(self) -> list[keras.Variable]:
        return self


class Distributed(keras.Optimizer):
    """Makes an optimizer combine its gradients over the ranks before it applies them.

    `distribute_in_place` makes a class whose bases are this one and then the user's optimizer class.
    """

    horovod_settings: ClassVar[Settings]
    horovod_update: Update

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        _start(self)

    @property
    def variables(self) -> _CallableList:
        return _CallableList(super().variables)

    @property
    def iterations(self) -> Any:
        """Returns the number of backward passes, as in Horovod.

        While an update is being applied it returns the number of updates, which Adam's bias correction needs.
        """
        accumulator = self.horovod_update.accumulator
        if accumulator is not None and self.horovod_update.is_applying:
            return super().iterations.value // accumulator.passes
        return super().iterations

    @property
    def process_set(self) -> Any:
        return self.horovod_settings.reduction.process_set

    @property
    def _agg_helper(self) -> Accumulator | None:
        """Returns the accumulator, if any, under the name that Horovod's own optimizer gives it."""
        return self.horovod_update.accumulator

    def register_local_var(self, var: Any) -> None:
        """Keeps this variable's gradient on its rank."""
        self.horovod_update.local.add(var)

    @tf.autograph.experimental.do_not_convert
    def apply(self, grads: Sequence[Gradient], trainable_variables: Sequence[Any] | None = None) -> None:
        if self.horovod_update.is_applying or len(grads) == 0:
            # A LossScaleOptimizer around this one has combined the gradients.
            super().apply(grads, trainable_variables)
        else:
            self.horovod_update.run(grads, build_for(self, trainable_variables), super().apply)

    @tf.autograph.experimental.do_not_convert
    def compute_gradients(
        self, loss: tf.Tensor | Callable[[], tf.Tensor], var_list: Sequence[Any], tape: Any = None
    ) -> list[tuple[Gradient, Any]]:
        """Returns (gradient, variable) pairs, with the gradients combined over the ranks.

        If `backward_passes_per_step` is above 1, this leaves the combining to `apply_gradients`.
        """
        if tape is None:
            if not callable(loss):
                raise ValueError("compute_gradients needs the tape that recorded the loss, or a function.")
            tape = tf.GradientTape()
        if callable(loss):
            with tape:
                loss = loss()
        variables = list(var_list)
        gradients = tape.gradient(loss, variables)
        update = self.horovod_update
        if update.accumulator is None and not isinstance(tape, DistributedTape):
            gradients = update.settings.reduction(gradients, variables, update.local)
            handed_out.record(gradients, variables, update.local)
        return list(zip(gradients, variables, strict=True))

    _compute_gradients = compute_gradients


def build_for(optimizer: keras.Optimizer, variables: Sequence[Any] | None) -> list[Any]:
    """Builds the optimizer if necessary, and returns the variables that a call of `apply` updates.

    The update may run in a branch of `tf.cond`, which cannot build the optimizer.
    """
    if variables is None:
        if not optimizer.built:
            raise ValueError("Pass the variables to apply(), or call optimizer.build(variables) first.")
        return internals.built_variables(optimizer)
    variables = list(variables)
    if not optimizer.built:
        optimizer.build(variables)
        optimizer.built = True
    return variables


def _start(optimizer: Distributed) -> None:
    settings = optimizer.horovod_settings
    if settings.backward_passes_per_step > 1 and optimizer.gradient_accumulation_steps:
        raise ValueError(
            "Both backward_passes_per_step and the optimizer's gradient_accumulation_steps are set. "
            "Keep only backward_passes_per_step, and add average_aggregated_gradients=True."
        )
    optimizer.horovod_update = Update(settings, internals.call_count(optimizer))


def without_loss_scale(optimizer: Any) -> Any:
    return getattr(optimizer, "inner_optimizer", optimizer)


def distribute_in_place(optimizer: keras.Optimizer, settings: Settings) -> None:
    inner = without_loss_scale(optimizer)
    plain = type(inner).__bases__[1] if isinstance(inner, Distributed) else type(inner)
    # The new class keeps the plain one's name, so that a saved model loads without Horovod.
    distributed = type(plain.__name__, (Distributed, plain), {"horovod_settings": settings})
    internals.serialize_as(distributed, plain)
    inner.__class__ = distributed
    _start(inner)
    if inner is not optimizer:
        optimizer.register_local_var = inner.register_local_var


def distributed_copy(optimizer: keras.Optimizer, settings: Settings) -> keras.Optimizer:
    """Returns a distributed copy of `optimizer` with its state. As in Horovod, the original is unchanged."""
    if keras.backend.backend() != "tensorflow":
        raise ValueError(f"Keras is set to {keras.backend.backend()}. Start with KERAS_BACKEND=tensorflow.")
    copy = internals.copy_optimizer(without_loss_scale(optimizer))
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        scale = float(optimizer.dynamic_scale) if optimizer.built else optimizer.initial_scale
        copy = type(optimizer)(copy, scale, optimizer.dynamic_growth_steps, name=optimizer.name)
    distribute_in_place(copy, settings)
    return copy
