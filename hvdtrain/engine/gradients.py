"""A micro-batch's contribution to an update, as one flat vector that can simply be added up."""

import math
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from hvdtrain.data.selection import nest
from hvdtrain.data.source import Field
from hvdtrain.engine.compiled import Compiled, batch_specs
from hvdtrain.engine.forward import forward, wide_dtype
from hvdtrain.engine.fused_batchnorm import fused_batchnorm
from hvdtrain.engine.sync_batchnorm import SyncBatchNorm
from hvdtrain.engine.task import Task
from hvdtrain.errors import InputError

_STATEFUL_RANDOM = {
    "RandomUniform",
    "RandomUniformInt",
    "RandomStandardNormal",
    "TruncatedNormal",
    "RandomShuffle",
    "Multinomial",
}


def suits_xla(op_types: set[str]) -> bool:
    """On CPUs XLA wins with attention, and loses with convolutions. A rule, unlike a trial, repeats."""
    has_attention = "Softmax" in op_types and bool(op_types & {"Einsum", "BatchMatMulV2"})
    is_unsuited = any(re.search("Conv|PyFunc|While|Assert|Print", op) for op in op_types)
    return has_attention and not is_unsuited and not tf.config.get_visible_devices("GPU")


@dataclass(frozen=True)
class Layout:
    """The vector is: gradient sums, changes of statistics times the samples, then the tail.

    The tail is (sum, weight) for each of `names`, the number of samples, and the vote to stop.
    """

    trained: list[Any]  # The weights that get a gradient.
    assigned: list[Any]
    names: list[str]
    dtype: tf.DType

    @property
    def gradient_size(self) -> int:
        return sum(math.prod(weight.shape) for weight in self.trained)

    @property
    def assigned_size(self) -> int:
        return sum(math.prod(weight.shape) for weight in self.assigned)

    @property
    def tail_size(self) -> int:
        return 2 * len(self.names) + 2

    @property
    def size(self) -> int:
        return self.gradient_size + self.assigned_size + self.tail_size


class Gradients:
    """Compiled once for each micro-batch size that occurs; there are at most a few."""

    layout: Layout

    def __init__(
        self, task: Task, fields: Mapping[str, Field], size: int, sync: SyncBatchNorm | None = None
    ) -> None:
        self._task, self._fields, self._sync = task, fields, sync
        self._dtype = wide_dtype(task.model)
        self._compiled: dict[tuple[int, bool], Compiled] = {}
        self.xla = False
        usual = self.for_size(size)
        self.op_types = usual.op_types()
        self.xla = suits_xla(self.op_types)
        self._require_known_state(usual)

    def _require_known_state(self, compiled: Compiled) -> None:
        known = {id(variable.value) for variable in self._task.model.variables}
        for variable in compiled.concrete.trainable_variables:
            if id(variable) not in known:
                raise InputError(
                    f'model: the loss uses the variable "{variable.name}", which is not part of the model, '
                    "so it would be neither trained nor saved. Create it with add_weight on the model or a "
                    "layer."
                )
        if self.op_types & _STATEFUL_RANDOM:
            warnings.warn(
                "The model draws from tf.random, whose state cannot be restored, so a resumed run will "
                "differ. Draw from keras.random with a keras.random.SeedGenerator.",
                stacklevel=2,
            )

    def _flat(self, seed: tf.Tensor, controls: tf.Tensor, *values: tf.Tensor) -> tf.Tensor:
        """`controls` holds the loss scale, 0 for a stand-in batch or else 1, and the vote to stop."""
        scale, live, weights = controls[0], controls[1], self._task.model.trainable_weights
        norms = self._sync.during_pass(live) if self._sync else fused_batchnorm(self._task.model)
        with norms, tf.GradientTape() as tape:
            done = forward(
                self._task, nest(dict(zip(self._fields, values, strict=True))), seed, training=True
            )
            scaled = done.pairs["loss"][0] * (scale * live)
        found = tape.gradient(scaled, [weight.value for weight in weights])
        trained = [weight for weight, gradient in zip(weights, found, strict=True) if gradient is not None]
        if not trained:
            raise InputError("model: no trainable weight affects the loss. Is every layer frozen?")
        self.layout = Layout(trained, done.assigned, list(done.pairs), self._dtype)
        samples = live * values[0].shape[0]
        pieces = [tf.convert_to_tensor(gradient) for gradient in found if gradient is not None]
        for weight in done.assigned:
            new, old = (
                tf.cast(value, self._dtype) for value in (done.scope.get_current_value(weight), weight.value)
            )
            pieces.append((new - old) * samples)
        pieces += [
            tf.stack([part for pair in done.pairs.values() for part in pair]) * live,
            samples,
            controls[2:],
        ]
        return tf.concat([tf.reshape(tf.cast(piece, self._dtype), [-1]) for piece in pieces], axis=0)

    def for_size(self, size: int) -> Compiled:
        if (size, self.xla) not in self._compiled:
            specs = [tf.TensorSpec([2], tf.int64), tf.TensorSpec([3], self._dtype)]
            self._compiled[size, self.xla] = Compiled(
                self._flat, specs + batch_specs(self._fields, size), self.xla
            )
        return self._compiled[size, self.xla]
