"""The run folder's side of one start of a run: take the folder, record the start, and record the end."""

import dataclasses
import math
import os
import secrets
import shutil
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from hvdtrain.cluster import lifeline
from hvdtrain.cluster.cluster import Cluster
from hvdtrain.cluster.devices import describe_device, require_granted_gpus
from hvdtrain.cluster.failure import Failure
from hvdtrain.cluster.granted_gpus import cudnn_warning
from hvdtrain.cluster.startup import idle_tasks
from hvdtrain.config.settings import Config, RollbackConfig
from hvdtrain.config.units import counted
from hvdtrain.errors import RunError
from hvdtrain.kernels.installing import instruction_set
from hvdtrain.kernels.library import are_missing, library
from hvdtrain.runs.checkpoints.checkpoint import Checkpoint
from hvdtrain.runs.checkpoints.manifest import Manifest
from hvdtrain.runs.checkpoints.mirror import MIRROR_KEY, clear_mirror, home_of, mirrors_of
from hvdtrain.runs.checkpoints.recovery import recover
from hvdtrain.runs.checkpoints.store import Store
from hvdtrain.runs.checkpoints.variables import Variables, weights_sha256
from hvdtrain.runs.checkpoints.writer import Contents, Writer
from hvdtrain.runs.folder import RunFolder
from hvdtrain.runs.ownership.folders import FolderOwner
from hvdtrain.runs.ownership.names import backup_name
from hvdtrain.runs.report.console import Console
from hvdtrain.runs.report.fan_out import FanOut
from hvdtrain.runs.report.metrics_file import MetricsFile
from hvdtrain.runs.report.notifier import Notifier
from hvdtrain.runs.report.tensorboard import TensorBoard
from hvdtrain.runs.reporter import Reporter, RunInfo
from hvdtrain.runs.result import Ending, Result
from hvdtrain.runs.rollbacks import Rollback, add_rollback, read_rollbacks
from hvdtrain.runs.timing import Seconds, bottleneck, mean_split
from hvdtrain.train.hook import Hook
from hvdtrain.train.hooks.history import SteadyState
from hvdtrain.train.hooks.mirroring import Mirroring
from hvdtrain.train.hooks.saving import Saving
from hvdtrain.train.hooks.stopping import StopConditions
from hvdtrain.train.loop import DivergedError
from hvdtrain.train.model_summary import count_of, model_summary
from hvdtrain.train.plugins import plugins
from hvdtrain.train.resuming.definition import Recorded
from hvdtrain.train.resuming.resume import Saved, manifest_of
from hvdtrain.train.run import Run

_LARGE_MODEL = 1 << 20  # This counts weights, not bytes.


def _require_granted_gpus(cluster: Cluster, allow_cpu: bool) -> None:
    cluster.from_all(lambda: require_granted_gpus(allow_cpu))


def _clear_mirror(cluster: Cluster, home: str, name: str) -> None:
    """Clears this attempt's mirror on each host, and returns once all hosts have done so."""
    if cluster.local_rank == 0 and (mirror := mirrors_of(home).get(name)):
        clear_mirror(mirror)
    cluster.sum(0)


class Attempt:
    """Keeps the run folder's records of one start of a run.

    Every rank calls the same methods, and rank 0 alone writes. Used as a context manager, it records an
    error as a failure.
    """

    def __init__(self, config: Config, cluster: Cluster, started: float, shows_model: bool) -> None:
        self._config = config
        self._cluster = cluster
        self._started = started
        self._folder = RunFolder(Path(config.run_dir))
        self._owner = FolderOwner(self._folder)
        self._store = Store(self._folder.checkpoints)
        self._writer = Writer(self._store, config.checkpoint, self._owner.lock.verify, self._warn)
        self._steady_state = SteadyState()
        self._checkpoint: Checkpoint | None = None
        self._saving: Saving | None = None
        self._mirroring: Mirroring | None = None
        self._earlier_seconds = 0.0
        self._recovered_step: int | None = None
        self._mirror_name = ""  # Under `launch`, it ties the steps in memory to this attempt.
        self._run: Run | None = None  # Set while the folder records this attempt as under way.
        self.reporter = FanOut([], [])
        if cluster.rank == 0:
            self.reporter.essential.append(Console(self._folder.log_file, config.verbosity, shows_model))

    def __enter__(self) -> Self:
        lifeline.limit_silence(self._config.watchdog.timeout or math.inf)
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        if error is not None:
            failure = Failure.of(error, self._cluster.rank)
            if self._cluster.watchdog and self._cluster.is_waited_for and self._run:
                self._cluster.watchdog.fail(failure)
            self.record_failure(failure)
        self._writer.close()
        self._owner.release()
        lifeline.limit_silence(None)

    def _warn(self, text: str) -> None:
        self.reporter.note(text, warning=True)

    def _seconds(self) -> float:
        """Returns the seconds that all attempts have taken together."""
        return self._earlier_seconds + time.monotonic() - self._started

    def _backend(self) -> str:
        name = self._cluster.job.backend.name
        return "mpi" if name == "single" and self._config.backend == "mpi" else name

    # Before training

    def open_folder(self) -> Saved | None:
        """Takes the run folder, and returns the checkpoint to resume from, or None."""
        cluster = self._cluster
        cluster.on_all_ranks(_require_granted_gpus, cluster, self._config.allow_cpu)
        self._cluster.from_chief(self._take_on_rank_0)
        self._recovered_step = cluster.on_all_ranks(
            recover, cluster, str(self._folder.path), verify_lock=self._owner.lock.verify
        )
        content = self._cluster.from_chief(self._find_on_rank_0)
        if content is None:
            return None
        manifest = Manifest.model_validate(content)
        self._earlier_seconds = manifest.seconds
        return Saved(manifest, self._checkpoint)

    def _take_on_rank_0(self) -> None:
        config = self._config
        if config.tensorboard:
            self.reporter.optional.append(TensorBoard())
        self.reporter.optional += plugins(config.reporters, Reporter, "reporters")
        if config.notify:
            self.reporter.optional.append(Notifier(config.notify, self._warn))
        self._owner.take(config.plain(), self._warn)

    def _find_on_rank_0(self) -> dict[str, Any] | None:
        self._checkpoint = self._store.newest(self._warn)
        if self._checkpoint is None and self._folder.has_rows():
            self._warn(f"{self._folder.path} has no checkpoint, so the run starts again from step 0.")
        if idle_tasks():
            self._warn(
                f"This job has {idle_tasks() + 1} tasks, but only one trains. Start with srun --mpi=pmix or "
                "mpirun."
            )
        return self._checkpoint.manifest.model_dump() if self._checkpoint else None

    def result_if_already_finished(self, run: Run) -> dict[str, Any] | None:
        return self._cluster.from_chief(lambda: self._earlier_result(run))

    def _earlier_result(self, run: Run) -> dict[str, Any] | None:
        result = self._folder.last_result()
        if not (result and run.is_finished) or run.must_save:
            return None
        if (result.status, result.step) != ("finished", run.progress.step):
            return None
        text = f"{self._folder.path} has already finished, at step {run.progress.step:,}"
        if run.finished_because:
            self.reporter.note(f"{text} ({run.finished_because}).")
        elif self._folder.first_fit.fits()[-1] != self._folder:  # A script's later fit builds on it.
            self.reporter.note(f"{text}.")
        else:
            length = "epochs" if self._config.epochs else "steps"
            self.reporter.note(f"{text}. Raise `{length}` to train it further.")
        return result.to_json()

    def begin(self, run: Run, facts: Mapping[str, Any]) -> None:
        """Records the start of this attempt.

        This is the first write to the run's records, so an earlier refusal leaves them as they were.
        """
        if lifeline.keeps_steps():
            self._mirror_name = self._cluster.broadcast(secrets.token_hex(8))
            facts = {**facts, MIRROR_KEY: self._mirror_name}
        if self._cluster.rank == 0:
            self._keep_result_without_checkpoint()
            self._store.tidy(run.progress.step)
            self._writer.archive_earlier()
            self._record_start(run, facts)
            source = "checkpoint" if self._checkpoint else "start"
            if self._recovered_step == run.progress.step:
                source = "memory"
            lifeline.tell(began=run.progress.step, source=source, fit=self._folder.fit_number)
        self._run = run

    def _keep_result_without_checkpoint(self) -> None:
        """Backs up the result and metrics of a finished run that has no checkpoint left.

        Users delete a finished run's checkpoints to make room, and may then repeat its command.
        """
        folder = self._folder
        if self._checkpoint is None and (result := folder.last_result()) and result.status == "finished":
            files = filter(Path.is_file, (folder.result_file, folder.metrics_file))
            copies = [Path(shutil.copy(file, backup_name(file))).name for file in files]
            self._warn(f"What the finished run had recorded is kept as {' and '.join(copies)}.")

    def _record_start(self, run: Run, more_facts: Mapping[str, Any]) -> None:
        cluster, progress = self._cluster.job, run.progress
        settings = self._config.plain()
        total_steps = run.total_steps if run.order.knows_length or self._config.steps else 0
        facts = {
            "step": progress.step,
            "total_steps": total_steps,
            "world_size": cluster.size,
            "backend": self._backend(),
            "hosts": sorted(set(cluster.hosts)),
            "threads": cluster.threads,
            "micro_batch_size": run.step.feed.share.largest_piece,
            "xla": run.step.xla,
            "gradients": run.step.route,
            "kernels": instruction_set() if library() else None,
            **more_facts,
        }
        self._owner.record_attempt(settings, facts)
        self.reporter.essential.insert(0, MetricsFile())
        steps_from_epoch_start = run.total_steps - progress.step + progress.epoch_step
        info = RunInfo(
            run_dir=self._folder.path,
            config=settings,
            step=progress.step,
            total_steps=total_steps,
            total_epochs=progress.epoch + math.ceil(steps_from_epoch_start / run.order.steps_per_epoch),
            world_size=cluster.size,
            backend=self._backend(),
            model_summary=model_summary(run.model),
        )
        self.reporter.start(info)
        route = f"; gradients: {run.step.route}" if cluster.size > 1 else ""
        self.reporter.note(f"Device: {describe_device()}{route}")
        if warning := cudnn_warning():
            self.reporter.note(warning, warning=True)
        if are_missing() and count_of(run.model.weights) >= _LARGE_MODEL:
            self.reporter.note("This model would train faster after `hvdtrain install-kernels`.")

    def closing_hooks(
        self, variables: Variables, recorded: Recorded, hooks: list[Hook], cleanup: ExitStack
    ) -> list[Hook]:
        """Returns the hooks that end each step.

        They time the step, decide whether to stop, and save all that the other `hooks` did.
        """
        stopping = StopConditions(
            self._config.stop, self._folder.stop_file, self._started, lambda: self._writer.longest_save
        )
        cleanup.enter_context(closing(stopping))
        saved_hooks = list(hooks)

        def manifest(run: Run, permanent: bool) -> Manifest:
            run.settle()
            for hook in saved_hooks:
                hook.before_save()
            return manifest_of(recorded.definition, run.state, saved_hooks, self._seconds(), permanent)

        def contents(run: Run, permanent: bool) -> Contents:
            described = manifest(run, permanent)  # It comes first, since a hook may attach arrays.
            return Contents(variables.snapshot(), described, recorded.code)

        closing_hooks: list[Hook] = [self._steady_state, stopping]
        if self._cluster.rank == 0:
            self._saving = Saving(self._config.checkpoint, self._writer, contents)
        if token := lifeline.launch_token():
            place = token, self._mirror_name, self._folder, self._owner.lock
            self._mirroring = Mirroring(*place, variables, recorded, manifest, self._saving)
            closing_hooks.append(self._mirroring)
        if self._saving:
            closing_hooks.append(self._saving)
        return closing_hooks

    def steps_left_out(self) -> set[int]:
        def spans() -> list[list[int]]:
            return [[entry.first, entry.last] for entry in read_rollbacks(self._folder.path)]

        return {step for first, last in self._cluster.from_chief(spans) for step in range(first, last + 1)}

    # After training

    def roll_back(self, divergence: DivergedError, config: RollbackConfig) -> None:
        """Drops the checkpoints after one from before the divergence, and records the rollback.

        Raises RunError if the run cannot roll back. The record is written last: a run that is cut off
        before then diverges again at the same step.
        """
        self._clear_mirrors()
        if refusal := self._cluster.from_chief(lambda: self._roll_back_on_rank_0(divergence, config)):
            raise RunError(f"{divergence.cause}, at step {divergence.last}. {refusal}")
        self._run = None

    def _roll_back_on_rank_0(self, divergence: DivergedError, config: RollbackConfig) -> str | None:
        self._writer.wait()
        if len(read_rollbacks(self._folder.path)) >= config.most:
            return (
                f"The run has had its {counted(config.most, 'rollback')}. Lower the rate, or set clip_norm."
            )
        first = max(divergence.first - config.steps_before, 2)
        target = max((step for step in self._store.steps() if step < first), default=None)
        if target is None or divergence.first == 1:
            return f"No checkpoint is from before step {first}. Raise checkpoint.keep, or lower the rate."
        self._store.tidy(target)
        rollback = Rollback(time.time(), divergence.cause, first, divergence.last, target)
        add_rollback(self._folder.path, rollback)
        self._warn(f"Rolling back to step {target:,}: {rollback.as_incident().what}.")
        return None

    def _clear_mirrors(self) -> None:
        if self._mirror_name:
            home = self._cluster.from_chief(lambda: home_of(self._folder))
            self._cluster.on_all_ranks(_clear_mirror, self._cluster, home, self._mirror_name)

    def _result(self, run: Run, status: Ending) -> Result:
        return Result(
            status=status,
            step=run.progress.step,
            epoch=run.progress.epoch_number,
            world_size=self._cluster.job.size,
            backend=self._backend(),
            metrics={key: value for key, value in run.metrics.items() if not key.endswith("_samples")},
            valid_samples=run.metrics.get("valid_samples", 0),
            best=run.best,
            best_mode=run.best_mode if run.best else None,
            skipped=run.progress.skipped,
            seconds=round(self._seconds(), 3),
        )

    def finish(self, run: Run) -> dict[str, Any]:
        """Writes and returns the result of a run that finished or was stopped."""
        rank_seconds, samples = self._steady_state.measure(run)
        result = self._cluster.from_chief(lambda: self._finish_on_rank_0(run, rank_seconds, samples))
        self._clear_mirrors()
        return result

    def _finish_on_rank_0(self, run: Run, rank_seconds: list[Seconds], samples: int) -> dict[str, Any]:
        self._writer.wait()
        if run.is_finished:
            result = dataclasses.replace(
                self._result(run, "finished"),
                reason=run.finished_because,
                conclusion=run.task.conclusion(run.metrics),
            )
        else:
            result = dataclasses.replace(self._result(run, "interrupted"), reason=run.stopped_because)
        result = dataclasses.replace(result, weights_sha256=weights_sha256(run.model))
        if samples:
            result = self._with_speed(result, rank_seconds, samples, run)
        self._folder.write_result(result)
        self._owner.clear_stop_file()
        self._run = None
        self._writer.close()
        self.reporter.finish(result.to_json())
        return result.to_json()

    def _with_speed(self, result: Result, rank_seconds: list[Seconds], samples: int, run: Run) -> Result:
        split = mean_split(rank_seconds)
        keeping_seconds = self._mirroring.seconds if self._mirroring else 0
        advice = bottleneck(
            rank_seconds,
            self._cluster.job.hosts,
            slow_reading=run.step.feed.slow_reading,
            has_transform=self._config.data.transform is not None,
            saves_at_epoch_ends=self._config.checkpoint.every is None,
            mostly_keeps_steps=keeping_seconds > run.step.clock.seconds["checkpoint"] / 2,
            lacks_cores=self._cluster.job.local_size > (os.cpu_count() or math.inf),
            has_large_gradients=count_of(run.model.trainable_weights) >= _LARGE_MODEL,
            validates_once=run.progress.step <= (self._config.validation.every or run.order.steps_per_epoch),
        )
        if advice.startswith("Bottleneck: checkpoint") and self._saving and self._saving.mostly_held_bests:
            advice += " Most of that time went into keeping each new best, so first set validation.every."
        speed = samples / (sum(split.values()) - split["evaluation"])
        return dataclasses.replace(result, samples_per_second=speed, time_split=split, bottleneck=advice)

    def record_failure(self, failure: Failure) -> None:
        """Writes the failure as the run's result, and releases the folder.

        It may run on the watchdog's thread, and on rank 1 if rank 0 is lost.
        """
        run, self._run = self._run, None
        speaks_for_rank_0 = self._cluster.rank == 1 and failure.rank == 0 and not self._folder.result()
        if run is not None and (speaks_for_rank_0 or self._owner.lock.is_held()):
            result = dataclasses.replace(
                self._result(run, "failed"),
                error=str(failure),
                failure=failure.kind,
                rank=failure.rank,
                host=failure.host,
            )
            with suppress(OSError):
                self._folder.write_result(result)
            with suppress(RunError):
                self._writer.wait()
            self.reporter.finish(result.to_json())
        self._owner.release()
