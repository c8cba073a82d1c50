"""The wiring: small functions, each from its part of the config to one object.

Each part gets its own settings; only `Run` holds the whole config, for hooks to read. Nothing here writes to
the run folder.
"""

import math
import warnings
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from hvdtrain.cluster.cluster import Cluster
from hvdtrain.cluster.ranks import Ranks
from hvdtrain.config.references import blamed_on
from hvdtrain.config.schedule import ScheduleConfig
from hvdtrain.config.settings import Config
from hvdtrain.data.feeding.dataset_feeds import PassFeed, TrainFeed
from hvdtrain.data.feeding.shares import BatchShare
from hvdtrain.data.splits import Splits
from hvdtrain.errors import InputError
from hvdtrain.formats.schema import Schema
from hvdtrain.formats.source import describe
from hvdtrain.runs.checkpoints.loss_scale import LossScale
from hvdtrain.runs.checkpoints.run_state import RunState
from hvdtrain.runs.checkpoints.stable_names import by_class_name
from hvdtrain.runs.checkpoints.variables import MAIN_OPTIMIZER, Variables
from hvdtrain.runs.reporter import Reporter
from hvdtrain.tasks.remarks import remark_on_data
from hvdtrain.tasks.supervised.supervised import gives_logits
from hvdtrain.tasks.supervised.target_units import (
    can_give_any_number,
    has_regression_loss,
    in_own_units,
    require_no_scaled_ids,
    score_in_own_units,
    target_scales,
)
from hvdtrain.tasks.task_choice import (
    build_model,
    make_task,
    set_class_weights,
    set_loss_and_metrics,
    set_loss_weights,
)
from hvdtrain.train.callbacks.caller import Callback
from hvdtrain.train.callbacks.events import Callbacks
from hvdtrain.train.callbacks.from_settings import make_callbacks, settings_of
from hvdtrain.train.callbacks.logs import TrainingLogs
from hvdtrain.train.hook import Hook
from hvdtrain.train.hooks.divergence import Divergence
from hvdtrain.train.hooks.drift import DriftCheck
from hvdtrain.train.hooks.final_weights import FinalWeights
from hvdtrain.train.hooks.history import EpochSummary, TrainingRows
from hvdtrain.train.hooks.plateau import Plateau
from hvdtrain.train.hooks.profiling import Profiling
from hvdtrain.train.hooks.tester import Tester
from hvdtrain.train.hooks.validation import Validation, direction_by_name
from hvdtrain.train.learning_rate import LearningRates
from hvdtrain.train.optimizers import (
    current_rate,
    has_final_weights,
    make_optimizer,
    rated_optimizers,
    steered_optimizers,
    take_loss_scale,
)
from hvdtrain.train.resuming import definition
from hvdtrain.train.resuming.fine_tuning import freeze, load_initial_weights
from hvdtrain.train.resuming.identity import describe_data
from hvdtrain.train.run import Run
from hvdtrain.train.scoring.evaluation import Evaluator
from hvdtrain.train.scoring.prediction import Predictor
from hvdtrain.train.step.batch_signature import BatchSignature, guard_with
from hvdtrain.train.step.gpu import copied_to, own_gpu
from hvdtrain.train.step.gradients import Gradients
from hvdtrain.train.step.grouping import may_depend_on_grouping, try_more_padding, try_task_in_groups
from hvdtrain.train.step.pass_size import fitting_size
from hvdtrain.train.step.precision import computes_in_float16, precision
from hvdtrain.train.step.step import Step
from hvdtrain.train.step.sync_batchnorm import SyncBatchNorm
from hvdtrain.train.step.unused_settings import require_trainable_in_pieces
from hvdtrain.train.step.xla import suits_xla, xla_wins_trial
from hvdtrain.train.task import Task
from hvdtrain.train.updaters.update_settings import UpdateSettings
from hvdtrain.upstream.keras_internals import all_layers


@dataclass(frozen=True)
class Parts:
    """What is trained, and on what."""

    task: Task
    splits: Splits
    feed: TrainFeed
    optimizer: keras.Optimizer
    default_rates: list[float]  # The optimizers' own, before a checkpoint or a step changes them.
    variables: Variables
    callbacks: list[Callback]


def scope(config: Config) -> AbstractContextManager[None]:
    """What holds while the model is built and trained."""
    return precision(config.precision)


def first_state() -> RunState:
    return RunState()


def task(config: Config, assets: Mapping[str, Any]) -> Task:
    keras.utils.set_random_seed(config.seed)
    made = make_task(config.model, config.model_args, config.precision)
    set_loss_and_metrics(made, config.loss, config.metrics, config.data.weighted_metrics)
    set_loss_weights(made, config.loss_weights)
    made.assets.update(assets)
    return made


def splits(
    config: Config, task: Task, ranks: Ranks, schema: Schema | None = None, targets: bool = True
) -> Splits:
    share = BatchShare(config.batch_size, config.most_per_pass, config.exact, ranks.size, ranks.rank)
    own_reader = task.open if type(task).open is not Task.open else None
    scales_targets = config.data.normalize is True and has_regression_loss(task)
    return Splits(config.data, config.seed, share, ranks, own_reader, schema, targets, scales_targets)


def predictor(task: Task, feed: PassFeed, cluster: Cluster, logits: bool = False) -> Predictor:
    def predict(batch: dict[str, Any]) -> Any:
        return in_own_units(task.predict(batch), task.model, feed.loader.preparation)

    return Predictor(task, feed, cluster, logits or gives_logits(task), predict)


def require_batch_fits(config: Config, ranks: int) -> None:
    if ranks > config.batch_size:
        raise InputError(
            f"batch_size: {config.batch_size} is the global batch, too small for {ranks} ranks. Raise "
            "it, or use fewer."
        )
    most_per_pass = config.most_per_pass or config.batch_size
    if config.sync_batchnorm and most_per_pass * ranks < config.batch_size:
        raise InputError(
            "sync_batchnorm needs the whole batch in one pass. Add ranks, or raise micro_batch_size."
        )


def require_determinism(config: Config, cluster: Cluster, reporter: Reporter) -> None:
    if config.deterministic and own_gpu():
        tf.config.experimental.enable_op_determinism()
    if config.exact and cluster.threads != config.thread_count:
        reporter.note(
            "exact: TensorFlow had started with another thread count, which changes the bits. Call "
            "hvdtrain.init(threads=1) first.",
            warning=True,
        )


def _train_feed(splits: Splits) -> TrainFeed:
    feed = splits.train_feed()
    if (gpu := own_gpu()) and feed.loader.config.prefetch:
        feed.to_device = partial(copied_to, gpu)
    return feed


def _normalized_as_the_model_allows(
    task: Task, splits: Splits, feed: TrainFeed, cluster: Cluster
) -> TrainFeed:
    assert splits.preparation is not None
    require_no_scaled_ids(task, splits.preparation)

    def suits_scaled_targets() -> bool:
        with blamed_on(f"A batch of {describe(feed.fields)} does not pass through the model"):
            return can_give_any_number(task, feed.example(1))

    if target_scales(splits.preparation) and not all(cluster.gather(suits_scaled_targets())):
        splits.leave_targets_as_they_are()
        return _train_feed(splits)
    return feed


def parts(
    config: Config,
    cluster: Cluster,
    reporter: Reporter,
    assets: Mapping[str, Any],
    is_new_run: bool,
    schema: Schema | None = None,
) -> Parts:
    """The variables have their first values on rank 0 alone, until they are broadcast."""
    require_batch_fits(config, cluster.size)
    require_determinism(config, cluster, reporter)
    own_task = task(config, assets)
    own_splits = splits(config, own_task, cluster, schema)
    feed = _train_feed(own_splits)
    set_class_weights(own_task, config.class_weight, own_splits.schema.get("classes", []))
    build_model(own_task, feed.fields)
    if config.data.normalize is True and own_splits.has_new_preparation:
        feed = _normalized_as_the_model_allows(own_task, own_splits, feed, cluster)
    score_in_own_units(own_task, own_splits.preparation)
    model = own_task.model
    require_trainable_in_pieces(model)
    if init_from := config.init_from:
        freeze(model, init_from.freeze)
        if is_new_run:
            cluster.from_chief(lambda: load_initial_weights(init_from, model, reporter))
    optimizer = make_optimizer(config.optimizer, model)
    default_rates = rates_to_start_from(config.schedule, optimizer)
    variables = Variables(model, {MAIN_OPTIMIZER: optimizer})
    remark_on_data(feed, own_splits, own_task, reporter)
    callbacks = make_callbacks(config.callbacks)
    return Parts(own_task, own_splits, feed, optimizer, default_rates, variables, callbacks)


def _gradients(config: Config, parts: Parts, sync: SyncBatchNorm | None, takes_rows: bool) -> Gradients:
    pieces = config.batch_size / parts.feed.share.largest_piece
    return Gradients(
        parts.task, BatchSignature(parts.feed.fields), sync, pieces, takes_rows, config.recompute
    )


def with_pass_size(config: Config, size: int, reporter: Reporter) -> Config:
    reporter.note(f"micro_batch_size: auto takes {size:,}. The run keeps that when it resumes.")
    return config.model_copy(update={"micro_batch_size": size})


def fitted_to_memory(
    config: Config, parts: Parts, cluster: Cluster, reporter: Reporter
) -> tuple[Config, Parts]:
    """For `micro_batch_size: auto`. Both then have a number in its place."""
    feed = parts.feed
    dataset = feed.loader.dataset
    most = min(math.ceil(config.batch_size / cluster.size), max(feed.budget // dataset.sample_bytes // 2, 1))
    for_data = min(config.data.memory + config.data.cache, len(dataset) * dataset.sample_bytes)
    with _blamed_on_model(parts):
        gradients = _gradients(config, parts, None, takes_rows=True)
        size = fitting_size(gradients, parts.task.model, feed, most, for_data, cluster)
    parts.splits.share = replace(feed.share, micro_batch_size=size)
    return with_pass_size(config, size, reporter), replace(parts, feed=_train_feed(parts.splits))


def rates_to_start_from(schedule: ScheduleConfig, optimizer: keras.Optimizer) -> list[float]:
    steered = steered_optimizers(optimizer)
    if len(steered) < len(rated_optimizers(optimizer)) and schedule != ScheduleConfig():
        raise InputError("schedule: the optimizer already follows a Keras schedule. Remove one of the two.")
    if len(steered) > 1 and (schedule.value is not None or schedule.values):
        raise InputError(
            "schedule: the optimizers of a MultiOptimizer each have their own rate, so give no value here. "
            "A warm-up or a cosine then shapes each of them."
        )
    return [current_rate(inner) for inner in steered]


def record(config: Config, parts: Parts, own_hooks: list[Hook], cluster: Cluster) -> definition.Recorded:
    steering = {name: settings_of(callback) for name, callback in by_class_name(parts.callbacks).items()}
    return definition.record(
        config, parts.task, parts.optimizer, own_hooks, steering, parts.splits, parts.feed, cluster
    )


def _blamed_on_model(parts: Parts) -> Any:
    return blamed_on(f"A batch of {describe(parts.feed.fields)} does not pass through the model and loss")


def sync_batchnorm(
    for_all: bool, model: keras.Model, share: BatchShare, cluster: Cluster
) -> SyncBatchNorm | None:
    layers = [
        layer
        for layer in all_layers(model)
        if isinstance(layer, keras.layers.BatchNormalization) and (for_all or layer.synchronized)
    ]
    if not layers or share.largest_piece >= share.batch_size:
        return None
    if share.exact or share.largest_piece * cluster.size < share.batch_size:
        warnings.warn(
            f"{layers[0].name} is synchronized, which needs the whole batch in one pass on each rank, "
            "without `exact`. As it is, the layer sees one micro-batch at a time.",
            stacklevel=2,
        )
        return None
    return SyncBatchNorm(layers, cluster)


def _loss_scale(
    fixed: float, earlier: LossScale | None, model: keras.Model, step: Step, cluster: Cluster
) -> LossScale:
    if not computes_in_float16(model):
        return LossScale(fixed)
    if earlier and earlier.is_dynamic:
        return earlier
    share = step.feed.share
    _, weight = step.try_pass(step.feed.example(share.largest_piece)).pairs["loss"]
    global_weight = max(weight / share.largest_piece, 1) * share.batch_size
    return LossScale.dynamic(cluster.broadcast(global_weight))


def _uses_xla(
    setting: str | bool, earlier: bool | None, step: Step, cluster: Cluster, reporter: Reporter
) -> bool:
    if (
        setting
        and isinstance(step.feed, TrainFeed)
        and any(own.is_ragged for own in step.feed.fields.values())
    ):
        if setting != "auto":
            reporter.note(
                "xla is not used, since it would compile anew for each padded length.", warning=True
            )
        return False
    if isinstance(setting, bool):
        return setting
    if step.gradients.recomputes:
        return False
    if earlier is not None:
        return earlier
    if setting == "auto":
        return suits_xla(step, cluster)
    wins = xla_wins_trial(step, cluster)
    reporter.note(f"XLA {'won' if wins else 'did not win'} its trial; this run keeps that choice.")
    return wins


def update_settings(config: Config, own_hooks: list[Hook]) -> UpdateSettings:
    edits = [hook.gradients for hook in own_hooks if type(hook).gradients is not Hook.gradients]
    return UpdateSettings(
        config.clip_norm, edits, config.exact, config.compression, config.shared_update, config.overlap
    )


def tune(
    step: Step,
    model: keras.Model,
    xla: str | bool,
    fixed_scale: float,
    state: RunState,
    cluster: Cluster,
    reporter: Reporter,
) -> None:
    """Choose XLA and the loss scale, or go on with the choices that `state` holds."""
    step.xla = state.xla = _uses_xla(xla, state.xla, step, cluster, reporter)
    step.loss_scale = state.loss_scale = _loss_scale(fixed_scale, state.loss_scale, model, step, cluster)


def run(
    config: Config, parts: Parts, state: RunState, own_hooks: list[Hook], cluster: Cluster, reporter: Reporter
) -> Run:
    """Traces the step, so the variables should have their values."""
    is_one_pass = parts.feed.share.largest_piece * cluster.size >= config.batch_size
    settings = replace(update_settings(config, own_hooks), is_one_pass=is_one_pass)
    sync = sync_batchnorm(config.sync_batchnorm, parts.task.model, parts.feed.share, cluster)
    fixed_scale = take_loss_scale(parts.optimizer)
    with _blamed_on_model(parts):
        gradients = _gradients(config, parts, sync, takes_rows=not settings.edits)
        step = Step(parts.task, parts.optimizer, parts.feed, cluster, settings, config.seed, sync, gradients)
        step.prepare_update()
    guard_with(parts.task, parts.feed.loader)
    if parts.feed.share.largest_piece < config.batch_size and may_depend_on_grouping(parts.task, step):
        try_task_in_groups(parts.task, parts.feed)
    if parts.feed.loader.padder and not any("PyFunc" in op for op in step.op_types):
        try_more_padding(parts.task, parts.feed.loader)
    tune(step, parts.task.model, config.xla, fixed_scale, state, cluster, reporter)
    return Run(config, parts.task, parts.optimizer, cluster, step, reporter, state)


def learning_rate(config: Config, parts: Parts, run: Run) -> LearningRates:
    return LearningRates(
        config.schedule,
        steered_optimizers(parts.optimizer),
        parts.default_rates,
        run.state,
        config.batch_size,
        parts.feed.steps_per_epoch,
        run.total_steps,
    )


def _evaluator(split: str, parts: Parts, cluster: Cluster, cleanup: ExitStack) -> Evaluator | None:
    feed = parts.splits.pass_feed(split, like=parts.feed)
    if feed is None:
        return None
    with _blamed_on_model(parts):
        return cleanup.enter_context(
            closing(Evaluator(parts.task, feed, cluster, parts.feed.share.batch_size))
        )


def require_no_validation_settings(config: Config, remedy: str) -> None:
    if config.early_stopping or config.validation.every:
        raise InputError(f"early_stopping and validation.every need {remedy}.")
    if config.schedule.name == "plateau":
        raise InputError(f"schedule: a plateau is one of the validation's scores, so it needs {remedy}.")


def _validation(
    config: Config, evaluator: Evaluator | None, callbacks: Callbacks | None
) -> Validation | None:
    if evaluator is None:
        require_no_validation_settings(config, "data.valid or data.valid_fraction")
        return None
    return Validation(
        evaluator,
        partial(describe_data, evaluator.feed.loader.dataset),
        config.validation.every,
        config.best,
        config.early_stopping,
        callbacks.around_validation if callbacks else None,
    )


def _callbacks(
    config: Config, parts: Parts, logs: TrainingLogs, cluster: Cluster, cleanup: ExitStack
) -> Callbacks:
    model, feed = parts.task.model, parts.feed
    cleanup.callback(setattr, model, "optimizer", getattr(model, "optimizer", None))
    model.optimizer = parts.optimizer  # Where callbacks look for it.
    for callback in parts.callbacks:
        # Keras asks the compiled metrics which way is better, and this model has none.
        if getattr(callback, "mode", None) == "auto" and hasattr(callback, "monitor"):
            callback.mode = direction_by_name(callback.monitor) or "auto"
    epochs = config.epochs or math.ceil((config.steps or 0) / feed.steps_per_epoch)
    params = {"verbose": 0, "epochs": epochs, "steps": feed.steps_per_epoch}
    rates = [inner.learning_rate for inner in steered_optimizers(parts.optimizer)]
    callbacks = Callbacks(parts.callbacks, params, logs, parts.variables, rates, cluster)
    if callbacks.caller.wants_test_batches:
        warnings.warn(
            "callbacks: on_test_batch_begin and on_test_batch_end are called only by hvdtrain.fit.",
            stacklevel=2,
        )
    return cleanup.enter_context(closing(callbacks))


def _tester(config: Config, parts: Parts, evaluator: Evaluator | None, cluster: Cluster) -> Tester | None:
    if not (evaluator or config.tester):
        return None
    outputs = None
    if evaluator and config.tester and config.tester.predictions:
        with _blamed_on_model(parts):
            outputs = predictor(parts.task, evaluator.feed, cluster)
    every = config.tester.every if config.tester else None
    return Tester(evaluator, outputs, every, Path(config.run_dir))


def hooks(
    config: Config, parts: Parts, own_hooks: list[Hook], cluster: Cluster, cleanup: ExitStack
) -> list[Hook]:
    """What runs after each step, in this order, before the run decides whether to stop and to save."""
    logs = TrainingLogs()
    callbacks = _callbacks(config, parts, logs, cluster, cleanup) if parts.callbacks else None
    validation = _validation(config, _evaluator("valid", parts, cluster, cleanup), callbacks)
    chosen = [
        Divergence(config.rollback) if config.rollback else None,
        FinalWeights(parts.variables) if callbacks or has_final_weights(parts.optimizer) else None,
        *([logs, callbacks.batch_ends] if callbacks else []),
        TrainingRows(config.log_every),
        validation,
        Plateau(config.schedule, validation) if validation and config.schedule.name == "plateau" else None,
        callbacks,
        EpochSummary(),
        _tester(config, parts, _evaluator("test", parts, cluster, cleanup), cluster),
        *own_hooks,
        *watching_hooks(config, parts.variables, cluster),
    ]
    return [hook for hook in chosen if hook is not None]


def watching_hooks(config: Config, variables: Variables, cluster: Cluster) -> list[Hook]:
    """The last of every run's hooks."""
    drift_every = config.watchdog.drift_every
    chosen = [
        DriftCheck(variables, drift_every) if drift_every and cluster.size > 1 else None,
        Profiling(config.profile, Path(config.run_dir, "profile")) if config.profile else None,
    ]
    return [hook for hook in chosen if hook is not None]
