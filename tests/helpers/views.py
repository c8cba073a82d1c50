"""Opening data as a run does, without TensorFlow."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np

from hvdtrain.cluster.ranks import Ranks
from hvdtrain.config.data_settings import DataConfig
from hvdtrain.data.feeding.shares import BatchShare
from hvdtrain.data.splits import Splits
from hvdtrain.data.views.cutting import Cutter
from hvdtrain.runs.migrations.stored_reading import stored_schema


def splits_of(
    train, batch_size=4, ranks=None, seed=0, scales_targets=False, targets=True, schema=None, **data
):
    ranks = ranks or Ranks()
    share = BatchShare(batch_size, ranks=ranks.size, rank=ranks.rank)
    config = DataConfig.parse({"train": train, "prefetch": False, **data})
    return Splits(
        config,
        seed,
        share,
        ranks,
        schema=stored_schema(schema),
        targets=targets,
        scales_targets=scales_targets,
    )


def everything(dataset):
    return dataset.gather(np.arange(len(dataset)))


def steps_of(feed, epoch=0, first_step=0):
    """An epoch's micro-batches, by step."""
    feed.start(epoch, first_step)
    try:
        steps = range(first_step, feed.steps_per_epoch)
        return [[rows for rows, _ in feed.next_step().micro_batches] for _ in steps]
    finally:
        feed.close()


def epoch_of(feed, key, epoch=0):
    return np.concatenate([rows[key] for step in steps_of(feed, epoch) for rows in step])


class _Thread(Ranks):
    def __init__(self, rank, slots, barrier):
        self.rank, self.size, self._slots, self._barrier = rank, len(slots), slots, barrier

    def gather(self, value):
        self._slots[self.rank] = json.dumps(value)
        self._barrier.wait(30)
        values = [json.loads(slot) for slot in self._slots]
        self._barrier.wait(30)
        return values

    def broadcast(self, value):
        return self.gather(value)[0]


def on_ranks(count, work):
    """`work(ranks)` on threads that stand for ranks."""
    # Python 3.11 lets one thread at a time into a cached property, and these wait for the other ranks.
    Splits._train_and_held_out.lock = Cutter._calendar.lock = nullcontext()
    slots, barrier = [None] * count, threading.Barrier(count)
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(work, [_Thread(rank, slots, barrier) for rank in range(count)]))
