"""Runs one call of a distributed optimizer: it accumulates and combines gradients, and lets Keras update."""

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import horovod.tensorflow as hvd
import keras
import tensorflow as tf

from . import handed_out
from .accumulation import Accumulator
from .reduction import Gradient, Reduction, VariableSet

Apply = Callable[[list[Gradient], list[Any]], None]


@dataclasses.dataclass(frozen=True)
class Settings:
    reduction: Reduction
    name: str
    backward_passes_per_step: int = 1
    average_aggregated_gradients: bool = False

    def __post_init__(self) -> None:
        passes = self.backward_passes_per_step
        if passes < 1 or passes != int(passes):
            raise ValueError(f"backward_passes_per_step must be a whole number from 1, not {passes}.")


class Update:
    def __init__(self, settings: Settings, call_count: keras.Variable) -> None:
        self.settings = settings
        self.local = VariableSet()
        self.is_applying = False
        self.accumulator: Accumulator | None = None
        self._call_count = call_count
        self._had_own_gradients = VariableSet()  # Their accumulated sums may differ between ranks.
        if settings.backward_passes_per_step > 1:
            passes = int(settings.backward_passes_per_step)
            self.accumulator = Accumulator(passes, settings.average_aggregated_gradients)

    def run(self, gradients: Sequence[Gradient], variables: list[Any], apply: Apply) -> None:
        final = VariableSet()
        for gradient, variable in zip(gradients, variables, strict=True):
            is_combined = handed_out.has_gradient(gradient)
            if self.accumulator and gradient is not None and not is_combined:
                self._had_own_gradients.add(variable)
            if is_combined and variable not in self._had_own_gradients:
                final.add(variable)
        accumulator = self.accumulator
        if accumulator is None:
            self._apply(self._combine(gradients, variables, final), variables, apply)
            return

        def update() -> None:
            count = tf.identity(self._call_count.value)
            self._apply(self._combine(accumulator.take(variables), variables, final), variables, apply)
            # Keras does not count an update that overflowed, so its passes are taken back.
            was_skipped = tf.equal(self._call_count.value, count)
            self._call_count.assign_sub(tf.cast(was_skipped, count.dtype) * (accumulator.passes - 1))

        def wait() -> None:
            self._call_count.assign_add(1)

        tf.cond(accumulator.add(gradients, variables), update, wait)

    def _combine(
        self, gradients: Sequence[Gradient], variables: list[Any], final: VariableSet
    ) -> list[Gradient]:
        pending = [None if v in final else g for g, v in zip(gradients, variables, strict=True)]
        reduction = self._reduction_for([v for g, v in zip(pending, variables, strict=True) if g is not None])
        with tf.name_scope(self.settings.name):
            combined = reduction(pending, variables, self.local)
        return [own if new is None else new for own, new in zip(gradients, combined, strict=True)]

    def _reduction_for(self, variables: list[Any]) -> Reduction:
        """Returns the reduction to use. That is an average if a distributed tape saw any of `variables`.

        A gradient that the script changed after the tape combined it cannot be told from a rank's own, and
        must not be summed or scaled twice.
        """
        reduction = self.settings.reduction
        if not any(map(handed_out.has_variable, variables)):
            return reduction
        if reduction.op == hvd.Sum or len(self.local) or any(map(handed_out.has_local_variable, variables)):
            warnings.warn(
                "These variables' gradients went through a distributed tape and now reach a distributed "
                "optimizer, changed. It does not sum or scale them again, but averages all that are not "
                "registered as local with it. Use only one of the two.",
                stacklevel=2,
            )
        # Averaging again is harmless, since it leaves values that are equal on all ranks as they are.
        return dataclasses.replace(reduction, op=hvd.Average, scale_local_gradients=False)

    def _apply(self, gradients: list[Gradient], variables: list[Any], apply: Apply) -> None:
        self.is_applying = True
        try:
            apply(gradients, variables)
        finally:
            self.is_applying = False
