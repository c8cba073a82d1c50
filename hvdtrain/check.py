"""`hvdtrain check`: what a user should know before queueing a job."""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np

from hvdtrain import build
from hvdtrain.checkpoint import resume
from hvdtrain.cluster.cluster import Cluster
from hvdtrain.config.references import blamed_on
from hvdtrain.config.settings import Config
from hvdtrain.config.units import counted, format_size
from hvdtrain.data.feeds import TrainFeed
from hvdtrain.data.loader import Loader
from hvdtrain.data.shares import BatchShare
from hvdtrain.engine.gradients import Controls
from hvdtrain.engine.hook import Hook
from hvdtrain.engine.precision import precision
from hvdtrain.engine.state import RunState
from hvdtrain.engine.step import Step, model_seed
from hvdtrain.errors import InputError
from hvdtrain.hooks.history import peak_memory
from hvdtrain.runs.reporter import Reporter

_SAMPLED_BYTES, _READ_BYTES, _SAMPLING_SECONDS = 512 << 20, 16 << 20, 10


@dataclass
class _Values:
    low: float = math.inf
    high: float = -math.inf
    total: float = 0
    count: int = 0
    not_finite: int = 0
    first_bad: int | None = None

    def add(self, values: np.ndarray, first_sample: int) -> None:
        values = np.abs(values) if values.dtype.kind == "c" else values
        if not (finite := np.isfinite(values)).all():
            self.not_finite += int((~finite).sum())
            self.first_bad = (
                first_sample + int(np.argwhere(~finite)[0][0]) if self.first_bad is None else self.first_bad
            )
            values = values[finite]
        if values.size:
            self.low, self.high = min(self.low, float(values.min())), max(self.high, float(values.max()))
            self.total, self.count = (
                self.total + float(values.sum(dtype=np.float64)),
                self.count + values.size,
            )


class _Notes(Reporter):
    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say

    def note(self, text: str, warning: bool = False) -> None:
        self._say("warning: " * warning + text)


def _survey(split: str, loader: Loader, full: bool, say: Callable[[str], None]) -> list[str]:
    """Describe a data set from reads spread over it. Returns its faults."""
    dataset = loader.dataset
    size = max(dataset.sample_bytes, 1)
    say(f"{split}: {dataset.summary}, {format_size(len(dataset) * size)}")
    per_read = min(max(1, _READ_BYTES // size), 100_000)
    starts = np.arange(0, len(dataset), per_read)
    if not full:
        starts = np.random.default_rng(0).permutation(starts)[: max(2, _SAMPLED_BYTES // (per_read * size))]
    found, seen, seconds = {key: _Values() for key in dataset.fields}, 0, 0.0
    for start in starts.tolist():
        began, samples = time.perf_counter(), np.arange(start, min(start + per_read, len(dataset)))
        rows = loader.read_stored(samples)
        seconds, seen = seconds + time.perf_counter() - began, seen + len(samples)
        for key, values in rows.items():
            found[key].add(values, int(start))
        if seconds > _SAMPLING_SECONDS and not full:
            break
    for key, stats in found.items():
        mean = stats.total / stats.count if stats.count else math.nan
        say(
            f"  {key}: {dataset.fields[key]}, from {stats.low:.7g} to {stats.high:.7g}, mean {mean:.7g}, "
            f"{stats.not_finite:,} not finite"
        )
    extent = "all samples" if seen == len(dataset) else f"{counted(seen, 'sample')} (--full reads all)"
    say(f"  read {extent} at {format_size(seen * size / seconds)}/s, {seen / seconds:,.0f} samples/s")
    return [
        f'data.{split}: "{key}" has {counted(stats.not_finite, "non-finite value")}, as in '
        f"{dataset.locate(stats.first_bad)}."
        for key, stats in found.items()
        if stats.first_bad is not None
    ]


def _try_batch(step: Step) -> tuple[float, float]:
    """The loss of a micro-batch, and the seconds that it takes."""
    rows = step.feed.example(step.feed.share.largest_piece)
    layout = step.updater.layout
    with blamed_on("One batch does not pass through the model and loss"):
        for _ in range(2):
            began = time.perf_counter()
            vector = step.one_pass(rows, model_seed(0, 0, 0), Controls())
            total, weight = layout.read_totals(layout.sections(vector).totals.numpy()).pairs["loss"]
    return float(total / weight) if weight else 0.0, time.perf_counter() - began


def check(config: Config, cluster: Cluster, ranks: int, full: bool, say: Callable[[str], None]) -> None:
    if ranks > config.batch_size:
        raise InputError(f"batch_size: {config.batch_size} is the global batch, too small for {ranks} ranks.")
    share = BatchShare(config.batch_size, config.micro_batch_size, config.exact, ranks)
    # This process stands for one of the ranks, and reads only what it is asked to.
    data = config.data.model_copy(
        update={"prefetch": False, "stage": None, "memory": config.data.memory * ranks}
    )
    alone = {
        "data": data,
        "micro_batch_size": share.largest_piece,
        "sync_batchnorm": False,
        "xla": config.xla is True,
    }
    with ExitStack() as cleanup, precision(config.precision):
        own, notes = config.model_copy(update=alone), _Notes(say)
        parts = build.parts(own, cluster, notes, resume.assets(None, own.init_from, cluster), is_new_run=True)
        parts.variables.broadcast(cluster)
        own_hooks = build.plugins(own.hooks, Hook, "hooks")
        run = build.run(own, parts, RunState(), own_hooks, cluster, notes)
        build.hooks(own, parts, own_hooks, cluster, cleanup)
        build.plugins(config.reporters, Reporter, "reporters")
        faults = _survey("train", parts.feed.loader, full, say)
        for split in ("valid", "test"):
            faults += (
                _survey(split, other.loader, full, say) if (other := parts.splits.pass_feed(split)) else []
            )
        feed = TrainFeed(Loader(parts.feed.loader.dataset, config.data, config.seed, training=True), share)
        feed.require_room()
        say(
            f"{counted(feed.order.steps_per_epoch, 'step')} per epoch, {run.total_steps:,} in all; on "
            f"{counted(ranks, 'rank')}, {counted(len(share.slots), 'sample')} per rank in passes of "
            f"{share.largest_piece}"
        )
        loss, seconds = _try_batch(run.step)
        say(
            f"one batch passes through the model and loss: loss {loss:.5g}, {seconds * 1000:,.1f} ms per "
            "pass here"
        )
        dataset = feed.loader.dataset
        buffers = min(config.data.memory, 64 * feed.read_together * dataset.sample_bytes) + config.data.cache
        say(
            f"memory per rank: about {format_size(peak_memory())} for TensorFlow, the model and a pass, plus "
            f"up to {format_size(buffers)} of data; each byte is read about {feed.read_factor:.2f} times per "
            "epoch"
        )
    if faults or not math.isfinite(loss):
        raise InputError(
            "\n  ".join(faults or ["The loss of the first batch is not finite."])
            + " Mend the data, or handle it in data.transform."
        )
