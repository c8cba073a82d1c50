"""`hvdtrain check`: what a user should know before queueing a job."""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from hvdtrain.cli.argument_kinds import picture_kind
from hvdtrain.cli.checking.picture import draw_samples
from hvdtrain.cli.checking.sample_checks import offer_to_task, survey
from hvdtrain.cli.checking.scaling import scaling_lines
from hvdtrain.cluster.cluster import Cluster
from hvdtrain.cluster.free_memory import peak_memory
from hvdtrain.config.references import blamed_on
from hvdtrain.config.settings import Config
from hvdtrain.config.units import counted, format_size
from hvdtrain.data.feeding.dataset_feeds import TrainFeed
from hvdtrain.data.feeding.loader import Loader
from hvdtrain.data.feeding.shares import BatchShare
from hvdtrain.data.files.listing import common_folder
from hvdtrain.errors import InputError
from hvdtrain.redaction import without_secrets
from hvdtrain.runs.checkpoints.manifest import Manifest
from hvdtrain.runs.checkpoints.run_state import RunState
from hvdtrain.runs.folder import RunFolder
from hvdtrain.runs.ownership.folders import require_free_run_folder
from hvdtrain.runs.ownership.outputs import claim_output
from hvdtrain.runs.reporter import Reporter
from hvdtrain.tasks import build
from hvdtrain.tasks.parts import Parts
from hvdtrain.tasks.task_scoring import evaluator_of
from hvdtrain.train.hooks.validation import Validation
from hvdtrain.train.job import Job, Occasion
from hvdtrain.train.lifecycle import ready_to_run
from hvdtrain.train.plugins import plugins
from hvdtrain.train.resuming import resume
from hvdtrain.train.resuming.identity import defining_settings
from hvdtrain.train.step.batch_signature import guard_with
from hvdtrain.train.step.making import share_for
from hvdtrain.train.step.step import Step

Say = Callable[[str], None]
_PICTURED_SAMPLES = 4


class _Notes(Reporter):
    def __init__(self, say: Say) -> None:
        self._say = say

    def note(self, text: str, warning: bool = False) -> None:
        self._say(f"warning: {text}" if warning else text)


def _discreet(say: Say) -> Say:
    return lambda text: say(without_secrets(text))


def _as_one_rank(config: Config, share: BatchShare) -> Config:
    """Returns the config with which this process stands for one rank, and reads only on demand."""
    data = {"prefetch": False, "stage": None, "memory": config.data.memory * share.ranks}
    changes = {
        "data": config.data.model_copy(update=data),
        "micro_batch_size": share.largest_piece,
        "xla": config.xla is True,
    }
    return config.model_copy(update=changes)


def _earlier_run(run_dir: str, cluster: Cluster, notes: Reporter) -> resume.Saved | None:
    def look() -> dict[str, Any] | None:
        require_free_run_folder(RunFolder(Path(run_dir)))
        saved = resume.saved_in(run_dir, notes)
        return saved.manifest.model_dump() if saved else None

    content = cluster.from_chief(look)
    return resume.Saved(Manifest.model_validate(content), None) if content else None


def _check_resume(
    saved: resume.Saved,
    config: Config,
    job: Job,
    cluster: Cluster,
    notes: Reporter,
) -> None:
    now = job.recorded.definition
    now.identity.settings |= defining_settings(config.plain(), config.thread_count)

    def compare() -> None:
        resume.require_resumable(saved, job.recorded, job.task.model, config, notes)

    cluster.from_chief(compare)
    notes.note(f"{config.run_dir} holds this run, which will go on from step {saved.manifest.step:,}.")


def _check_samples(parts: Parts, full: bool, say: Say) -> list[str]:
    loaders = {"train": parts.feed.loader}
    for split in ("valid", "test"):
        if feed := parts.splits.pass_feed(split):
            loaders[split] = feed.loader
    faults = []
    for split, loader in loaders.items():
        faults += survey(split, loader, full, say)
    # A value that is not finite is also no class, and its own message says more.
    for loader in () if faults else loaders.values():
        guard_with(parts.task, loader)
        with blamed_on("data.transform failed"):
            offer_to_task(loader, full)
    return faults


def _draw(path: Path, config: Config, loader: Loader) -> None:
    kind = picture_kind(path, "--picture")
    dataset = loader.dataset
    output = claim_output(path, settings=[config.plain()], reads=dataset.files)
    count = min(len(dataset), _PICTURED_SAMPLES)
    samples = np.sort(np.random.default_rng(config.seed).choice(len(dataset), count, replace=False))
    folder = without_secrets(common_folder(list(dataset.origin.files)).removesuffix("/"))
    places = [dataset.locate(sample).replace(f" {folder}/", " ") for sample in samples.tolist()]
    with blamed_on("data.transform failed"):
        rows = loader.read(samples)
    with output.writing() as draft:
        draw_samples(draft, rows, places, dataset.origin.schema, loader.preparation, kind)


def _check_step(step: Step, say: Say) -> list[str]:
    """Runs a real forward and backward pass without applying the update, and returns its faults."""
    samples = min(step.feed.share.largest_piece, step.batches.signature.usual_samples)
    with blamed_on("One batch does not pass through the model, the loss and the optimizer"):
        update = step.dry_run(samples)
        began = time.perf_counter()
        step.dry_run(samples)
        seconds = time.perf_counter() - began
    total, weight = update.pairs.get("loss", (0, 0))
    loss = total / weight if weight else 0.0
    say(
        f"one batch passes forward and backward: loss {loss:.5g}, gradient norm {update.gradient_norm:.5g}, "
        f"{seconds * 1000:,.1f} ms per pass here"
    )
    if not math.isfinite(loss):
        return ["The loss of the first batch is not finite."]
    if not (update.applied or step.loss_scale.is_dynamic):  # A dynamic scale adapts to an overflow.
        return ["The gradient of the first batch is not finite, as that of a root or a norm is at 0."]
    return []


def _check_validation(parts: Parts, cluster: Cluster, cleanup: ExitStack) -> None:
    """Tries one validation batch, since a run would meet a fault in a metric only after an epoch."""
    if feed := parts.splits.pass_feed("valid"):
        share = BatchShare(max(feed.size, cluster.size), ranks=cluster.size, rank=cluster.rank)
        with blamed_on("One batch of data.valid does not pass through the loss and metrics"):
            evaluator_of(parts.task, feed, share, cluster, cleanup).try_batch()


def _say_plan(config: Config, feed: TrainFeed, total_steps: int, say: Say) -> None:
    share = feed.share
    say(
        f"{counted(feed.steps_per_epoch, 'step')} per epoch, {total_steps:,} in all; on "
        f"{counted(share.ranks, 'rank')}, {counted(len(share.slots), 'sample')} per rank in passes of "
        f"{share.largest_piece}"
    )
    in_flight = min(config.data.memory, 64 * feed.read_together * feed.loader.dataset.sample_bytes)
    say(
        f"memory per rank: about {format_size(peak_memory())} for TensorFlow, the model and a pass, plus up "
        f"to {format_size(in_flight + config.data.cache)} of data; each byte is read about "
        f"{feed.read_factor:.2f} times per epoch"
    )


def check(config: Config, cluster: Cluster, ranks: int, full: bool, say: Say, picture: str | None) -> None:
    say = _discreet(say)
    build.require_batch_fits(config, ranks)
    notes = _Notes(say)
    saved = _earlier_run(config.run_dir, cluster, notes)
    config = resume.with_earlier_pass_size(config, saved)
    share = BatchShare(config.batch_size, config.most_per_pass, config.exact, ranks)
    alone = _as_one_rank(config, share)
    with ExitStack() as cleanup:
        plugins(config.reporters, Reporter, "reporters")
        job, parts = build.job_and_parts(Occasion(alone, cluster, notes, saved, cleanup))
        if config.micro_batch_size == "auto":
            say("micro_batch_size: auto is measured where the run starts. This check takes one sample.")
        if saved:
            _check_resume(saved, config, job, cluster, notes)
        run = ready_to_run(job, RunState(), cluster, notes)
        for hook in job.hooks(run.state):
            if isinstance(hook, Validation) and saved is None:
                hook.require_direction()
        if picture:
            cluster.from_chief(lambda: _draw(Path(picture), config, parts.feed.loader))
            say(f"drew a few training samples in {picture}")
        faults = _check_samples(parts, full, say)
        share = share_for(config, config.batch_size, job.task.model, ranks, 0)
        planned = TrainFeed(Loader(parts.feed.loader.dataset, config.data, config.seed, training=True), share)
        planned.require_room()
        assert isinstance(run.step, Step)
        faults = faults or _check_step(run.step, say)
        if not faults:
            _check_validation(parts, cluster, cleanup)
        _say_plan(config, planned, run.total_steps, say)
        if cluster.size == 1 and ranks > 1 and not faults:
            say("\n".join(scaling_lines(run.step, job.task.model, config, ranks)))
    if faults:
        raise InputError("\n  ".join(faults) + " Mend the data or the model, or handle it in data.transform.")
