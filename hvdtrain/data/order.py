"""Which samples make each step: a pure function of the data's layout, the seed and the step.

An epoch lays the blocks end to end in a random order. That stream is cut into rounds of a few steps. In
a round, each slot of the global batch takes a contiguous lane of the stream and shuffles it. A rank owns
contiguous slots, so it reads one contiguous piece of the stream, whatever the number of ranks.
"""

from dataclasses import dataclass, field

import numpy as np

from hvdtrain.data.seeds import Purpose, derive, scramble

ABSENT = -1  # A slot of an epoch's last batch that has no sample.

# These constants are part of what defines a run.
_BLOCKS_PER_ROUND = 512
_MOST_BLOCKS = 1 << 22
_MOST_ROUND_SAMPLES = 1 << 20


def round_samples(samples: int, sample_bytes: int, window: int) -> int:
    return max(1, min(samples, window // max(sample_bytes, 1), _MOST_ROUND_SAMPLES))


def block_samples(samples: int, sample_bytes: int, window: int) -> int:
    """Small enough that a round mixes hundreds of blocks, and large enough to bound their number."""
    return max(round_samples(samples, sample_bytes, window) // _BLOCKS_PER_ROUND, -(-samples // _MOST_BLOCKS))


@dataclass
class Order:
    edges: np.ndarray  # Block i holds the samples edges[i] to edges[i + 1].
    batch_size: int
    round_steps: int
    seed: int
    shuffle: bool = True
    _stream: tuple[int, np.ndarray, np.ndarray] | None = field(default=None, repr=False)

    @property
    def samples(self) -> int:
        return int(self.edges[-1])

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.samples // self.batch_size)

    def batch_length(self, epoch_step: int) -> int:
        return min(self.batch_size, self.samples - epoch_step * self.batch_size)

    def _samples_at(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        if self._stream is None or self._stream[0] != epoch:
            keys = scramble(derive(self.seed, Purpose.BLOCKS, epoch), np.arange(len(self.edges) - 1))
            blocks = np.argsort(keys)
            ends = np.cumsum(np.diff(self.edges)[blocks])
            self._stream = (epoch, ends, self.edges[blocks + 1] - ends)
        _, ends, shifts = self._stream
        # The rotation moves lanes even when the data is one block.
        positions = (positions + derive(self.seed, Purpose.ROTATION, epoch) % self.samples) % self.samples
        return positions + shifts[np.searchsorted(ends, positions, side="right")]

    def round(self, epoch: int, index: int, slots: range) -> np.ndarray:
        """The samples of round `index` for some slots of the global batch, as [step, slot]."""
        first = index * self.round_steps * self.batch_size
        count = min(self.round_steps * self.batch_size, self.samples - first)
        full_steps, longer_lanes = divmod(count, self.batch_size)
        slot = np.arange(slots.start, slots.stop)
        step = np.arange(full_steps + bool(longer_lanes))[:, None]
        absent = step * self.batch_size + slot >= count
        if not self.shuffle:
            return np.where(absent, ABSENT, first + step * self.batch_size + slot)
        lane_start = first + slot * full_steps + np.minimum(slot, longer_lanes)
        keys = scramble(derive(self.seed, Purpose.LANES, epoch), lane_start + step)
        keys[absent] = np.iinfo(np.uint64).max
        positions = lane_start + np.argsort(keys, axis=0, kind="stable")
        return np.where(absent, ABSENT, self._samples_at(epoch, positions))
