"""Choosing the step of a fit, and how it shares a batch among the ranks."""

import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import keras

from hvdtrain.cluster.cluster import Cluster
from hvdtrain.config.schedule import ScheduleConfig
from hvdtrain.config.settings import Config
from hvdtrain.errors import InputError, one_line
from hvdtrain.fitting.discovery import OWN_STEP, Findings, overrides, with_gradients
from hvdtrain.fitting.input_feed import EpochFeed
from hvdtrain.fitting.keras_gradients import CompiledGradients
from hvdtrain.fitting.own_step import OwnStep
from hvdtrain.runs.checkpoints.run_state import RunState
from hvdtrain.runs.reporter import Reporter
from hvdtrain.tasks import build
from hvdtrain.train.hook import Hook
from hvdtrain.train.optimizers import steered_optimizers, take_loss_scale
from hvdtrain.train.step.gradients import warn_of_unsaved_draws
from hvdtrain.train.step.pass_size import fitting_size
from hvdtrain.train.step.step import Step, Stepper
from hvdtrain.train.step.sync_batchnorm import SyncBatchNorm
from hvdtrain.train.step.unused_settings import is_stateful
from hvdtrain.train.task import Task
from hvdtrain.upstream.keras_internals import all_layers, stored


def steered_by_schedule(config: Config, findings: Findings) -> list[keras.Optimizer]:
    """Without a `schedule` setting, the optimizers and the callbacks have the rates to themselves."""
    if config.schedule == ScheduleConfig():
        return []
    return [inner for optimizer in findings.optimizers for inner in steered_optimizers(optimizer)]


def _why_run_as_it_is(model: keras.Model, findings: Findings) -> str | None:
    """What keeps a model from the engine's own step, which is a pure pass and then an update."""
    weights = {id(stored(weight)) for weight in model.weights}
    reasons = {
        "its own train_step or compute_metrics": overrides(model, *OWN_STEP),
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
    return any(map(is_stateful, all_layers(model)))


def _cannot_cut(obstacle: str) -> InputError:
    return InputError(f"micro_batch_size: a batch cannot be cut into pieces ({obstacle}). Remove it.")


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
        self._failures: list[Exception] = []
        self._steered = steered_by_schedule(config, findings)
        self._settings = replace(
            build.update_settings(config, own_hooks), steers_rates=bool(self._steered), as_keras=True
        )

    def _engine_settings_in_use(self) -> list[str]:
        config = self._config
        in_use = {
            "exact": config.exact,
            "micro_batch_size": config.micro_batch_size,
            "recompute": config.recompute,
            "compression": config.compression,
            "clip_norm": config.clip_norm,
            "hooks that change gradients": self._settings.edits,
            "shared_update": config.shared_update is True,
            "overlap": config.overlap is True,
            "xla": config.xla in (True, "trial"),
        }
        return [name for name, value in in_use.items() if value]

    def _sync(self) -> SyncBatchNorm | None:
        division = self._feed.division
        if division.is_whole:
            return None
        return build.sync_batchnorm(
            self._config.sync_batchnorm, self._task.model, division.share, self._cluster
        )

    def _engine_step(self) -> Step:
        config, feed, optimizer = self._config, self._feed, self._task.model.optimizer
        sync = self._sync()
        is_one_pass = config.micro_batch_size is None and not feed.division.is_whole
        settings = replace(self._settings, is_one_pass=is_one_pass)
        gradients = self._gradients(sync)
        return Step(self._task, optimizer, feed, self._cluster, settings, config.seed, sync, gradients)

    def _gradients(self, sync: SyncBatchNorm | None) -> CompiledGradients:
        config, takes_rows = self._config, not self._settings.edits
        return CompiledGradients(
            self._task, self._feed, sync, config.seed, self._cluster, takes_rows, config.recompute
        )

    def fitting_size(self) -> int:
        """For `micro_batch_size: auto`."""
        self._makers()  # It refuses a model whose batches cannot be cut.
        if obstacle := self._obstacle_to_sharing():
            raise _cannot_cut(obstacle)
        most = math.ceil(self._feed.data.batch_size / self._cluster.size)
        return fitting_size(self._gradients(None), self._task.model, self._feed, most, 0, self._cluster)

    def _with_updater(self, step: Stepper) -> Stepper:
        if isinstance(step, Step):
            optimizer = self._task.model.optimizer
            factor = optimizer.loss_scale_factor
            take_loss_scale(optimizer)
            try:
                step.prepare_update()
            finally:
                optimizer.loss_scale_factor = factor  # The optimizer is the user's.
        return step

    def _own_step(self) -> OwnStep:
        cluster, feed = self._cluster, self._feed
        findings = self._findings
        if cluster.size > 1:
            findings = with_gradients(findings, self._task.model, feed.data.layout, warns=cluster.rank == 0)
        return OwnStep(self._task, findings, self._steered, feed, cluster, self._config.seed, self._sync())

    def _on_all_ranks(self, make: Callable[[], Stepper]) -> Stepper | None:
        step = None
        try:
            step = make()
        except Exception as error:
            self._failures.append(error)
        return step if all(self._cluster.gather(step is not None)) else None

    def _first_that_traces(self, makers: list[Callable[[], Stepper]]) -> Stepper | None:
        for make in makers:
            traced = self._on_all_ranks(make)
            if traced and (step := self._on_all_ranks(partial(self._with_updater, traced))):
                return step
        return None

    def _makers(self) -> list[Callable[[], Stepper]]:
        reason, in_use = _why_run_as_it_is(self._task.model, self._findings), self._engine_settings_in_use()
        if reason and in_use:
            raise InputError(
                f"{in_use[0]}: a model with {reason} has its step run as it is, once on each rank, which "
                "leaves no room for this setting. Remove it."
            )
        if reason:
            return [self._own_step]
        # A pure pass cannot trace everything, such as dropout inside tf.cond.
        return [self._engine_step] if in_use else [self._engine_step, self._own_step]

    def _obstacle_to_sharing(self) -> str | None:
        feed = self._feed
        if feed.data.parts > 1 or not feed.division.cuts_batches:
            return None
        if not feed.data.layout.is_separable:
            return "its arrays differ in their number of rows"
        if _has_stateful_layer(self._task.model):
            return "a stateful layer keeps a state for each of its rows"
        return None

    def _last_failure(self) -> Exception:
        return self._failures[-1] if self._failures else InputError("another rank cannot trace its share")

    def _on_whole_batches(self, obstacle: str, makers: list[Callable[[], Stepper]]) -> Stepper:
        feed = self._feed
        if feed.data.parts > 1 or not feed.division.cuts_batches:
            raise self._last_failure()
        if self._config.micro_batch_size:
            raise _cannot_cut(obstacle)
        feed.divide(replace(feed.division, is_whole=True))
        self._failures.clear()
        if (step := self._first_that_traces(makers)) is None:
            raise self._last_failure()
        if self._cluster.rank == 0:
            warnings.warn(
                f"A batch cannot be shared among the ranks ({obstacle}). Rank 0 takes each one whole, so "
                "the result is Keras's but training is no faster. If the model or its train_step has the "
                "batch size as a constant, take it from the data instead: keras.ops.shape(x)[0].",
                stacklevel=1,
            )
        return step

    def _xla_setting(self) -> str | bool:
        if self._config.xla != "auto":
            return self._config.xla
        if self._task.model.jit_compile and not self._config.recompute:
            return not any("PyFunc" in op for op in self._findings.op_types) and self._sync() is None
        return "auto" if self._feed.data.has_fixed_shapes else False

    def make(self, state: RunState, reporter: Reporter) -> Stepper:
        makers, obstacle = self._makers(), self._obstacle_to_sharing()
        step = None if obstacle else self._first_that_traces(makers)
        step = step or self._on_whole_batches(obstacle or one_line(self._last_failure()), makers)
        model = self._task.model
        if isinstance(step, Step):
            fixed_scale = float(model.optimizer.loss_scale_factor or 1)
            build.tune(step, model, self._xla_setting(), fixed_scale, state, self._cluster, reporter)
            return step
        assert isinstance(step, OwnStep)
        warn_of_unsaved_draws(step.op_types)
        if self._failures:
            reporter.note(
                f"Keras's train_step is run as it is, since ours fails: {one_line(self._failures[0])}"
            )
        if self._findings.assigned and self._feed.division.cuts_batches:
            _remark_on_assigned(model, self._findings, reporter)
        return step


def _remark_on_assigned(model: keras.Model, findings: Findings, reporter: Reporter) -> None:
    """A mean is right for statistics, counters and moving averages, and wrong for a queue of samples."""
    paths = {id(stored(variable)): variable.path for variable in model.variables}
    names = [paths.get(id(variable), variable.name) for variable in findings.assigned]
    if names := [name for name in names if not name.endswith(("moving_mean", "moving_variance"))]:
        more = f" and {len(names) - 1:,} more" if len(names) > 1 else ""
        reporter.note(f"The step assigns to {names[0]}{more}. Each takes the mean of the ranks' values.")
