"""Adam, with each rank of a host updating its share of the weights. Neither they nor the state are copied."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from hvdtrain.cluster.host import Host
from hvdtrain.kernels.blocks import Blocks, addresses_of, run_kernel
from hvdtrain.kernels.library import library
from hvdtrain.train.step.copies import Copies
from hvdtrain.train.updaters.fused_adam import suits_kernel
from hvdtrain.train.updaters.layout import TOTALS_SIZE, Layout, Totals
from hvdtrain.train.updaters.shared_variables import SharedVariables
from hvdtrain.train.updaters.update_settings import Update, UpdateSettings
from hvdtrain.upstream.keras_internals import adam_slots, is_decayed, stored
from hvdtrain.upstream.tensorflow_internals import Compiled, on_host

_GRADIENT_FIELDS = 5  # The struct `Gradient` in adam.cc has so many.


def obstacle_to_sharing(layout: Layout, optimizer: keras.Optimizer, settings: UpdateSettings) -> str | None:
    """Returns what a shared update needs and this run lacks, or None.

    Nothing here depends on the ranks, so that an exact run has the same update on any number of them.
    """
    if library() is None:
        return "hvdtrain's CPU kernels (`hvdtrain install-kernels`), and no GPU"
    if not suits_kernel(optimizer):
        return "Adam or AdamW, without amsgrad"
    weights = layout.weights
    clips = optimizer.clipnorm or optimizer.global_clipnorm or optimizer.clipvalue
    numbers = (optimizer.beta_1, optimizer.beta_2, optimizer.epsilon, optimizer.weight_decay or 0)
    needs = {
        "plain numbers as the optimizer's settings": all(isinstance(value, int | float) for value in numbers),
        "no use_ema, gradient_accumulation_steps or loss_scale_factor": not (
            optimizer.use_ema or optimizer.gradient_accumulation_steps or optimizer.loss_scale_factor
        ),
        "no hook that changes gradients": not settings.edits,
        "float32 weights": layout.dtype == tf.float32 and all(w.dtype == "float32" for w in weights),
        "no constraints": all(weight.constraint is None for weight in weights),
        "no empty weight": all(math.prod(weight.shape) for weight in weights),
        "nothing else in the step that changes those weights": settings.is_sole_writer,
        "no clipping of embeddings by the optimizer": not (clips and layout.by_rows and settings.as_keras),
    }
    return next((need for need, is_met in needs.items() if not is_met), None)


class _Rows(NamedTuple):
    numbers: np.ndarray  # Distinct and ascending.
    sums: np.ndarray
    squares: np.ndarray | None


def _by_row(numbers: Any, values: Any, squares_each: bool) -> _Rows:
    distinct, places = np.unique(numbers, return_inverse=True)

    def added(rows: Any) -> np.ndarray:
        return on_host(tf.math.unsorted_segment_sum(rows, places, len(distinct)))

    return _Rows(distinct, added(values), added(tf.square(values)) if squares_each else None)


def _cut(norm: Any, limit: float | None) -> Any:
    return limit / np.maximum(norm, limit) if limit else 1.0


class _Numbers(NamedTuple):
    """The optimizer's settings, under its names for them."""

    beta_1: float
    beta_2: float
    epsilon: float
    clipnorm: float | None
    global_clipnorm: float | None
    clipvalue: float | None


def _numbers_of(optimizer: keras.optimizers.Adam) -> list[Any]:
    return [(value := getattr(optimizer, name)) and float(value) for name in _Numbers._fields]


def _counted_step(optimizer: keras.optimizers.Adam, steps: tf.Tensor) -> tf.Tensor:
    """Returns the rate and the count of earlier steps, and then adds to that count."""
    iterations = optimizer.iterations
    found = [tf.cast(tf.identity(value), tf.float64) for value in (optimizer.learning_rate, iterations)]
    iterations.assign_add(tf.cast(steps, iterations.dtype))
    return tf.stack(found)


class SharedAdam:
    def __init__(
        self, layout: Layout, optimizer: keras.optimizers.Adam, settings: UpdateSettings, copies: Copies
    ) -> None:
        self._cluster = cluster = copies.cluster
        self.host = Host(cluster)
        self._layout = layout
        self._numbers = _Numbers(*copies.value(partial(_numbers_of, optimizer)))
        self._settings = settings

        weights = layout.weights
        self._blocks = Blocks([math.prod(weight.shape) for weight in weights], self.host.rank, self.host.size)
        slots = copies.variables(lambda: [slot for own in weights for slot in adam_slots(optimizer, own)])
        groups = [list(map(stored, weights)), slots[::2], slots[1::2]]
        self._variables = SharedVariables(groups, self._blocks, self.host, cluster)
        self._decays = np.array(
            copies.value(lambda: [(optimizer.weight_decay or 0) * is_decayed(optimizer, w) for w in weights])
        )
        self._squares = self.host.zeros(self._blocks.count)
        self._barrier = self.host.zeros(2)
        self._count_step = copies.compiled(
            lambda: Compiled(partial(_counted_step, optimizer), [tf.TensorSpec([], tf.int64)])
        )
        # They are claimed now, so that no rank holds its own copy of the state beside its first gradients.
        self._variables.claim()
        self._wait_for_host()

    def _wait_for_host(self) -> None:
        if self.host.size > 1:
            with self._cluster.waiting():
                run_kernel("wait_on_host", np.append(addresses_of(self._barrier), self.host.size))

    def apply(self, summed: Any, rows: Sequence[Any], loss_scale: float, is_dry: bool) -> np.ndarray:
        """Takes Adam's step on this rank's blocks, and reads only those of the gradients in `summed`."""
        layout = self._layout
        is_apart = isinstance(summed, list)
        *dense, rest = map(on_host, summed) if is_apart else layout.arrays_in(on_host(summed))
        totals = Totals(*rest[-TOTALS_SIZE:].tolist())
        riders = rest[:-TOTALS_SIZE].astype(np.float64)
        factor = 1 / loss_scale / totals.divisor if totals.divisor else 0.0
        sparse = [_by_row(*pair, self._settings.as_keras) for pair in zip(rows[::2], rows[1::2], strict=True)]
        gradients = self._table_of(dense, sparse)
        norms = self._norms(gradients, sparse, factor)
        norm = math.sqrt(math.fsum(norms**2))

        is_finite = bool(norm < np.finfo(np.float32).max) and math.isfinite(totals.loss)
        is_taken = is_finite or not self._settings.skips_non_finite
        applies = is_taken and not is_dry
        rate, earlier_steps = self._count_step(np.array(applies, np.int64)).numpy().tolist()
        self._variables.claim()
        if applies:
            for_weights = np.stack([factor * self._clipping(norms, norm), self._decays * rate], axis=1)
            for_step = self._numbers_of_step(rate, int(earlier_steps) + 1)
            inputs = (gradients, for_weights.astype(np.float32), for_step, self._variables.group_addresses)
            run_kernel("adam_on_blocks", *self._blocks.for_kernel, *inputs)
        self._wait_for_host()
        return np.concatenate([riders, Update(totals.stop_votes, rate, norm, is_taken)])

    def _table_of(self, dense: list[np.ndarray], sparse: list[_Rows]) -> np.ndarray:
        table = np.zeros((len(dense) + len(sparse), _GRADIENT_FIELDS), np.int64)
        table[: len(dense), 0] = addresses_of(*dense)
        for entry, rows, weight in zip(table[len(dense) :], sparse, self._layout.by_rows, strict=True):
            sums, numbers = addresses_of(rows.sums, rows.numbers)
            squares = 0 if rows.squares is None else rows.squares.ctypes.data
            entry[:] = sums, math.prod(weight.shape[1:]), len(rows.numbers), numbers, squares
        return table

    def _norms(self, gradients: np.ndarray, sparse: list[_Rows], factor: float) -> np.ndarray:
        """Returns the norm of each weight's gradient, times the factor."""
        inputs = (gradients, np.array([factor], np.float32), addresses_of(self._squares))
        run_kernel("squares_of_blocks", *self._blocks.for_kernel, *inputs)
        self._wait_for_host()
        squares = np.add.reduceat(self._squares, self._blocks.firsts[:-1], dtype=np.float64)
        for index, rows in enumerate(sparse, len(self._layout.trained)):
            squares[index] = np.square(rows.sums, dtype=np.float64).sum() * factor**2
        return np.sqrt(squares)

    def _clipping(self, norms: np.ndarray, norm: float) -> np.ndarray:
        """Returns each gradient's clipping factor, by `clip_norm` and then the optimizer's settings."""
        cuts = np.full(len(norms), _cut(norm, self._settings.clip_norm))
        cuts *= _cut(cuts * norms, self._numbers.clipnorm)
        return cuts * _cut(cuts * norm, self._numbers.global_clipnorm)

    def _numbers_of_step(self, rate: float, step: int) -> np.ndarray:
        optimizer = self._numbers
        # Keras raises the betas to their powers once they are rounded.
        beta_1, beta_2 = (float(np.float32(beta)) for beta in (optimizer.beta_1, optimizer.beta_2))
        alpha = rate * math.sqrt(1 - beta_2**step) / (1 - beta_1**step)
        numbers = [alpha, 1 - optimizer.beta_1, 1 - optimizer.beta_2, optimizer.epsilon]
        return np.array([*numbers, optimizer.clipvalue or math.inf], np.float32)
