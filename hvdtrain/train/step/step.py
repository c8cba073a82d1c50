"""One update: the one path for every feed, backend, precision and degree of accumulation."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from hvdtrain.cluster.cluster import Cluster
from hvdtrain.data.feeding.feed import Feed, StepData
from hvdtrain.data.seeds import Purpose, derive
from hvdtrain.formats.source import Rows
from hvdtrain.runs.checkpoints.loss_scale import LossScale
from hvdtrain.train.clock import Clock
from hvdtrain.train.step.batch_signature import BatchSignature
from hvdtrain.train.step.gpu import own_gpu
from hvdtrain.train.step.gradients import Contribution, Controls, Gradients, warn_of_unsaved_state
from hvdtrain.train.step.sync_batchnorm import SyncBatchNorm
from hvdtrain.train.task import Task
from hvdtrain.train.updaters.layout import Layout, Totals
from hvdtrain.train.updaters.update_settings import Update, UpdateSettings
from hvdtrain.train.updaters.updater_choice import make_updater
from hvdtrain.upstream.tensorflow_internals import Compiled


class Outcome(NamedTuple):
    """Global values, equal on all ranks."""

    pairs: dict[str, tuple[float, float]]  # (sum, weight) of "loss" and of each named term.
    rate: float
    gradient_norm: float
    applied: bool
    stop: bool  # Whether any rank asked to. The vote rides along with the gradients.


class Pass(NamedTuple):
    rows: Rows
    seed: np.ndarray
    controls: Controls


def model_seed(seed: int, step: int, slot: int) -> np.ndarray:
    """Two numbers of 30 bits, for the micro-batch that starts at this slot of the global batch."""
    key = derive(seed, Purpose.MODEL, step, slot)
    return np.array([key >> 34, key % 2**30], np.int64)


class Stepper(ABC):
    """What the loop and the hooks know of a step."""

    def __init__(self, feed: Feed) -> None:
        self.feed = feed
        self.clock = Clock()
        self.loss_scale = LossScale()
        self.xla = False
        self.route = "allreduces inside the step"  # How the gradients travel.
        self.before_update: Callable[[], None] = lambda: None  # The variables are still unchanged then.

    @abstractmethod
    def __call__(self, number: int, data: StepData, rates: Sequence[float], stop: bool) -> Outcome:
        """`rates` are for the optimizers that the run steers."""


class Step(Stepper):
    def __init__(
        self,
        task: Task,
        optimizer: keras.Optimizer,
        feed: Feed,
        cluster: Cluster,
        settings: UpdateSettings,
        seed: int = 0,
        sync: SyncBatchNorm | None = None,
        gradients: Gradients | None = None,
    ) -> None:
        super().__init__(feed)
        self._cluster = cluster
        self._seed = seed
        self._sync = sync
        self._is_on_gpu = bool(own_gpu())
        self._packed_passes: dict[tuple[Any, bool], Compiled] = {}
        self._sending_passes: dict[tuple[Any, bool], Compiled] = {}
        self._weight_passes: dict[tuple[Any, bool], Compiled] = {}

        pieces = feed.share.batch_size / feed.share.largest_piece
        self.gradients = gradients or Gradients(
            task, BatchSignature(feed.fields), sync, pieces, takes_rows=not settings.edits
        )
        signature = self.gradients.signature
        usual_pass = self.gradients.traced(signature.usual_key(feed.share.largest_piece))
        self.op_types = usual_pass.op_types()
        self.gradients.require_known_state(usual_pass)
        warn_of_unsaved_state(self.op_types)
        example = usual_pass.concrete.structured_outputs
        self._dtype = self.gradients.dtype.as_numpy_dtype
        self._loss_parts = len(example.part_weights[1:])  # 0 when the loss has one part.
        self._ones = tf.ones([self._loss_parts], self.gradients.dtype)
        self._layout = Layout.of(
            example, task.model.weights, self.gradients.tallied, self.gradients.by_rows or ()
        )
        self._optimizer = optimizer
        self._settings = replace(settings, is_one_pass=settings.is_one_pass and not sync)

    def prepare_update(self) -> None:
        """Before anything else, and on all ranks together, unlike the constructor, which may fail on some."""
        self.updater = make_updater(
            self._layout, self._optimizer, self._settings, self._cluster, self.feed.share, self.op_types
        )
        self.route = self.updater.route

    def __call__(self, number: int, data: StepData, rates: Sequence[float], stop: bool) -> Outcome:
        own = self.updater.add_own(self._passes(number, data, stop), stop, data.samples)
        if self._is_on_gpu and self._cluster.size > 1 and not self.updater.sums_in_pass:
            tf.test.experimental.sync_devices()  # The sum must wait anyway, and would be blamed for it.
        self.clock.charge("compute")
        self.before_update()
        self.clock.charge("checkpoint")
        with self._cluster.waiting():
            summed = self.updater.add_ranks(own, stop, data.samples)
        self.clock.charge("communication")
        update = self.updater.apply(summed, rates, self.loss_scale.value)
        self.loss_scale.observe(update.applied)
        self.clock.charge("compute")
        totals = update.totals
        return Outcome(totals.pairs, update.rate, update.gradient_norm, update.applied, totals.stop_votes > 0)

    def _passes(self, number: int, data: StepData, stop: bool) -> Iterator[Any]:
        passes: Iterable[Pass] = self._planned_passes(number, data, stop)
        part_factors = None
        if self._loss_parts:
            passes = list(passes)
            part_factors = self._part_factors(passes)
        for planned in passes:
            take = self._sending_pass if self.updater.sums_in_pass else self.one_pass
            yield take(planned, part_factors)

    def _planned_passes(self, number: int, data: StepData, stop: bool) -> Iterator[Pass]:
        controls = Controls(global_samples=data.samples, loss_scale=self.loss_scale.value, stop=stop)
        has_samples = False
        self.clock.charge("compute")
        for rows, first_slot in data.micro_batches:
            self.clock.charge("data")
            self._cluster.tick()
            has_samples = True
            yield Pass(rows, model_seed(self._seed, number, first_slot), controls)
            self.clock.charge("compute")
        if not has_samples and (self._sync or self.updater.sums_in_pass):
            # The others wait for this rank inside their pass.
            rows = self.feed.example(1 if self._sync else self.feed.share.largest_piece)
            yield Pass(rows, model_seed(self._seed, number, 0), controls._replace(batch_counts=0))

    def _part_factors(self, passes: list[Pass]) -> list[float]:
        """For each part of the loss: the loss's global weight over the part's.

        It takes a look at all micro-batches first. TensorFlow prunes that down to the masks.
        """
        own = []
        for planned in passes:
            weights = self._call(self._weight_passes, _part_weights, False, planned, None)
            own.append((weights.numpy() * planned.controls.batch_counts).tolist())
        rows = [weights for rank in self._cluster.gather(own) for weights in rank]
        # fsum gives the same bits in any order.
        loss_weight, *part_weights = (math.fsum(column) for column in zip(*rows, strict=True))
        return [loss_weight / weight if weight else 0 for weight in part_weights]

    def one_pass(self, planned: Pass, part_factors: Sequence[float] | None = None) -> Any:
        """A micro-batch's contribution, packed by the updater. It changes nothing."""
        return self._call(self._packed_passes, self.updater.pack, self.xla, planned, part_factors)

    def _sending_pass(self, planned: Pass, part_factors: Sequence[float] | None) -> Any:
        pack, send = self.updater.pack, self.updater.send
        return self._call(self._sending_passes, pack, self.xla, planned, part_factors, send)

    def _trial_pass(self, rows: Rows) -> Any:
        """Of these samples as a batch of their own."""
        samples = len(next(iter(rows.values())))
        planned = Pass(rows, model_seed(0, 0, 0), Controls(samples, self.loss_scale.value))
        return self.one_pass(planned, self._part_factors([planned]) if self._loss_parts else None)

    def try_pass(self, rows: Rows) -> Totals:
        return self.updater.totals_of(self._trial_pass(rows))

    def try_update(self, rows: Rows) -> Update:
        """At a rate of 0, but it does change the optimizer's state and BatchNorm's statistics."""
        rates = [0.0] * self.updater.applier.rate_count
        return self.updater.apply(self._trial_pass(rows), rates, self.loss_scale.value)

    def _call(
        self,
        compiled: dict[tuple[Any, bool], Compiled],
        finish: Callable[[Contribution], Any],
        xla: bool,
        planned: Pass,
        part_factors: Sequence[float] | None,
        send: Callable[[Any], Any] | None = None,
    ) -> Any:
        """The pass, then `finish` and `send`, as one function that is compiled once for each shape key."""
        arguments = self.gradients.signature.as_arguments(planned.rows)
        key = self.gradients.signature.shape_key(arguments)
        if (key, xla) not in compiled:
            specs = self.gradients.specs(key)
            # XLA would compile an open shape anew for each value that it takes.
            uses_xla = xla and all(spec.shape.is_fully_defined() for spec in specs[-len(arguments) :])
            traced = self.gradients.traced(key, uses_xla).concrete
            if send and not uses_xla:  # It puts the pass's ops in order, so they must be in its own graph.
                traced = partial(self.gradients.rewritten_contribution, self.gradients.uses_kernels)
            compiled[key, xla] = _compiled(lambda *values: finish(traced(*values)), send, specs, uses_xla)
        controls = np.array(planned.controls, self._dtype)
        factors = self._ones if part_factors is None else np.array(part_factors, self._dtype)
        return compiled[key, xla](planned.seed, controls, factors, *arguments)


def _compiled(
    finished_pass: Callable[..., Any],
    send: Callable[[Any], Any] | None,
    specs: list[tf.TensorSpec],
    xla: bool,
) -> Compiled:
    if send is None:
        return Compiled(finished_pass, specs, xla)
    if xla:  # It cannot call into Python.
        finished_pass = Compiled(finished_pass, specs, xla).concrete
    return Compiled(lambda *values: send(finished_pass(*values)), specs)


def _part_weights(contribution: Contribution) -> tf.Tensor:
    return tf.stack(contribution.part_weights)
