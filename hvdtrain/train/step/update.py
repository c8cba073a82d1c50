"""What stands where a step applies gradients: sum them over pieces and ranks, and have the optimizer step."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from hvdtrain.cluster.cluster import Cluster
from hvdtrain.cluster.devices import own_gpu
from hvdtrain.train.clock import Clock
from hvdtrain.train.splitting.segments import Contribution, Lookup
from hvdtrain.train.step.gpu import way_off_gpu
from hvdtrain.train.step.marks import Application
from hvdtrain.train.updaters.plain import Updater
from hvdtrain.train.updaters.rows import LookedUpRows


@dataclass
class Turn:
    """The step under way, as its updates know it."""

    samples: int = 0
    stop: bool = False
    loss_scale: float = 1.0
    is_dry: bool = False  # The gradients are summed, and nothing is applied.
    before_update: Callable[[], None] = lambda: None
    vectors: list[Any] = field(default_factory=list)  # What each update has returned.


class Updating:
    """Carries out one `optimizer.apply` of the step, with the `Updater` that was chosen for it."""

    def __init__(
        self, application: Application, updater: Updater, cluster: Cluster, turn: Turn, clock: Clock
    ) -> None:
        self.updater = updater
        self.sums_in_pass = updater.sums_in_pass
        self.route = updater.route
        if application.looked_up:
            self.route = (
                f"{updater.method}, and embeddings by rows{way_off_gpu(cluster, updater.can_stay_on_gpu)}"
            )
        self._rows = LookedUpRows(updater.layout, application.looked_up, cluster)
        self._cluster = cluster
        self._turn = turn
        self._clock = clock
        stays_on_gpu = bool(cluster.backend.gpu_link and updater.can_stay_on_gpu)
        self._waits_for_gpu = bool(own_gpu()) and cluster.size > 1 and not (stays_on_gpu or self.sums_in_pass)

    def pack(self, contribution: Contribution) -> Any:
        dtype = self.updater.layout.dtype
        lookups = [
            own and (tf.cast(own[0], tf.int64), tf.cast(own[1], dtype)) for own in contribution.lookups
        ]
        return self.updater.pack(contribution), lookups

    def send(self, packed: Any) -> Any:
        return self.updater.send(packed[0]), packed[1]

    def __call__(self, packed: Iterable[Any], whole_lookups: Callable[[], list[Lookup | None]]) -> Any:
        turn, clock, lookups = self._turn, self._clock, []

        def vectors() -> Iterator[Any]:
            # They are popped, so that no name here keeps a piece's gradients alive during the next.
            for own in map(list, packed):
                lookups.append(own.pop())
                yield own.pop()

        own = self.updater.add_own(vectors(), turn.stop, turn.samples)
        if self._waits_for_gpu:
            tf.test.experimental.sync_devices()  # A sum on the host must wait anyway, and would be blamed.
        clock.charge("compute")
        turn.before_update()
        clock.charge("checkpoint")
        with self._cluster.waiting():
            summed = self.updater.add_ranks(own, turn.stop, turn.samples)
        rows = self._rows.of_batch(lookups, whole_lookups())
        clock.charge("communication")
        turn.vectors.append(self.updater.applier.apply(summed, rows, turn.loss_scale, turn.is_dry))
        clock.charge("compute")
        return turn.vectors[-1]


class Discarding:
    """Stands in for an update where only the pass matters."""

    sums_in_pass = False

    def pack(self, contribution: Contribution) -> Any:
        return contribution

    def send(self, packed: Any) -> Any:
        return packed

    def __call__(self, packed: Iterable[Any], whole_lookups: Callable[[], list[Lookup | None]]) -> Any:
        for _ in packed:
            pass
        return np.zeros(0, np.float32)
