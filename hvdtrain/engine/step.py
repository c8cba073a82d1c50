"""One update: the one path for every feed, backend, precision and degree of accumulation."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
import numpy as np

from hvdtrain.cluster.cluster import Cluster
from hvdtrain.data.feed import Feed, StepData
from hvdtrain.data.seeds import Purpose, derive
from hvdtrain.data.source import Rows
from hvdtrain.engine.batches import BatchSignature
from hvdtrain.engine.clock import Clock
from hvdtrain.engine.gradients import Controls, Gradients, require_known_state
from hvdtrain.engine.loss_scale import LossScale
from hvdtrain.engine.sync_batchnorm import SyncBatchNorm
from hvdtrain.engine.task import Task
from hvdtrain.engine.updaters.choice import choose_updater
from hvdtrain.engine.updaters.plain import UpdateSettings
from hvdtrain.internals.tensorflow_internals import Compiled


class Outcome(NamedTuple):
    """Global values, equal on all ranks."""

    pairs: dict[str, tuple[float, float]]  # (sum, weight) of "loss" and of each named term.
    rate: float
    gradient_norm: float
    applied: bool
    stop: bool  # Whether any rank asked to. The vote rides along with the gradients.


def model_seed(seed: int, step: int, slot: int) -> np.ndarray:
    """Two numbers of 30 bits, for the micro-batch that starts at this slot of the global batch."""
    key = derive(seed, Purpose.MODEL, step, slot)
    return np.array([key >> 34, key % 2**30], np.int64)


class Step:
    def __init__(
        self,
        task: Task,
        optimizer: keras.Optimizer,
        feed: Feed,
        cluster: Cluster,
        settings: UpdateSettings,
        seed: int = 0,
        sync: SyncBatchNorm | None = None,
    ) -> None:
        self.clock = Clock()
        self.loss_scale = LossScale()
        self.xla = False
        self.feed = feed
        self._cluster = cluster
        self._seed = seed
        self._sync = sync
        self._packed_passes: dict[tuple[int, bool], Compiled] = {}

        self.gradients = Gradients(task, BatchSignature(feed.fields), sync)
        usual_pass = self.gradients.traced(feed.share.largest_piece)
        self.op_types = usual_pass.op_types()
        require_known_state(task, usual_pass, self.op_types)
        example = usual_pass.concrete.structured_outputs
        kind = choose_updater(settings, cluster.size)
        self.updater = kind(example, task.model, optimizer, settings, cluster, feed.share)

    def __call__(self, number: int, data: StepData, rate: float, stop: bool) -> Outcome:
        own = self.updater.add_own(self._passes(number, data, stop), stop)
        self.clock.charge("compute")
        with self._cluster.waiting():
            summed = self.updater.add_ranks(own, stop, data.samples)
        self.clock.charge("communication")
        update = self.updater.apply(summed, rate, self.loss_scale.value)
        self.loss_scale.observe(update.applied)
        self.clock.charge("compute")
        totals = update.totals
        return Outcome(totals.pairs, rate, update.gradient_norm, update.applied, totals.stop_votes > 0)

    def _passes(self, number: int, data: StepData, stop: bool) -> Iterator[Any]:
        controls = Controls(loss_scale=self.loss_scale.value, stop=stop)
        has_samples = False
        self.clock.charge("compute")
        for rows, first_slot in data.micro_batches:
            self.clock.charge("data")
            self._cluster.tick()
            has_samples = True
            yield self.one_pass(rows, model_seed(self._seed, number, first_slot), controls)
            self.clock.charge("compute")
        if self._sync and not has_samples:  # The others wait for this rank inside their forward pass.
            seed = model_seed(self._seed, number, 0)
            yield self.one_pass(self.feed.example(1), seed, controls._replace(live=0))

    def one_pass(self, rows: Rows, seed: np.ndarray, controls: Controls) -> Any:
        """A micro-batch's contribution, packed by the updater. It changes nothing."""
        arguments = self.gradients.signature.as_arguments(rows)
        control_vector = np.array(controls, self.gradients.dtype.as_numpy_dtype)
        return self._packed_pass(len(arguments[0]))(seed, control_vector, *arguments)

    def _packed_pass(self, size: int) -> Compiled:
        if (size, self.xla) not in self._packed_passes:
            traced = self.gradients.traced(size).concrete
            self._packed_passes[size, self.xla] = Compiled(
                lambda *arguments: self.updater.pack(traced(*arguments)), self.gradients.specs(size), self.xla
            )
        return self._packed_passes[size, self.xla]
