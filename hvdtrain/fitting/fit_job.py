"""The front end for `fit`: from a compiled model and the arguments of the call to a Job."""

import math
import warnings
import weakref
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import keras

from hvdtrain.cluster.cluster import Cluster
from hvdtrain.cluster.lead import Lead
from hvdtrain.config.schedule import ScheduleConfig
from hvdtrain.config.settings import Config
from hvdtrain.data.progress import Progress
from hvdtrain.errors import InputError
from hvdtrain.fitting.dataset_hooks import DatasetHooks
from hvdtrain.fitting.division import division_for
from hvdtrain.fitting.epoch_hooks import (
    KerasSummary,
    KerasValidation,
    MetricLogs,
    NonFiniteWarning,
    RunningRows,
)
from hvdtrain.fitting.fit_scoring import ScoredInput
from hvdtrain.fitting.fit_state import FitState
from hvdtrain.fitting.fit_step import made_step
from hvdtrain.fitting.input_feed import EpochFeed
from hvdtrain.fitting.inputs.indexed_reader import IndexedReader
from hvdtrain.fitting.leading.helpers import Helpers
from hvdtrain.fitting.leading.sent_step import SentStep
from hvdtrain.fitting.record import Recorder
from hvdtrain.fitting.saved_generators import GlobalGenerators
from hvdtrain.runs.checkpoints.run_state import RunState
from hvdtrain.runs.checkpoints.variables import Variables
from hvdtrain.train.callbacks.caller import runs_users_code
from hvdtrain.train.callbacks.events import Callbacks
from hvdtrain.train.hook import Hook
from hvdtrain.train.hooks.divergence import Divergence
from hvdtrain.train.hooks.final_weights import FinalWeights
from hvdtrain.train.hooks.plateau import Plateau
from hvdtrain.train.hooks.pruning import Pruning
from hvdtrain.train.hooks.tester import Tester
from hvdtrain.train.hooks.validation import require_no_validation_settings
from hvdtrain.train.hooks.watching import watching_hooks
from hvdtrain.train.job import Job, Occasion
from hvdtrain.train.optimizers import rates_to_start_from, steered_optimizers
from hvdtrain.train.plugins import plugins
from hvdtrain.train.resuming.definition import Recorded
from hvdtrain.train.resuming.fine_tuning import freeze, load_initial_weights
from hvdtrain.train.step.draws import DrawCounters
from hvdtrain.train.step.eager_step import EagerStep
from hvdtrain.train.step.making import remark_on_threads
from hvdtrain.train.step.precision import apply_precision
from hvdtrain.train.step.step import Stepper
from hvdtrain.train.step.xla import xla_setting
from hvdtrain.train.task import Task
from hvdtrain.upstream.keras_internals import compile_mark

# In Keras, `tf.random` goes on from fit to fit until the model is compiled again.
_draws_since_compile: weakref.WeakKeyDictionary[Any, DrawCounters] = weakref.WeakKeyDictionary()


def has_drawn_since_compile(model: keras.Model) -> bool:
    """Returns whether the steps of our fits have drawn from `tf.random`."""
    draws = _draws_since_compile.get(compile_mark(model))
    return draws is not None and bool(draws.variable.numpy().any())


def _default_rates(schedule: ScheduleConfig, optimizers: Sequence[keras.Optimizer]) -> list[float]:
    """Returns the rates from which the `schedule` setting starts.

    Without that setting there are none, and the optimizers and the callbacks alone decide the rates.
    """
    if schedule == ScheduleConfig():
        return []
    if len(optimizers) > 1 and (schedule.value is not None or schedule.values):
        raise InputError("schedule: each optimizer has its own rate, so give no value here.")
    return [rate for found in optimizers for rate in rates_to_start_from(schedule, found)]


def _acts_within_epochs(config: Config) -> bool:
    """Returns whether a setting may score the model, or end the fit, between the steps of an epoch.

    A schedule does not count, since the step itself sets the rates.
    """
    return bool(config.validation.every or config.tester or config.steps)


class FitFrontEnd:
    """Makes the `Job` of one fit.

    `record` describes the fit, and raises `ChangedError` if it belongs in another folder.
    """

    def __init__(
        self,
        model: keras.Model,
        recorder: Recorder,
        generators: GlobalGenerators,
        record: Callable[[Occasion, Callable[[], Recorded]], Recorded],
    ) -> None:
        self._model = model
        self._recorder = recorder
        self._record = record
        self._arguments = recorder.arguments
        self._inputs = inputs = recorder.inputs
        self._given_callbacks = recorder.callbacks
        self._generators = generators
        self._events: Callbacks | None = None
        given = {"t": inputs.train, "v": inputs.valid, "s": inputs.test}
        readers = {letter: getattr(own, "reader", None) for letter, own in given.items()}
        indexed = {letter: own for letter, own in readers.items() if isinstance(own, IndexedReader)}
        self._dataset_hooks = DatasetHooks(indexed) if indexed else None
        self._scored: dict[str, ScoredInput] = {}

    @property
    def has_begun(self) -> bool:
        return self._events is not None and self._events.has_started

    def _require_possible(self, config: Config, cluster: Cluster) -> None:
        data, schedule = self._inputs.train, config.schedule
        if config.exact and data.parts > 1:
            raise InputError("exact: the batches of Sharded data depend on the ranks. Remove one of the two.")
        if config.rollback and data.is_replayed:
            raise InputError(
                "rollback: a pipeline or a generator cannot be taken back to an earlier batch. Give arrays, "
                "files or a PyDataset."
            )
        is_cosine_to_the_end = schedule.name == "cosine" and schedule.end is None and config.epochs
        if (schedule.unit == "epochs" or is_cosine_to_the_end) and not (
            data.length or self._arguments.steps_per_epoch
        ):
            raise InputError("schedule: the length of an epoch is not known. Count in steps, and give `end`.")
        if cluster.job.size > data.batch_size and cluster.rank == 0:
            warnings.warn(
                f"The global batch has {data.batch_size} samples, so some of the {cluster.job.size} ranks "
                "have nothing to train on.",
                stacklevel=1,
            )

    def __call__(self, occasion: Occasion) -> Job:
        config, cluster, reporter, saved, _ = occasion
        model, data = self._model, self._inputs.train
        remark_on_threads(config, cluster, reporter)
        self._require_possible(config, cluster)
        apply_precision(model, config.precision, is_prebuilt=True)
        if config.init_from:
            freeze(model, config.init_from.freeze)
        own_hooks = plugins(config.hooks, Hook, "hooks")
        draws = _draws_since_compile.setdefault(compile_mark(model), DrawCounters.new(config.seed))
        helpers = None
        if isinstance(cluster, Lead) and not model.run_eagerly:
            helpers = Helpers(cluster, partial(reporter.note, warning=True))
        division = division_for(data, config, model, cluster.job if helpers else cluster)
        self._feed = feed = EpochFeed(data, division, self._arguments.steps_per_epoch, cluster.rank)

        config, traced = made_step(model, feed, draws, own_hooks, occasion, helpers)
        state = (
            FitState.of_trace(model, traced.trace) if traced else FitState.of_eager_model(model, data.layout)
        )
        if (init_from := config.init_from) and saved is None:
            cluster.from_chief(lambda: load_initial_weights(init_from, model, reporter))
        model.reset_metrics()
        self._open_scoring(config, draws, cluster, helpers)
        scoring_traces = [trace for own in self._scored.values() if (trace := own.scoring.trace)]
        variables = state.variables(scoring_traces, draws.variable)
        step = traced or EagerStep(state.optimizers, variables, data.signature(cluster), feed, cluster)
        if traced:
            feed.copy_ahead(traced.batches.signature)
        if default_rates := _default_rates(config.schedule, state.optimizers):
            step.steered = [inner for own in state.optimizers for inner in steered_optimizers(own)]
        occasion = occasion._replace(config=config)
        recorded = self._record(
            occasion, partial(self._recorder.record, occasion, state, variables, step, own_hooks)
        )
        return Job(
            config,
            Task(model),
            model.optimizer,
            variables,
            step,
            default_rates,
            recorded,
            partial(self._hooks, occasion, state, variables, step, own_hooks),
            RunState(Progress(epoch=self._arguments.initial_epoch)),
            xla_setting(config, bool(model.jit_compile)),
            facts=self._recorder.background.facts,
        )

    def _open_scoring(
        self, config: Config, draws: DrawCounters, cluster: Cluster, helpers: Helpers | None
    ) -> None:
        inputs, steps = self._inputs, self._arguments.validation_steps
        if inputs.valid is None:
            require_no_validation_settings(config, "validation_data or validation_split")
        else:
            self._scored["valid"] = ScoredInput(
                self._model, inputs.valid, steps, config, draws, cluster, inputs.own_evaluate, helpers
            )
        if inputs.test is not None:
            self._scored["test"] = ScoredInput(
                self._model, inputs.test, None, config, draws, cluster, None, helpers
            )
        elif config.tester:
            raise InputError("tester: it needs data.test.")

    def _callbacks(
        self, config: Config, state: FitState, variables: Variables, logs: MetricLogs, cluster: Cluster
    ) -> Callbacks:
        steps = self._arguments.steps_per_epoch or self._feed.data.length
        epochs = config.epochs or math.ceil((config.steps or 0) / self._feed.steps_per_epoch)
        params = {"verbose": self._arguments.verbose, "epochs": epochs, "steps": steps}
        rates = [inner.learning_rate for found in state.optimizers for inner in steered_optimizers(found)]
        events = Callbacks(self._given_callbacks, params, logs, variables, rates, cluster, config.run_dir)
        events.caller.around_users_code = self._generators.around_callback
        return events

    def _hooks(
        self,
        occasion: Occasion,
        state: FitState,
        variables: Variables,
        step: Stepper,
        own_hooks: list[Hook],
        run_state: RunState,
    ) -> list[Hook]:
        config, cluster = occasion.config, occasion.cluster
        logs = MetricLogs(self._model)
        self._events = events = self._callbacks(config, state, variables, logs, cluster)
        occasion.cleanup.enter_context(closing(events))
        if isinstance(step, SentStep):
            step.inbox.is_left_alone = not (events.caller.wants_train_batches or _acts_within_epochs(config))
        has_users_code = bool(own_hooks or self._dataset_hooks) or any(
            map(runs_users_code, self._given_callbacks)
        )
        self._generators.expect(has_users_code or self._model.run_eagerly, self._inputs.train.is_replayed)
        for split, scored in self._scored.items():
            scored.place = run_state.places.setdefault(split, {})
        validation = tester = None
        if valid := self._scored.get("valid"):
            valid.evaluator.caller = events.caller if events.caller.wants_test_batches else None
            validation = KerasValidation(
                valid.evaluator, valid.data.describe, self._arguments.validates_after, config, events
            )
        if test := self._scored.get("test"):
            tester = Tester(
                test.evaluator, None, config.tester.every if config.tester else None, Path(config.run_dir)
            )
        chosen = [
            Divergence(config.rollback) if config.rollback else None,
            NonFiniteWarning(),
            FinalWeights(variables),
            logs,
            events.batch_ends,
            RunningRows(config.log_every, logs),
            validation,
            Plateau(config.schedule, validation)
            if validation and config.schedule.name == "plateau"
            else None,
            Pruning(config.in_search, validation) if validation and config.in_search else None,
            events,
            KerasSummary(),
            tester,
            *own_hooks,
            self._dataset_hooks,
            self._generators,
            *watching_hooks(config, variables, cluster),
        ]
        return [hook for hook in chosen if hook is not None]

    def hand_back(self) -> None:
        """Leaves the script's objects as a finished fit does, also if an earlier attempt finished it."""
        assert self._events is not None
        if self._dataset_hooks and not self.has_begun:
            self._dataset_hooks.call_again()
        self._events.recall_if_never_started()
        self._feed.end_fit()
        if valid := self._scored.get("valid"):
            valid.end_fit()
        self._generators.put_back()
