"""From a run's settings to its step: how batches are cut, and what is chosen once the variables are there."""

from collections.abc import Sequence

import keras

from hvdtrain.cluster.cluster import Cluster
from hvdtrain.config.settings import Config
from hvdtrain.data.feeding.shares import BatchShare
from hvdtrain.runs.checkpoints.loss_scale import LossScale
from hvdtrain.runs.checkpoints.run_state import RunState
from hvdtrain.runs.reporter import Reporter
from hvdtrain.train.hook import Hook
from hvdtrain.train.step.batchnorm import Statistics, batchnorm_layers
from hvdtrain.train.step.kernel_choice import unrepeatable_ops_refused
from hvdtrain.train.step.step import Step
from hvdtrain.train.step.xla import uses_xla
from hvdtrain.train.updaters.update_settings import UpdateSettings
from hvdtrain.upstream.tensorflow_internals import is_deterministic


def statistics_for(config: Config, batch_size: int) -> Statistics:
    if config.exact or (config.most_per_pass or batch_size) < batch_size:
        return Statistics.MICRO_BATCH
    return Statistics.BATCH if config.sync_batchnorm else Statistics.RANK


def share_for(
    config: Config, batch_size: int, model: keras.Model | None, ranks: int, rank: int
) -> BatchShare:
    """Returns this rank's share of a batch.

    Micro-batches are fixed groups only for BatchNorm's sake. Otherwise the ranks share evenly.
    """
    is_grouped = model is not None and statistics_for(config, batch_size) == Statistics.MICRO_BATCH
    has_fixed_groups = is_grouped and bool(batchnorm_layers(model))
    return BatchShare(batch_size, config.most_per_pass, config.exact, ranks, rank, has_fixed_groups)


def update_settings(config: Config, own_hooks: Sequence[Hook], is_one_pass: bool) -> UpdateSettings:
    edits = [hook.gradients for hook in own_hooks if type(hook).gradients is not Hook.gradients]
    return UpdateSettings(
        config.clip_norm,
        edits,
        config.exact,
        config.compression,
        config.shared_update,
        config.overlap,
        is_one_pass,
        may_use_xla=config.xla is not False,
    )


def with_pass_size(config: Config, size: int, reporter: Reporter) -> Config:
    reporter.note(f"micro_batch_size: auto takes {size:,}. The run keeps that when it resumes.")
    return config.model_copy(update={"micro_batch_size": size})


def _prepare(step: Step, setting: str | bool, earlier: bool | None, reporter: Reporter | None = None) -> bool:
    """Decides on XLA, prepares the step, and returns whether it uses XLA.

    XLA comes first, since the route of the gradients depends on it.
    """
    cluster = step.copies.cluster
    step.batches.xla = uses_xla(setting, earlier, step, cluster, reporter or Reporter())
    step.prepare()
    if is_deterministic():
        with unrepeatable_ops_refused("the step"):
            step.dry_run()
    return step.batches.xla


def tune(step: Step, xla: str | bool, loss_scale: LossScale, state: RunState, reporter: Reporter) -> None:
    """Chooses XLA and a dynamic loss scale, or goes on with the choices that `state` holds."""
    state.xla = step.copies.on_all_ranks(_prepare, step, xla, state.xla, reporter=reporter)
    if loss_scale.is_dynamic and state.loss_scale and state.loss_scale.is_dynamic:
        loss_scale = state.loss_scale
    elif loss_scale.is_dynamic:
        _, weight = step.dry_run().pairs["loss"]
        loss_scale = LossScale.dynamic(max(weight, step.feed.share.batch_size))
    step.loss_scale = state.loss_scale = loss_scale


def remark_on_threads(config: Config, cluster: Cluster, reporter: Reporter) -> None:
    if config.exact and cluster.threads != config.thread_count:
        reporter.note(
            "exact: TensorFlow had started with another thread count, which changes the bits. Call "
            "hvdtrain.init(threads=1) first.",
            warning=True,
        )
