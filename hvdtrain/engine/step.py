"""One update: the one path for every backend, precision and degree of accumulation."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from hvdtrain.cluster.cluster import Cluster
from hvdtrain.config.settings import Config
from hvdtrain.data.feeds import TrainFeed
from hvdtrain.data.loader import Batches
from hvdtrain.data.seeds import Purpose, derive
from hvdtrain.data.source import Rows
from hvdtrain.engine.clock import Clock
from hvdtrain.engine.gradients import Gradients
from hvdtrain.engine.loss_scale import LossScale
from hvdtrain.engine.reduction import CompressedReduction, ExactReduction, Reduction
from hvdtrain.engine.sync_batchnorm import SyncBatchNorm
from hvdtrain.engine.task import Task
from hvdtrain.engine.update import GradientEdit, compile_update


class Outcome(NamedTuple):
    """Global values, equal on all ranks."""

    pairs: dict[str, tuple[float, float]]  # (sum, weight) of "loss" and of each named term.
    rate: float
    gradient_norm: float
    applied: bool
    stop: bool  # Whether any rank asked to. The vote rides along with the gradients.


def model_seed(seed: int, step: int, slot: int) -> np.ndarray:
    key = derive(seed, Purpose.MODEL, step, slot)
    return np.array([key >> 34, key & (1 << 30) - 1], np.int64)


class Step:
    def __init__(
        self,
        task: Task,
        optimizer: keras.Optimizer,
        feed: TrainFeed,
        cluster: Cluster,
        config: Config,
        edits: Sequence[GradientEdit],
    ) -> None:
        self.clock, self.loss_scale = Clock(), LossScale.for_run(config.precision, config.batch_size)
        self._feed, self._cluster, self._seed = feed, cluster, config.seed
        self._sync = (
            SyncBatchNorm(task.model, cluster) if config.sync_batchnorm and cluster.size > 1 else None
        )
        self.gradients = Gradients(task, feed.loader.fields, feed.share.largest_piece, self._sync)
        layout = self.gradients.layout
        self._update = compile_update(layout, optimizer, config.clip_norm, edits)
        is_compressed = config.compression and cluster.size > 1
        reduction = ExactReduction if config.exact else CompressedReduction if is_compressed else Reduction
        self._reduction = reduction(cluster, layout, feed.share)
        self._dtype = layout.dtype.as_numpy_dtype

    def stand_in(self, size: int) -> Rows:
        """A real sample, repeated."""
        return {
            key: values.repeat(size, axis=0) for key, values in self._feed.loader.read(np.array([0])).items()
        }

    def vector(self, batch: Rows, seed: np.ndarray, stop: bool, live: bool = True) -> tf.Tensor:
        values = [batch[key] for key in self._feed.loader.fields]
        controls = np.array([self.loss_scale.value, live, stop], self._dtype)
        return self.gradients.for_size(len(values[0]))(seed, controls, *values)

    def _vectors(self, batches: Batches, step: int, batch_length: int, stop: bool) -> Iterator[tf.Tensor]:
        pieces = self._feed.share.pieces(batch_length)
        for piece in pieces:
            self.clock.charge("compute")
            batch = next(batches)
            self.clock.charge("data")
            self._cluster.tick()
            yield self.vector(batch, model_seed(self._seed, step, piece.start), stop)
        if self._sync and not pieces:  # The others wait for this rank inside their forward pass.
            yield self.vector(self.stand_in(1), model_seed(self._seed, step, 0), stop, live=False)

    def __call__(self, batches: Batches, step: int, batch_length: int, rate: float, stop: bool) -> Outcome:
        own = self._reduction.locally(self._vectors(batches, step, batch_length, stop), stop)
        self.clock.charge("compute")
        with self._cluster.waiting():
            summed = self._reduction.globally(own, stop, batch_length)
        self.clock.charge("communication")
        result = self._update(summed, np.array([rate, self.loss_scale.value], self._dtype))
        *sums, _, stop_votes, norm, applied = result.numpy().tolist()
        self.loss_scale.observe(bool(applied))
        self.clock.charge("compute")
        pairs = dict(zip(self.gradients.layout.names, zip(sums[::2], sums[1::2], strict=True), strict=True))
        return Outcome(pairs, rate, norm, bool(applied), stop_votes > 0)
