"""One training step: the one path for every model, feed, backend, precision and number of ranks."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from hvdtrain.cluster.cluster import Cluster
from hvdtrain.cluster.devices import own_gpu
from hvdtrain.cluster.free_memory import peak_memory
from hvdtrain.data.feeding.feed import Feed, MicroBatch, StepData
from hvdtrain.errors import InputError
from hvdtrain.runs.checkpoints.loss_scale import LossScale
from hvdtrain.runs.timing import PARTS
from hvdtrain.train.clock import Clock
from hvdtrain.train.optimizers import rated_optimizers, set_rates
from hvdtrain.train.splitting.waves import UpdateRequest
from hvdtrain.train.step.batchnorm import Statistics
from hvdtrain.train.step.copies import Copies
from hvdtrain.train.step.gpu import as_argument
from hvdtrain.train.step.outcome import Outcome, Taken, outcome_from_gpu, outcome_of
from hvdtrain.train.step.tracing import Controls, Trace, Traces
from hvdtrain.train.step.update import Turn, Updating
from hvdtrain.train.step.whole_batches import WholeBatches
from hvdtrain.train.updaters.layout import Layout
from hvdtrain.train.updaters.update_settings import UpdateSettings
from hvdtrain.train.updaters.updater_choice import UpdaterChoice
from hvdtrain.upstream.keras_internals import is_metric_variable, is_seed_variable, stored
from hvdtrain.upstream.tensorflow_internals import NO_PASSES, Compiled


class Results(NamedTuple):
    """What a training step's function returns."""

    names: Mapping[str, Any]  # Its keys name the rows of `pairs`. Its values are (), and so no tensors.
    pairs: Any  # A sum and its weight, for "loss" and for each named term.
    logs: Mapping[str, Any]  # What Keras's `train_step` returned.


class Stepper:
    """What the loop and the hooks know of a step. `steered` are the optimizers whose rates the run sets."""

    def __init__(self, feed: Feed, copies: Copies) -> None:
        self.feed = feed
        self.copies = copies
        self.steered: Sequence[keras.Optimizer] = []
        self.clock = Clock()
        self.loss_scale = LossScale()
        self.route = "none, since the batch is not cut"  # How the gradients travel.
        self.before_update: Callable[[], None] = lambda: None  # The weights are still unchanged then.
        self.logs: Mapping[str, Any] = {}  # What the last `train_step` returned.

    @property
    def xla(self) -> bool:
        return False

    def __call__(self, number: int, data: StepData, rates: Sequence[float], stop: bool) -> Taken:
        raise NotImplementedError

    def usage_of_ranks(self, cluster: Cluster) -> np.ndarray:
        """Returns a row for each rank: its seconds so far in each of the `PARTS`, and its peak memory."""
        own = np.array([[*(self.clock.seconds[part] for part in PARTS), peak_memory()]], np.float64)
        return cluster.concatenate(own, np.ones(cluster.size, np.int64))

    def _rate(self, optimizers: Sequence[keras.Optimizer], rates: Sequence[float]) -> float | None:
        """Returns the first optimizer's rate if the run has set it, 0 without optimizers, and else None."""
        if not optimizers:
            return 0.0
        return rates[0] if rates and self.steered[0] is rated_optimizers(optimizers[0])[0] else None


class Step(Stepper):
    """A training step that is traced once and split over the ranks.

    The constructor traces. All ranks call `prepare` together, once the variables have their values.
    """

    def __init__(
        self,
        tracer: Traces,
        feed: Feed,
        copies: Copies,
        settings: UpdateSettings,
        statistics: Statistics,
    ) -> None:
        super().__init__(feed, copies)
        cluster = copies.cluster
        self.batches = WholeBatches(tracer, feed, cluster, statistics, self._update_for, self._note_exchange)
        self.trace = self.batches.usual_trace()
        self.op_types = self.trace.op_types
        self.reseed: Callable[[int], None] = lambda number: None
        self._choices: dict[tuple[int, ...], UpdaterChoice] = {}
        self._updates: dict[tuple[tuple[int, ...], bool], Updating] = {}
        self._is_on_gpu = bool(own_gpu())
        self._earlier: Callable[[], Outcome] | None = None  # The host has not waited for this step.
        self._cluster = cluster
        self._settings = settings
        self._turn = Turn()
        if self.trace.has_unmarked_updates and (settings.clip_norm or settings.edits):
            raise InputError(
                "clip_norm, and hooks that change gradients: the step applies gradients inside a branch or a "
                "loop, or to a plain tf.Variable, where they cannot be reached. Clip them in the step."
            )
        # A step that is skipped leaves these as they were. BatchNorm's statistics are among them.
        self.assigned = [
            own
            for own in self.trace.written
            if not (is_seed_variable(own) or is_metric_variable(own) or own is self.trace.counters)
        ]
        self._snapshot = Compiled(
            lambda: [tf.identity(variable) for variable in self.assigned], [], passes=NO_PASSES
        )

    @property
    def xla(self) -> bool:
        return self.batches.xla

    @property
    def updates(self) -> list[Updating]:
        """Returns the updates that suit the present choice of XLA."""
        return [own for (_, xla), own in self._updates.items() if xla == self.xla]

    def prepare(self) -> None:
        self.batches.program(self.batches.signature.usual_samples)
        self.route = next((own.route for own in self.updates), "allreduces inside the step")

    def _note_exchange(self, seconds: float) -> None:
        self.clock.move(seconds, "compute", "communication")

    def _update_for(self, trace: Trace, request: UpdateRequest) -> tuple[Updating, int]:
        application = trace.applications[request.number]
        if application.key not in self._choices:
            layout = Layout(application.dense, application.by_rows, request.riders)
            distinct = {own.key: own for own in trace.applications}.values()
            writers = Counter(id(stored(weight)) for own in distinct for weight in (*own.dense, *own.by_rows))
            writers.update(map(id, trace.written))
            settings = replace(
                self._settings,
                is_one_pass=self._settings.is_one_pass and self.batches.is_cut(self.feed.share.batch_size),
                has_other_exchanges=request.has_other_exchanges,
                has_varying_lookups=request.has_varying_lookups,
                is_sole_writer=all(writers[id(stored(own))] == 1 for own in layout.weights),
            )
            self._choices[application.key] = UpdaterChoice(
                layout, application.optimizer, settings, self.copies, self.feed.share
            )
        if (key := (application.key, self.xla)) not in self._updates:
            updater = self._choices[application.key].for_pass(self.xla)
            self._updates[key] = Updating(application, updater, self._cluster, self._turn, self.clock)
        updating = self._updates[key]
        return updating, updating.updater.layout.rider_size

    def _timed(self, micro_batches: Iterator[MicroBatch]) -> Iterator[MicroBatch]:
        self.clock.charge("compute")
        for micro_batch in micro_batches:
            self.clock.charge("data")
            yield micro_batch
            self.clock.charge("compute")

    def __call__(self, number: int, data: StepData, rates: Sequence[float], stop: bool) -> Taken:
        set_rates(self.steered, rates)
        self.reseed(number)
        rate = self._rate(self.trace.optimizers, rates)
        if rate is None and not self.trace.applications:
            rate = float(rated_optimizers(self.trace.optimizers[0])[0].learning_rate)
        before = self._snapshot() if self.assigned and self._settings.skips_non_finite else []
        results = self._run(data, stop)
        numbers = list(results.names), results.pairs, self._turn.vectors, rate
        # A dynamic loss scale must hear of an overflow before the next step.
        if self._is_on_gpu and self._turn.vectors and not self.loss_scale.is_dynamic:
            return self._without_waiting(outcome_from_gpu(*numbers), before, stop)
        outcome = outcome_of(*numbers)
        self.clock.charge("compute")
        if not outcome.applied:
            for variable, value in zip(self.assigned, before, strict=True):
                variable.assign(value)
        self.loss_scale.observe(outcome.applied)
        stop = outcome.has_stop_votes if self._turn.vectors else bool(self._cluster.max(stop))
        return Taken(lambda: outcome, stop)

    def _without_waiting(self, outcome: Callable[[], Outcome], before: list[tf.Tensor], stop: bool) -> Taken:
        """Returns the step without waiting for the GPU to finish it.

        The host stays one step ahead of the GPU, and so hears the other ranks' votes one step late.
        """
        if before:
            self._undo_if_skipped(self._turn.vectors, before)
        earlier, self._earlier = self._earlier, outcome
        with self._cluster.waiting():
            has_votes = earlier is not None and earlier().has_stop_votes
        self.clock.charge("compute")
        return Taken(self._earlier, stop if self._cluster.size == 1 else has_votes, is_done=False)

    @cached_property
    def _undo_if_skipped(self) -> Callable[[list[Any], list[tf.Tensor]], None]:
        def undo(vectors: list[tf.Tensor], before: list[tf.Tensor]) -> None:
            applied = tf.reduce_all([vector[-1] > 0 for vector in vectors])
            for variable, value in zip(self.assigned, before, strict=True):
                variable.assign(tf.where(applied, variable, value), read_value=False)

        return tf.function(undo, autograph=False)

    def _run(self, data: StepData, stop: bool, is_dry: bool = False) -> Results:
        turn, scale = self._turn, self.loss_scale.value
        turn.samples, turn.stop, turn.loss_scale, turn.is_dry = data.samples, stop, scale, is_dry
        turn.before_update, turn.vectors = self.before_update, []
        controls = Controls(*(as_argument(np.array(number, np.float32)) for number in (stop, scale)))
        results = self.batches(data._replace(micro_batches=self._timed(data.micro_batches)), controls)
        self.logs = results.logs
        return results

    def dry_run(self, samples: int | None = None) -> Outcome:
        """Takes a step on example data, and leaves every variable as it was. All ranks call it."""
        with unchanged(self.trace.written):
            data = self.feed.example_step(samples or self.batches.signature.usual_samples)
            results = self._run(data, False, is_dry=True)
            return outcome_of(list(results.names), results.pairs, self._turn.vectors, None)


@contextmanager
def unchanged(variables: Sequence[tf.Variable]) -> Iterator[None]:
    """Undoes what the code inside assigns to the variables."""
    before = [tf.identity(variable) for variable in variables]
    try:
        yield
    finally:
        for variable, value in zip(variables, before, strict=True):
            variable.assign(value, read_value=False)
