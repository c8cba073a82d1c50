"""Putting a run together, fresh or from a checkpoint. Nothing here writes to the run folder."""

from contextlib import ExitStack
from typing import Any

import tensorflow as tf

from hvdtrain.api.resume import model_json, restore_steering, steering
from hvdtrain.build import (
    build_task,
    make_optimizer,
    make_plugins,
    make_task,
    open_splits,
    require_batch_fits,
)
from hvdtrain.checkpoint.fine_tuning import freeze, is_keras_file, load_initial_weights
from hvdtrain.checkpoint.identity import (
    changes_order,
    describe_data,
    differences,
    identity_of,
    require_acceptable,
)
from hvdtrain.checkpoint.manifest import Checkpoint
from hvdtrain.checkpoint.store import find_checkpoint
from hvdtrain.cluster.cluster import Cluster
from hvdtrain.config.references import blamed_on
from hvdtrain.config.settings import Config
from hvdtrain.data.feeds import TrainFeed
from hvdtrain.data.from_files import describe
from hvdtrain.engine.evaluation import Evaluator
from hvdtrain.engine.hook import Hook
from hvdtrain.engine.loop import Run
from hvdtrain.engine.prediction import Predictor
from hvdtrain.engine.state import TrainState
from hvdtrain.engine.step import Step
from hvdtrain.engine.xla import xla_wins, xla_works
from hvdtrain.errors import InputError
from hvdtrain.hooks.drift import DriftCheck
from hvdtrain.hooks.history import EpochSummary, SteadyState, TrainingRows
from hvdtrain.hooks.profiling import Profiling
from hvdtrain.hooks.tester import Tester
from hvdtrain.hooks.validation import Validation
from hvdtrain.runs.progress import Progress
from hvdtrain.runs.reporter import Reporter

_NOTABLE_READ_FACTOR, _NOTABLE_BYTES = 2.0, 256 << 20


class Assembly:
    """`checkpoint` is rank 0's alone, since the others may not see the files; all get its manifest."""

    def __init__(
        self,
        config: Config,
        cluster: Cluster,
        reporter: Reporter,
        checkpoint: Checkpoint | None,
        cleanup: ExitStack,
    ) -> None:
        self._config, self._cluster, self._reporter, self._cleanup = config, cluster, reporter, cleanup
        self.saved = saved = cluster.broadcast(checkpoint and checkpoint.manifest)
        if config.deterministic and tf.config.get_visible_devices("GPU"):
            tf.config.experimental.enable_op_determinism()
        self.task = task = make_task(config)
        task.assets.update(saved["assets"] if saved else cluster.from_chief(self._inherited_assets))
        require_batch_fits(config, cluster.size)
        self.splits = open_splits(config, task, cluster)
        self.feed = self.splits.train_feed()
        build_task(task, self.feed.loader.fields)
        if config.init_from:
            freeze(task.model, config.init_from.freeze)
        optimizer = make_optimizer(config, task.model)
        self.state, default_rate = (
            TrainState(task.model, optimizer),
            float(str(optimizer.learning_rate.numpy())),
        )
        data = cluster.from_chief(lambda: describe_data(self.feed.loader.dataset))
        self._identity = identity_of(config, task.model, optimizer, {"train": data})
        changed = cluster.from_chief(lambda: self._load(checkpoint))
        progress = Progress(**saved["run"]["progress"]) if saved else Progress()
        # Reading starts now, so that it overlaps the tracing.
        self.batches = self.feed.batches(progress.epoch, 0 if changes_order(changed) else progress.epoch_step)
        cleanup.callback(self.batches.close)
        self.state.broadcast(cluster)
        own_hooks = make_plugins(config.hooks, Hook, "hooks")
        edits = [hook.gradients for hook in own_hooks if type(hook).gradients is not Hook.gradients]
        with blamed_on(
            f"A batch of {describe(self.feed.loader.fields)} does not pass through the model and loss"
        ):
            step = Step(task, optimizer, self.feed, cluster, config, edits)
            self.steady_state = SteadyState()
            hooks = self._hooks(own_hooks)
        self.run = Run(
            config, task, optimizer, cluster, self.feed.order, step, default_rate, reporter, progress, hooks
        )
        if saved:
            restore_steering(self.run, saved["run"], changes_order(changed))
        step.gradients.xla = self._choose_xla(step)
        self._fixed = {
            "assets": task.assets,
            "keras_model": model_json(task.model) if cluster.rank == 0 else None,
        }
        self._remark_on(self.feed)

    def _warn(self, text: str) -> None:
        self._reporter.note(text, warning=True)

    def _inherited_assets(self) -> dict[str, Any]:
        start = self._config.init_from
        if start is None or is_keras_file(start.path):
            return {}
        return find_checkpoint(start.path, start.checkpoint, lambda text: None).manifest["assets"]

    def _load(self, checkpoint: Checkpoint | None) -> dict[str, str]:
        """Give rank 0 its variables' values. Returns the changes of settings that the user accepted."""
        if checkpoint is None:
            if self._config.init_from:
                self._reporter.note(load_initial_weights(self._config.init_from, self.task.model, self._warn))
            return {}
        changed = differences(checkpoint.manifest["identity"], self._identity)
        require_acceptable(changed, self._config.accept_changes, self._config.run_dir)
        if changed:
            again = " The epoch under way starts again." * changes_order(changed)
            self._warn(f"Going on with changed settings: {'; '.join(changed.values())}.{again}")
        self.state.assign(checkpoint.values())
        return changed

    def _choose_xla(self, step: Step) -> bool:
        choice = self._config.xla
        if isinstance(choice, bool):
            return choice
        if self.saved:
            return self.saved["run"]["xla"]
        if choice == "auto":
            return step.gradients.xla and xla_works(step, self.feed.share.largest_piece, self._cluster)
        wins = xla_wins(step, self.feed.share.largest_piece, self._cluster)
        self._reporter.note(f"XLA {'won' if wins else 'did not win'} its trial; this run keeps that choice.")
        return wins

    def _evaluator(self, split: str) -> Evaluator | None:
        if (feed := self.splits.pass_feed(split, like=self.feed)) is None:
            return None
        evaluator = Evaluator(self.task, feed, self._cluster)
        self._cleanup.callback(evaluator.close)
        return evaluator

    def _hooks(self, own: list[Hook]) -> list[Hook]:
        config = self._config
        hooks: list[Hook] = [TrainingRows()]
        if validator := self._evaluator("valid"):
            hooks.append(Validation(validator, config))
        elif config.early_stopping or config.validation.every:
            raise InputError("early_stopping and validation.every need data.valid or data.valid_fraction.")
        hooks.append(EpochSummary())
        if (tester := self._evaluator("test")) or config.tester:
            wants_predictions = tester and config.tester and config.tester.predictions
            hooks.append(
                Tester(
                    tester,
                    Predictor(self.task, tester.feed, self._cluster)
                    if tester and wants_predictions
                    else None,
                )
            )
        hooks += own
        if config.watchdog.drift_every and self._cluster.size > 1:
            hooks.append(DriftCheck(self.state, config.watchdog.drift_every))
        return [*hooks, self.steady_state, *([Profiling(config.profile)] if config.profile else [])]

    def _remark_on(self, feed: TrainFeed) -> None:
        dataset = feed.loader.dataset
        if classes := self.splits.schema.get("classes"):
            self._reporter.note(
                f"{len(classes):,} classes, numbered from 0: "
                f"{', '.join(classes[:12])}{', ...' * (len(classes) > 12)}"
            )
        if feed.read_factor > _NOTABLE_READ_FACTOR and len(dataset) * dataset.sample_bytes > _NOTABLE_BYTES:
            self._warn(
                f"The files' chunks are large for a rank's share of data.window, so each is read about "
                f"{feed.read_factor:.0f} times per epoch. Raise data.window, or set data.cache."
            )
        if self._config.exact and self._cluster.threads != self._config.thread_count:
            self._warn(
                "exact: TensorFlow had started with another thread count, which changes the bits. Call "
                "hvdtrain.init(threads=1) first."
            )

    def describe(self, run: Run) -> dict[str, Any]:
        """A checkpoint's manifest."""
        return {
            "step": run.progress.step,
            "best_step": run.best and run.best["step"],
            "config": self._config.plain(),
            "identity": self._identity,
            "fields": self.feed.loader.fields,
            "data": self.splits.schema,
            "run": steering(run),
            **self._fixed,
        }
