"""The parts of a fit, under the names by which the Trainer asks `build` for those of a config's run."""

import math
import random
import warnings
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import keras

from hvdtrain.cluster.cluster import Cluster
from hvdtrain.config.schedule import ScheduleConfig
from hvdtrain.config.settings import Config
from hvdtrain.data.feeding.shares import BatchShare
from hvdtrain.data.progress import Progress
from hvdtrain.errors import InputError
from hvdtrain.fitting.arguments import FitArguments, Inputs
from hvdtrain.fitting.discovery import Findings, discover
from hvdtrain.fitting.division import Division
from hvdtrain.fitting.epoch_hooks import KerasSummary, KerasValidation, MetricLogs, RunningRows
from hvdtrain.fitting.input_feed import EpochFeed
from hvdtrain.fitting.keras_validation import KerasEvaluator
from hvdtrain.fitting.log_grouping import warn_of_scores_across_samples
from hvdtrain.fitting.record import Background, record_fit
from hvdtrain.fitting.saved_generators import GlobalGenerators
from hvdtrain.fitting.steps import StepMaker, steered_by_schedule
from hvdtrain.runs.checkpoints.run_state import RunState
from hvdtrain.runs.checkpoints.variables import MAIN_OPTIMIZER, Variables
from hvdtrain.runs.reporter import Reporter
from hvdtrain.tasks import build
from hvdtrain.train.callbacks.caller import Callback, runs_users_code
from hvdtrain.train.callbacks.events import Callbacks
from hvdtrain.train.hook import Hook
from hvdtrain.train.hooks.final_weights import FinalWeights
from hvdtrain.train.hooks.plateau import Plateau
from hvdtrain.train.hooks.tester import Tester
from hvdtrain.train.learning_rate import LearningRates
from hvdtrain.train.optimizers import steered_optimizers
from hvdtrain.train.resuming.definition import Recorded
from hvdtrain.train.resuming.fine_tuning import freeze, load_initial_weights
from hvdtrain.train.run import Run
from hvdtrain.train.step.precision import apply_precision
from hvdtrain.train.task import Task
from hvdtrain.upstream.keras_internals import global_seed_generator


@dataclass(frozen=True)
class FitParts:
    task: Task
    feed: EpochFeed
    variables: Variables
    findings: Findings
    default_rates: list[float]


class FitWiring:
    """`earlier` is the record of an attempt that this process has made on the same objects."""

    def __init__(
        self,
        model: keras.Model,
        arguments: FitArguments,
        inputs: Inputs,
        callbacks: list[Callback],
        generators: GlobalGenerators,
        background: Background,
        earlier: Recorded | None,
    ) -> None:
        self.recorded = earlier
        self._model = model
        self._arguments = arguments
        self._inputs = inputs
        self._given_callbacks = callbacks
        self._generators = generators
        self._background = background
        self._evaluator: KerasEvaluator | None = None

    @property
    def has_begun(self) -> bool:
        return hasattr(self, "_events") and self._events.has_started

    def scope(self, config: Config) -> AbstractContextManager[None]:
        """The script's own precision holds."""
        return nullcontext()

    def first_state(self) -> RunState:
        return RunState(Progress(epoch=self._arguments.initial_epoch))

    def _feed(self, config: Config, cluster: Cluster) -> EpochFeed:
        data = self._inputs.train
        if config.exact and data.parts > 1:
            raise InputError("exact: the batches of Sharded data depend on the ranks. Remove one of the two.")
        if cluster.size > data.batch_size and cluster.rank == 0:
            warnings.warn(
                f"The global batch has {data.batch_size} samples, so some of the {cluster.size} ranks have "
                "nothing to train on.",
                stacklevel=1,
            )
        share = BatchShare(data.batch_size, config.most_per_pass, config.exact, cluster.size, cluster.rank)
        return EpochFeed(data, Division(share), self._arguments.steps_per_epoch, cluster.rank)

    def parts(
        self,
        config: Config,
        cluster: Cluster,
        reporter: Reporter,
        assets: Mapping[str, Any],
        is_new_run: bool,
        schema: Any,
    ) -> FitParts:
        model = self._model
        build.require_determinism(config, cluster, reporter)
        feed = self._feed(config, cluster)
        apply_precision(model, config.precision, is_prebuilt=True)
        if config.init_from:
            freeze(model, config.init_from.freeze)
        # Making it draws a number, and the script's later layers are to start as they would without us.
        python_state = random.getstate()
        global_seed_generator()
        random.setstate(python_state)

        findings = discover(model, self._inputs.train.layout, warns=cluster.rank == 0 and cluster.size > 1)
        if (init_from := config.init_from) and is_new_run:
            cluster.from_chief(lambda: load_initial_weights(init_from, model, reporter))
        model.reset_metrics()
        names = [MAIN_OPTIMIZER, *map(str, range(1, len(findings.optimizers)))]
        variables = Variables(
            model, dict(zip(names, findings.optimizers, strict=False)), findings.others(model)
        )
        return FitParts(
            Task(model), feed, variables, findings, self._default_rates(config.schedule, findings)
        )

    def fitted_to_memory(
        self, config: Config, parts: FitParts, cluster: Cluster, reporter: Reporter
    ) -> tuple[Config, FitParts]:
        feed = parts.feed
        size = StepMaker(config, parts.task, parts.findings, feed, [], cluster).fitting_size()
        feed.divide(Division(replace(feed.division.share, micro_batch_size=size)))
        return build.with_pass_size(config, size, reporter), parts

    @staticmethod
    def _default_rates(schedule: ScheduleConfig, findings: Findings) -> list[float]:
        if schedule == ScheduleConfig():
            return []
        if len(findings.optimizers) > 1 and (schedule.value is not None or schedule.values):
            raise InputError("schedule: each optimizer has its own rate, so give no value here.")
        return [rate for found in findings.optimizers for rate in build.rates_to_start_from(schedule, found)]

    def record(self, config: Config, parts: FitParts, own_hooks: list[Hook], cluster: Cluster) -> Recorded:
        now = record_fit(
            config,
            self._model,
            self._arguments,
            self._inputs,
            parts.findings,
            own_hooks,
            self._given_callbacks,
            self._background,
            cluster,
        )
        if self.recorded:  # Training itself has changed the objects, as when a callback lowers the rate.
            then = self.recorded.definition.identity
            known = now.definition.identity
            known.model, known.objects, known.remarks = then.model, then.objects, then.remarks
        self.recorded = now
        return now

    def run(
        self,
        config: Config,
        parts: FitParts,
        state: RunState,
        own_hooks: list[Hook],
        cluster: Cluster,
        reporter: Reporter,
    ) -> Run:
        self._feed_in_use, self._state = parts.feed, state
        maker = StepMaker(config, parts.task, parts.findings, parts.feed, own_hooks, cluster)
        step = maker.make(state, reporter)
        if parts.feed.division.cuts_batches and cluster.rank == 0:
            warn_of_scores_across_samples(
                parts.task, self._inputs.train.layout, parts.findings, parts.variables
            )
        return Run(config, parts.task, self._model.optimizer, cluster, step, reporter, state)

    def learning_rate(self, config: Config, parts: FitParts, run: Run) -> LearningRates:
        schedule, feed = config.schedule, parts.feed
        needs_length = schedule.unit == "epochs" or (
            schedule.name == "cosine" and schedule.end is None and config.epochs
        )
        if needs_length and not (feed.data.length or self._arguments.steps_per_epoch):
            raise InputError("schedule: the length of an epoch is not known. Count in steps, and give `end`.")
        steered = steered_by_schedule(config, parts.findings)
        return LearningRates(
            schedule,
            steered,
            parts.default_rates,
            run.state,
            config.batch_size,
            feed.steps_per_epoch,
            run.total_steps,
        )

    def _callbacks(self, config: Config, parts: FitParts, logs: MetricLogs, cluster: Cluster) -> Callbacks:
        steps = self._arguments.steps_per_epoch or parts.feed.data.length
        epochs = config.epochs or math.ceil((config.steps or 0) / parts.feed.steps_per_epoch)
        params = {"verbose": self._arguments.verbose, "epochs": epochs, "steps": steps}
        rates = [
            inner.learning_rate for found in parts.findings.optimizers for inner in steered_optimizers(found)
        ]
        return Callbacks(self._given_callbacks, params, logs, parts.variables, rates, cluster)

    def _validation(self, config: Config, parts: FitParts, cluster: Cluster) -> KerasValidation | None:
        valid, arguments = self._inputs.valid, self._arguments
        if valid is None:
            build.require_no_validation_settings(config, "validation_data or validation_split")
            return None
        place = self._state.places.setdefault("valid", {})
        self._evaluator = KerasEvaluator(
            parts.task,
            valid,
            arguments.validation_steps,
            place,
            cluster,
            self._events.caller,
            self._inputs.own_evaluate,
        )
        return KerasValidation(
            self._evaluator, valid.describe, arguments.validates_after, config, self._events
        )

    def _tester(self, config: Config, parts: FitParts, cluster: Cluster) -> Tester | None:
        if self._inputs.test is None:
            if config.tester:
                raise InputError("tester: it needs data.test.")
            return None
        evaluator = KerasEvaluator(
            parts.task, self._inputs.test, None, self._state.places.setdefault("test", {}), cluster
        )
        return Tester(evaluator, None, config.tester.every if config.tester else None, Path(config.run_dir))

    def hooks(
        self, config: Config, parts: FitParts, own_hooks: list[Hook], cluster: Cluster, cleanup: ExitStack
    ) -> list[Hook]:
        logs = MetricLogs(self._model)
        self._events = cleanup.enter_context(closing(self._callbacks(config, parts, logs, cluster)))
        self._events.caller.around_users_code = self._generators.around_callback
        has_users_code = bool(own_hooks) or any(map(runs_users_code, self._given_callbacks))
        self._generators.expect(has_users_code or self._model.run_eagerly, self._inputs.train.is_replayed)
        validation = self._validation(config, parts, cluster)
        chosen = [
            FinalWeights(parts.variables),
            logs,
            self._events.batch_ends,
            RunningRows(config.log_every, logs),
            validation,
            Plateau(config.schedule, validation)
            if validation and config.schedule.name == "plateau"
            else None,
            self._events,
            KerasSummary(),
            self._tester(config, parts, cluster),
            *own_hooks,
            self._generators,
            *build.watching_hooks(config, parts.variables, cluster),
        ]
        return [hook for hook in chosen if hook is not None]

    def hand_back(self) -> None:
        """Leave the script's objects as a finished fit does, also if an earlier attempt finished it."""
        self._events.recall_if_never_started()
        self._feed_in_use.end_fit()
        if self._evaluator:
            self._evaluator.end_fit()
        self._generators.put_back()
