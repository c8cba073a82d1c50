"""Which ranks take which samples of a global batch, whose size may differ from step to step."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TYPE_CHECKING

import keras

from hvdtrain.cluster.cluster import Cluster
from hvdtrain.config.settings import Config
from hvdtrain.data.feeding.shares import BatchShare
from hvdtrain.errors import InputError
from hvdtrain.train.step.making import share_for

if TYPE_CHECKING:
    from hvdtrain.fitting.inputs.base import Input


@dataclass(frozen=True)
class Division:
    share: BatchShare  # It is this rank's share of a batch of the usual size.
    is_whole: bool = False  # If so, rank 0 reads every batch in one piece.

    def pieces(self, samples: int, rank: int) -> list[range]:
        return _pieces(self, samples, rank)

    @property
    def share_for_step(self) -> BatchShare:
        return BatchShare(self.share.batch_size) if self.is_whole else self.share


@lru_cache(maxsize=1 << 16)
def _pieces(division: Division, samples: int, rank: int) -> list[range]:
    if division.is_whole:
        return [range(samples)] if rank == 0 else []
    share = replace(division.share, rank=rank)
    # Fixed micro-batches keep their owners. Otherwise any batch is shared evenly.
    share = share.holding(samples) if share.deals_micro_batches else replace(share, batch_size=samples)
    return share.pieces(samples)


def division_for(data: "Input", config: Config, model: keras.Model | None, cluster: Cluster) -> Division:
    """Returns how the data's batches are divided among the ranks.

    `model` is None for scoring, where no BatchNorm takes statistics.
    """
    if data.parts > 1 and not data.layout.is_separable:
        raise InputError(
            "Sharded: the arrays of a batch differ in their number of rows, so the ranks' batches cannot be "
            "joined into one. Pass the data whole."
        )
    share = share_for(config, data.batch_size, model, cluster.size, cluster.rank)
    return Division(share, is_whole=not data.layout.is_separable)
