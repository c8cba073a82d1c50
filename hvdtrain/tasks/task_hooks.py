"""The hooks of a config's run."""

import math
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from hvdtrain.cluster.cluster import Cluster
from hvdtrain.config.settings import Config
from hvdtrain.data.feeding.dataset_feeds import PassFeed
from hvdtrain.data.feeding.roll_outs import RollOutLoader
from hvdtrain.runs.checkpoints.variables import Variables
from hvdtrain.runs.directions import direction_by_name
from hvdtrain.tasks.parts import Parts, blamed_on_model, predictor
from hvdtrain.tasks.task_scoring import evaluator_of
from hvdtrain.train.callbacks.events import Callbacks
from hvdtrain.train.callbacks.logs import TrainingLogs
from hvdtrain.train.hook import Hook
from hvdtrain.train.hooks.divergence import Divergence
from hvdtrain.train.hooks.final_weights import FinalWeights
from hvdtrain.train.hooks.history import EpochSummary, TrainingRows
from hvdtrain.train.hooks.plateau import Plateau
from hvdtrain.train.hooks.pruning import Pruning
from hvdtrain.train.hooks.tester import Tester
from hvdtrain.train.hooks.validation import Validation, require_no_validation_settings
from hvdtrain.train.hooks.watching import watching_hooks
from hvdtrain.train.optimizers import has_final_weights, steered_optimizers
from hvdtrain.train.resuming.identity import describe_data
from hvdtrain.train.scoring.evaluation import Evaluator


def _scored(
    split: str, parts: Parts, cluster: Cluster, cleanup: ExitStack
) -> tuple[PassFeed | None, Evaluator | None]:
    feed = parts.splits.pass_feed(split, like=parts.feed)
    if feed is None:
        return None, None
    with blamed_on_model(parts):
        return feed, evaluator_of(parts.task, feed, parts.feed.share, cluster, cleanup)


def _validation(
    config: Config, feed: PassFeed | None, evaluator: Evaluator | None, callbacks: Callbacks | None
) -> Validation | None:
    if feed is None or evaluator is None:
        require_no_validation_settings(config, "data.valid or data.valid_fraction")
        return None
    if callbacks and callbacks.caller.wants_test_batches:
        evaluator.caller = callbacks.caller
    return Validation(
        evaluator,
        partial(describe_data, feed.loader.dataset),
        config.validation.every,
        config.best,
        config.early_stopping,
        callbacks.around_validation if callbacks else None,
    )


def _callbacks(
    config: Config,
    parts: Parts,
    variables: Variables,
    logs: TrainingLogs,
    cluster: Cluster,
    cleanup: ExitStack,
) -> Callbacks:
    model, feed = parts.task.model, parts.feed
    cleanup.callback(setattr, model, "optimizer", getattr(model, "optimizer", None))
    model.optimizer = parts.optimizer  # Callbacks look for it there.
    for callback in parts.callbacks:
        # Keras asks the compiled metrics which way is better, and this model has none.
        if getattr(callback, "mode", None) == "auto" and hasattr(callback, "monitor"):
            callback.mode = direction_by_name(callback.monitor) or "auto"
    epochs = config.epochs or math.ceil((config.steps or 0) / feed.steps_per_epoch)
    params = {"verbose": 0, "epochs": epochs, "steps": feed.steps_per_epoch}
    rates = [inner.learning_rate for inner in steered_optimizers(parts.optimizer)]
    callbacks = Callbacks(parts.callbacks, params, logs, variables, rates, cluster, config.run_dir)
    return cleanup.enter_context(closing(callbacks))


def _tester(config: Config, parts: Parts, cluster: Cluster, cleanup: ExitStack) -> Tester | None:
    feed, evaluator = _scored("test", parts, cluster, cleanup)
    if not (evaluator or config.tester):
        return None
    outputs = None
    if feed and config.tester and config.tester.predictions:
        if isinstance(feed.loader, RollOutLoader):
            feed = PassFeed(feed.loader.single, feed.size, feed.ranks, feed.rank)
        with blamed_on_model(parts):
            outputs = predictor(parts.task, feed, parts.splits, cluster)
    every = config.tester.every if config.tester else None
    return Tester(evaluator, outputs, every, Path(config.run_dir))


def hooks_of(
    config: Config,
    parts: Parts,
    variables: Variables,
    own_hooks: list[Hook],
    cluster: Cluster,
    cleanup: ExitStack,
) -> list[Hook]:
    """Returns the hooks in the order in which they run after a step, before the run may stop or save."""
    logs = TrainingLogs()
    callbacks = _callbacks(config, parts, variables, logs, cluster, cleanup) if parts.callbacks else None
    validation = _validation(config, *_scored("valid", parts, cluster, cleanup), callbacks)
    chosen = [
        Divergence(config.rollback) if config.rollback else None,
        FinalWeights(variables) if callbacks or has_final_weights(parts.optimizer) else None,
        *([logs, callbacks.batch_ends] if callbacks else []),
        TrainingRows(config.log_every),
        validation,
        Plateau(config.schedule, validation) if validation and config.schedule.name == "plateau" else None,
        Pruning(config.in_search, validation) if validation and config.in_search else None,
        callbacks,
        EpochSummary(),
        _tester(config, parts, cluster, cleanup),
        *own_hooks,
        *watching_hooks(config, variables, cluster),
    ]
    return [hook for hook in chosen if hook is not None]
