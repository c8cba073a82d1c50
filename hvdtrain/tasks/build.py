"""The front end for configs: small functions, each from its part of the config to one object, and then a Job.

Nothing here writes to the run folder.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import keras

from hvdtrain.cluster.cluster import Cluster
from hvdtrain.cluster.devices import own_gpu
from hvdtrain.cluster.ranks import Ranks
from hvdtrain.config.references import blamed_on
from hvdtrain.config.settings import Config
from hvdtrain.data.feeding.dataset_feeds import TrainFeed
from hvdtrain.data.feeding.shares import BatchShare
from hvdtrain.data.splits import Splits
from hvdtrain.errors import InputError
from hvdtrain.formats.schema import Schema
from hvdtrain.formats.source import Source, describe
from hvdtrain.runs.checkpoints.loss_scale import LossScale
from hvdtrain.runs.checkpoints.run_state import RunState
from hvdtrain.runs.checkpoints.stable_names import named_layers
from hvdtrain.runs.checkpoints.variables import Variables
from hvdtrain.runs.reporter import Reporter
from hvdtrain.tasks.keras_loop import KerasLoop, follows_keras_loop
from hvdtrain.tasks.parts import Parts, blamed_on_model
from hvdtrain.tasks.recording import record
from hvdtrain.tasks.remarks import remark_on_data
from hvdtrain.tasks.supervised.following_data import follow_data
from hvdtrain.tasks.supervised.target_units import (
    can_give_any_number,
    has_regression_loss,
    require_no_scaled_ids,
    target_scales,
)
from hvdtrain.tasks.task_choice import (
    build_model,
    make_task,
    set_class_weights,
    set_loss_and_metrics,
    set_loss_weights,
)
from hvdtrain.tasks.task_hooks import hooks_of
from hvdtrain.tasks.task_step import TaskStep
from hvdtrain.train.callbacks.from_settings import make_callbacks
from hvdtrain.train.hook import Hook
from hvdtrain.train.job import Job, Occasion
from hvdtrain.train.optimizers import (
    make_optimizer,
    named_optimizers,
    rates_to_start_from,
    steered_optimizers,
    take_loss_scale,
)
from hvdtrain.train.plugins import plugins
from hvdtrain.train.resuming import resume
from hvdtrain.train.resuming.describing.starting_values import Seeding, users_seeding
from hvdtrain.train.resuming.fine_tuning import freeze, load_initial_weights
from hvdtrain.train.step.batch_signature import guard_with, signature_of_fields
from hvdtrain.train.step.copies import Copies
from hvdtrain.train.step.draws import DrawCounters, Reseeding, model_seed
from hvdtrain.train.step.gpu import copied_to
from hvdtrain.train.step.kernel_choice import kernels_as_set
from hvdtrain.train.step.making import (
    remark_on_threads,
    share_for,
    statistics_for,
    update_settings,
    with_pass_size,
)
from hvdtrain.train.step.marks import by_rows_if_few, never_by_rows
from hvdtrain.train.step.pass_size import fitting_size
from hvdtrain.train.step.precision import computes_in_float16, precision
from hvdtrain.train.step.step import Step
from hvdtrain.train.step.tracing import Computation, Tracer
from hvdtrain.train.step.xla import xla_setting
from hvdtrain.train.task import Task
from hvdtrain.upstream.keras_internals import global_seed_generator, stored, suits_xla
from hvdtrain.upstream.tensorflow_text_internals import renew_sentencepiece_tokenizers


def task(config: Config, assets: Mapping[str, Any]) -> Task:
    keras.utils.set_random_seed(config.seed)
    renew_sentencepiece_tokenizers()
    made = make_task(config.model, config.model_args, config.precision)
    set_loss_and_metrics(made, config.loss, config.metrics, config.data.weighted_metrics)
    set_loss_weights(made, config.loss_weights)
    made.assets.update(assets)
    return made


def splits(
    config: Config,
    task: Task,
    ranks: Ranks,
    schema: Schema | None = None,
    targets: bool = True,
    opened: dict[str, Source] | None = None,
) -> Splits:
    """Returns the splits of the config's data. `opened` gets the sources that the task opens itself."""

    def open_by_task(split: str, files: list[str]) -> Source | None:
        source = task.open(split, files)
        if source is not None and opened is not None:
            opened[split] = source
        return source

    share = BatchShare(config.batch_size, config.most_per_pass, config.exact, ranks.size, ranks.rank)
    own_reader = open_by_task if type(task).open is not Task.open else None
    scales_targets = config.data.normalize is True and has_regression_loss(task)
    return Splits(config.data, config.seed, share, ranks, own_reader, schema, targets, scales_targets)


def require_batch_fits(config: Config, ranks: int) -> None:
    if ranks > config.batch_size:
        raise InputError(
            f"batch_size: {config.batch_size} is the global batch, too small for {ranks} ranks. Raise "
            "it, or use fewer."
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


def _require_trainable_from_config(model: keras.Model) -> None:
    for name, layer in named_layers(model):
        if getattr(layer, "stateful", False) is True:
            raise InputError(
                f"model: {name} is stateful, but a config's batches do not follow their sequences from "
                "step to step. Remove stateful=True and make the samples long enough, or use a script."
            )
    for weight in model.trainable_weights:
        if weight.overwrite_with_gradient:
            raise InputError(
                f"model: {weight.path} is set from its gradient, as in float8 training, which only a script "
                "can do. Use precision: mixed_bfloat16 instead."
            )


def _parts(
    config: Config,
    cluster: Cluster,
    reporter: Reporter,
    assets: Mapping[str, Any],
    is_new_run: bool,
    schema: Schema | None = None,
) -> Parts:
    require_batch_fits(config, cluster.size)
    seeding = users_seeding() if isinstance(config.model, keras.Model | Task) else Seeding.OURS
    own_task = task(config, assets)
    own_sources: dict[str, Source] = {}
    own_splits = splits(config, own_task, cluster, schema, opened=own_sources)
    feed = _train_feed(own_splits)
    set_class_weights(own_task, config.class_weight, own_splits.schema.get("classes", []))
    build_model(own_task, feed.fields)
    if config.data.normalize is True and own_splits.has_new_preparation:
        feed = _normalized_as_the_model_allows(own_task, own_splits, feed, cluster)
    follow_data(own_task, own_splits, feed.loader)
    model = own_task.model
    _require_trainable_from_config(model)
    if (share := share_for(config, config.batch_size, model, cluster.size, cluster.rank)) != feed.share:
        own_splits.share = share
        feed = _train_feed(own_splits)
    if init_from := config.init_from:
        freeze(model, init_from.freeze)
        if is_new_run:
            cluster.from_chief(lambda: load_initial_weights(init_from, model, reporter))
    optimizer = make_optimizer(config.optimizer, model)
    default_rates = rates_to_start_from(config.schedule, optimizer)
    remark_on_data(feed, own_splits, own_task, reporter)
    callbacks = make_callbacks(config.callbacks)
    return Parts(
        own_task,
        own_splits,
        feed,
        optimizer,
        default_rates,
        callbacks,
        own_sources,
        seeding,
        len(optimizer.variables),
    )


def _computation(config: Config, parts: Parts, takes_rows: bool) -> Computation:
    task, feed = parts.task, parts.feed
    signature = signature_of_fields(feed.loader, min(config.batch_size, len(feed.loader.dataset)))
    function: TaskStep | KerasLoop = TaskStep(task, parts.optimizer)
    if follows_keras_loop(task):
        function = KerasLoop(task)
        function.compile(parts.optimizer)
        signature = function.signature(signature)
    # The global generator's stream is the first, whether the model draws from it or not.
    global_seed_generator()
    return Computation(
        task.model,
        function,
        signature,
        DrawCounters.new(config.seed),
        goes_by_rows=by_rows_if_few if takes_rows else never_by_rows,
        recomputes=config.recompute,
        is_users_code=isinstance(function, KerasLoop),
    )


def _fitted_to_memory(occasion: Occasion, parts: Parts, tracer: Tracer) -> tuple[Config, Parts]:
    """Finds the size for `micro_batch_size: auto`, and returns the config and the parts with that size."""
    config, cluster, feed = occasion.config, occasion.cluster, parts.feed
    dataset = feed.loader.dataset
    most = min(math.ceil(config.batch_size / cluster.size), max(feed.budget // dataset.sample_bytes // 2, 1))
    for_data = min(config.data.memory + config.data.cache, len(dataset) * dataset.sample_bytes)
    config = with_pass_size(config, fitting_size(tracer, feed, most, for_data, cluster), occasion.reporter)
    parts.splits.share = share_for(config, config.batch_size, parts.task.model, cluster.size, cluster.rank)
    return config, replace(parts, feed=_train_feed(parts.splits))


def _step(config: Config, parts: Parts, tracer: Tracer, own_hooks: list[Hook], cluster: Cluster) -> Step:
    is_one_pass = parts.feed.share.largest_piece * cluster.size >= config.batch_size
    settings = update_settings(config, own_hooks, is_one_pass)
    step = Step(tracer, parts.feed, Copies(cluster), settings, statistics_for(config, config.batch_size))
    if isinstance(function := tracer.computation.function, TaskStep):
        function.require_known_state(step.trace)
    step.steered = steered_optimizers(parts.optimizer)
    reseed = Reseeding(parts.task, step.trace.written, tracer.computation.draws)
    step.reseed = lambda number: reseed(model_seed(config.seed, number))
    guard_with(parts.task, parts.feed.loader)
    return step


def _variables(parts: Parts, step: Step) -> Variables:
    """Returns the variables that a checkpoint holds, which include all that the step changes.

    Generators and metrics are left out, since they start anew in each step or pass.
    """
    model, trace = parts.task.model, step.trace
    optimizers = named_optimizers([parts.optimizer, *trace.optimizers])
    known = [*model.weights, *(own for optimizer in optimizers.values() for own in optimizer.variables)]
    held = {id(stored(variable)) for variable in known}
    further = [variable for variable in step.assigned if id(variable) not in held]
    return Variables(model, optimizers, further={str(index): own for index, own in enumerate(further)})


def _loss_scale(parts: Parts) -> LossScale:
    if follows_keras_loop(parts.task):  # The model's step asks the optimizer to scale the loss.
        return LossScale()
    return LossScale(take_loss_scale(parts.optimizer), is_dynamic=computes_in_float16(parts.task.model))


def job_and_parts(occasion: Occasion) -> tuple[Job, Parts]:
    config, cluster, reporter, saved, cleanup = occasion
    cleanup.enter_context(precision(config.precision))
    cleanup.enter_context(kernels_as_set(config))
    remark_on_threads(config, cluster, reporter)
    assets = resume.assets(saved, config.init_from, cluster)
    schema = resume.schema(saved, config.init_from, cluster)
    parts = _parts(config, cluster, reporter, assets, saved is None, schema)
    own_hooks = plugins(config.hooks, Hook, "hooks")
    with blamed_on_model(parts):
        tracer = Tracer(_computation(config, parts, not update_settings(config, own_hooks, False).edits))
        if config.micro_batch_size == "auto":
            config, parts = _fitted_to_memory(occasion, parts, tracer)
    loss_scale = _loss_scale(parts)
    with blamed_on_model(parts):
        step = _step(config, parts, tracer, own_hooks, cluster)
    variables = _variables(parts, step)
    recorded = record(occasion._replace(config=config), parts, own_hooks, step, variables)

    def hooks(state: RunState) -> list[Hook]:
        return hooks_of(config, parts, variables, own_hooks, cluster, cleanup)

    job = Job(
        config,
        parts.task,
        parts.optimizer,
        variables,
        step,
        parts.default_rates,
        recorded,
        hooks,
        xla=xla_setting(config, bool(own_gpu()) and suits_xla(parts.task.model)),
        loss_scale=loss_scale,
    )
    return job, parts
