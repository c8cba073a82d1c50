"""A run from top to bottom: build, resume, loop, finish."""

import time
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from hvdtrain.cluster.cluster import Cluster
from hvdtrain.cluster.horovod_transport import allow_timeline
from hvdtrain.cluster.startup import connect
from hvdtrain.cluster.stop_request import catch_signals, clear_stop
from hvdtrain.config.loading import load_config
from hvdtrain.config.settings import Config


class Trainer:
    """Trains `model`: a Keras model, a Task, or a function that returns either.

    `data` is a config's `data` section, or just the training data. The settings are a config's other keys.
    """

    _shows_model = True

    def __init__(self, model: Any, data: Any = None, **settings: Any) -> None:
        is_section = isinstance(data, Mapping) and ("train" in data or "x" not in data)
        self._config = Config.parse(
            {"model": model, "data": data if is_section else {"train": data}, **settings}
        )
        self._started: float | None = None
        self.model: Any = None  # The trained Keras model, once `train` has returned.

    @classmethod
    def from_config(cls, path: str | Path, overrides: Mapping[str, Any] | None = None) -> Self:
        """From a YAML file, with overrides under dotted keys."""
        return cls.of(load_config(path, overrides))

    @classmethod
    def of(cls, config: Config, started: float | None = None) -> Self:
        """For the command line. `started` is the time.monotonic() from which `stop.after` counts."""
        trainer = cls(**dict(config) | {"data": dict(config.data)})
        trainer._started = started
        return trainer

    def train(self) -> dict[str, Any]:
        """Train or resume, until the run finishes or is stopped. Returns the content of `result.json`."""
        config = self._config
        started = self._started or time.monotonic()
        with ExitStack() as cleanup:
            cleanup.callback(self._forget_stop)
            cleanup.callback(catch_signals(config.stop.signals))
            if config.profile:
                allow_timeline()
            cluster = connect(config.backend, config.thread_count)
            while True:
                with ExitStack() as own_cleanup:
                    if (result := self._train_on(cluster, started, own_cleanup)) is not None:
                        return result

    def _forget_stop(self) -> None:
        clear_stop()

    def _wiring(self) -> Any:
        """What makes the run's parts: the functions of `build`, or those of `fit` under the same names."""
        from hvdtrain.tasks import build

        return build

    def _train_on(self, cluster: Cluster, started: float, cleanup: ExitStack) -> dict[str, Any] | None:
        """None after a rollback, from which the run resumes like any other."""
        # These import TensorFlow, which `connect` had to set up first.
        from hvdtrain.train.attempt import Attempt
        from hvdtrain.train.hook import Hook
        from hvdtrain.train.hooks.validation import prepare_validation
        from hvdtrain.train.loop import DivergedError, train_until_end
        from hvdtrain.train.plugins import plugins
        from hvdtrain.train.resuming import resume

        config, build = self._config, self._wiring()
        attempt = Attempt(config, cluster, started, self._shows_model)
        with cluster.watched(config.watchdog, attempt.record_failure), build.scope(config), attempt:
            # Build. Only rank 0 opens the run folder; the others learn what they need from it.
            saved = attempt.open_folder()
            config = resume.with_earlier_pass_size(config, saved)
            assets = resume.assets(saved, config.init_from, cluster)
            schema = resume.schema(saved, config.init_from, cluster)
            parts = build.parts(config, cluster, attempt.reporter, assets, saved is None, schema)
            if config.micro_batch_size == "auto":
                config, parts = build.fitted_to_memory(config, parts, cluster, attempt.reporter)
            own_hooks = plugins(config.hooks, Hook, "hooks")
            self.model = parts.task.model

            # Resume, if there is a checkpoint.
            recorded = build.record(config, parts, own_hooks, cluster)
            state, scores_changed = build.first_state(), False
            if saved:
                state, scores_changed = resume.restore(
                    saved, recorded.definition, parts.variables, config, cluster, attempt.reporter
                )
            parts.feed.take_over(state.progress, state.places)
            parts.feed.start(state.progress.epoch, state.progress.epoch_step)  # Reads while we trace.
            cleanup.callback(parts.feed.close)
            parts.variables.broadcast(cluster)
            run = build.run(config, parts, state, own_hooks, cluster, attempt.reporter)
            hooks = build.hooks(config, parts, own_hooks, cluster, cleanup)
            resume.restore_hooks(saved, hooks)
            prepare_validation(hooks, run, scores_changed)
            if earlier_result := attempt.result_if_already_finished(run):
                return earlier_result

            # Loop.
            rates = build.learning_rate(config, parts, run)
            attempt.begin(run)
            hooks += attempt.closing_hooks(parts.variables, recorded, hooks, cleanup)
            try:
                train_until_end(run, hooks, rates, config.max_skipped, attempt.steps_left_out())
            except DivergedError as divergence:
                if config.rollback is None:
                    raise
                attempt.roll_back(divergence, config.rollback)
                return None

            # Finish.
            return attempt.finish(run)
