"""Which ranks take which samples of a global batch, whose size may differ from step to step."""

from dataclasses import dataclass, replace
from functools import lru_cache

from hvdtrain.data.feeding.shares import BatchShare


@dataclass(frozen=True)
class Division:
    share: BatchShare  # This rank's, of a batch of the usual size.
    is_whole: bool = False  # Rank 0 takes every batch in one piece.

    def pieces(self, samples: int, rank: int) -> list[range]:
        return _pieces(self, samples, rank)

    @property
    def cuts_batches(self) -> bool:
        return not self.is_whole and (self.share.ranks > 1 or self.share.micro_batch_size is not None)

    @property
    def engine_share(self) -> BatchShare:
        return BatchShare(self.share.batch_size) if self.is_whole else self.share


@lru_cache(maxsize=1 << 16)
def _pieces(division: Division, samples: int, rank: int) -> list[range]:
    if division.is_whole:
        return [range(samples)] if rank == 0 else []
    share = replace(division.share, rank=rank)
    # An exact run's tree fixes who owns a micro-batch. Otherwise any batch is shared evenly.
    share = share.holding(samples) if share.exact else replace(share, batch_size=samples)
    return share.pieces(samples)
