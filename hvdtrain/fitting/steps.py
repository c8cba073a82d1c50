"""Choosing the step of a fit, and how it shares a batch among the ranks."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import keras

from hvdtrain import build
from hvdtrain.cluster.cluster import Cluster
from hvdtrain.config.schedule import ScheduleConfig
from hvdtrain.config.settings import Config
from hvdtrain.engine.gradients import warn_of_unsaved_draws
from hvdtrain.engine.hook import Hook
from hvdtrain.engine.optimizers import steered_optimizers, take_loss_scale
from hvdtrain.engine.state import RunState
from hvdtrain.engine.step import Step, Stepper
from hvdtrain.engine.task import Task
from hvdtrain.errors import InputError, one_line
from hvdtrain.fitting.discovery import Findings, overrides
from hvdtrain.fitting.feed import EpochFeed
from hvdtrain.fitting.gradients import CompiledGradients
from hvdtrain.fitting.own_step import OwnStep
from hvdtrain.internals.keras_internals import all_layers, stored
from hvdtrain.runs.reporter import Reporter


def steered_by_schedule(config: Config, findings: Findings) -> list[keras.Optimizer]:
    """Without a `schedule` setting, the optimizers and the callbacks have the rates to themselves."""
    if config.schedule == ScheduleConfig():
        return []
    return [inner for optimizer in findings.optimizers for inner in steered_optimizers(optimizer)]


def _why_run_as_it_is(model: keras.Model, findings: Findings) -> str | None:
    """What keeps a model from the engine's own step, which is a pure pass and then an update."""
    weights = {id(stored(weight)) for weight in model.weights}
    reasons = {
        "its own train_step or compute_metrics": overrides(model, "train_step", "compute_metrics"),
        "run_eagerly": model.run_eagerly,
        "a LossScaleOptimizer": isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer),
        "a tf.function inside it": findings.has_own_functions,
        "state outside its weights": any(id(variable) not in weights for variable in findings.assigned),
        "a stateful layer": _has_stateful_layer(model),
        "nothing to train": not (model.trainable_weights and model.optimizer),
        "float8 training": any(weight.overwrite_with_gradient for weight in model.trainable_weights),
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def _has_stateful_layer(model: keras.Model) -> bool:
    return any(getattr(layer, "stateful", False) is True for layer in all_layers(model))


class StepMaker:
    def __init__(
        self,
        config: Config,
        task: Task,
        findings: Findings,
        feed: EpochFeed,
        own_hooks: list[Hook],
        cluster: Cluster,
    ) -> None:
        self._config = config
        self._task = task
        self._findings = findings
        self._feed = feed
        self._cluster = cluster
        self._steered = steered_by_schedule(config, findings)
        self._settings = build.update_settings(config, own_hooks, steers_rates=bool(self._steered))

    def _engine_settings_in_use(self) -> list[str]:
        config = self._config
        in_use = {
            "exact": config.exact,
            "micro_batch_size": config.micro_batch_size,
            "compression": config.compression,
            "clip_norm": config.clip_norm,
            "hooks that change gradients": self._settings.edits,
            "xla": config.xla in (True, "trial"),
        }
        return [name for name, value in in_use.items() if value]

    def _sync(self) -> build.SyncBatchNorm | None:
        feed = self._feed
        if feed.division.is_whole:
            return None
        return build.sync_batchnorm(
            self._config.sync_batchnorm, self._task.model, feed.division.share, self._cluster
        )

    def _engine_step(self, state: RunState, reporter: Reporter) -> Step:
        config, feed, model = self._config, self._feed, self._task.model
        settings = replace(self._settings, exact=config.exact and not feed.division.is_whole)
        sync = self._sync()
        with ExitStack() as while_tracing:
            while_tracing.callback(
                setattr, model.optimizer, "loss_scale_factor", model.optimizer.loss_scale_factor
            )
            fixed_scale = take_loss_scale(model.optimizer)
            gradients = CompiledGradients(
                self._task, feed, sync, config.seed, self._cluster, not settings.edits
            )
            step = Step(
                self._task, model.optimizer, feed, self._cluster, settings, config.seed, sync, gradients
            )
        self._tune = partial(self._tune_engine_step, step, fixed_scale, state, reporter)
        return step

    def _tune_engine_step(self, step: Step, fixed_scale: float, state: RunState, reporter: Reporter) -> None:
        xla = self._config.xla
        if xla == "auto" and (self._task.model.jit_compile or not self._feed.data.has_fixed_shapes):
            xla = bool(self._task.model.jit_compile) and self._sync_is_off()
        build.tune(step, self._task.model, xla, fixed_scale, state, self._cluster, reporter)

    def _sync_is_off(self) -> bool:
        return self._sync() is None

    def _own_step(self) -> OwnStep:
        step = OwnStep(
            self._task,
            self._findings,
            self._steered,
            self._feed,
            self._cluster,
            self._config.seed,
            self._sync(),
        )
        self._tune = partial(warn_of_unsaved_draws, self._findings.op_types)
        return step

    def _first_that_traces(self, makers: list[Callable[[], Stepper]]) -> Stepper | Exception:
        """On all ranks. If none does, this rank's last error."""
        failure: Exception = InputError("the step cannot be traced on another rank")
        for make in makers:
            try:
                step = make()
            except Exception as error:
                failure, step = error, None
            if all(self._cluster.gather(step is not None)):
                assert step is not None
                return step
        return failure

    def make(self, state: RunState, reporter: Reporter) -> Stepper:
        model, feed = self._task.model, self._feed
        reason, in_use = _why_run_as_it_is(model, self._findings), self._engine_settings_in_use()
        if reason and in_use:
            raise InputError(
                f"{in_use[0]}: a model with {reason} has its step run as it is, once on each rank, which leaves "
                "no room for this setting. Remove it."
            )
        makers: list[Callable[[], Stepper]] = []
        if not reason:
            makers.append(partial(self._engine_step, state, reporter))
        if not in_use:  # Also for what a pure pass cannot trace, such as dropout inside tf.cond.
            makers.append(self._own_step)

        made: Stepper | Exception
        if not feed.division.cuts_batches:
            made = self._first_that_traces(makers)
        else:
            made = self._obstacle_to_sharing() or self._first_that_traces(makers)
            if isinstance(made, Exception):
                made = self._on_whole_batches(made, makers)
        if isinstance(made, Exception):
            raise made
        self._tune()
        return made

    def _obstacle_to_sharing(self) -> Exception | None:
        if self._feed.data.parts > 1:
            return None
        if not self._feed.data.layout.is_separable:
            return InputError("its arrays differ in their number of rows")
        if _has_stateful_layer(self._task.model):
            return InputError("a stateful layer keeps a state for each of its rows")
        return None

    def _on_whole_batches(
        self, obstacle: Exception, makers: list[Callable[[], Stepper]]
    ) -> Stepper | Exception:
        feed = self._feed
        if feed.data.parts > 1 or (self._config.micro_batch_size and not self._config.exact):
            return obstacle
        feed.divide(replace(feed.division, is_whole=True))
        made = self._first_that_traces(makers)
        if isinstance(made, Stepper) and self._cluster.rank == 0:
            warnings.warn(
                f"A batch cannot be shared among the ranks ({one_line(obstacle)}). Rank 0 takes each one whole, "
                "so the result is Keras's but training is no faster. If the model or its train_step has the "
                "batch size as a constant, take it from the data instead: keras.ops.shape(x)[0].",
                stacklevel=1,
            )
        return made
