"""One attempt at a run: claim the folder, assemble, train, and record how it ended."""

import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import keras

from hvdtrain.api.assembly import Assembly
from hvdtrain.build import make_plugins, precision
from hvdtrain.checkpoint.manifest import Checkpoint
from hvdtrain.checkpoint.store import Store
from hvdtrain.checkpoint.writer import Writer
from hvdtrain.cluster.cluster import Cluster
from hvdtrain.cluster.failure import Failure
from hvdtrain.cluster.startup import idle_tasks
from hvdtrain.config.settings import Config
from hvdtrain.engine.loop import Run
from hvdtrain.engine.naming import model_summary
from hvdtrain.engine.state import weights_sha256
from hvdtrain.errors import RunError
from hvdtrain.hooks.saving import Saving
from hvdtrain.hooks.stopping import StopConditions
from hvdtrain.report.console import Console
from hvdtrain.report.fan_out import FanOut
from hvdtrain.report.metrics_file import MetricsFile
from hvdtrain.report.notifier import Notifier
from hvdtrain.report.tensorboard import TensorBoard
from hvdtrain.runs.folder import RunFolder
from hvdtrain.runs.ownership import FolderOwner
from hvdtrain.runs.reporter import Reporter, RunInfo
from hvdtrain.runs.timing import bottleneck, mean_split
from hvdtrain.system.files import write_json


class Attempt:
    model: keras.Model

    def __init__(self, config: Config, cluster: Cluster, started: float) -> None:
        self._config, self._cluster, self._started = config, cluster, started
        self._folder = RunFolder(Path(config.run_dir))
        self._claim, self._store = FolderOwner(self._folder), Store(self._folder.checkpoints)
        self._is_chief = cluster.rank == 0
        self._reporter = FanOut(
            [Console(self._folder.path / "train.log", config.verbosity)] * self._is_chief, []
        )
        self._checkpoint: Checkpoint | None = None
        self._writer: Writer | None = None
        self._run: Run | None = None  # Set once the folder records this attempt.
        self._earlier_seconds = 0.0

    def _warn(self, text: str) -> None:
        self._reporter.note(text, warning=True)

    def _open_folder(self) -> None:
        config = self._config
        self._reporter.optional += [TensorBoard()] * config.tensorboard + make_plugins(
            config.reporters, Reporter, "reporters"
        )
        self._reporter.optional += [Notifier(config.notify, self._warn)] if config.notify else []
        self._claim.take()
        self._checkpoint = self._store.newest(self._warn)
        if self._checkpoint is None and self._folder.rows():
            self._warn(f"{self._folder.path} has no checkpoint, so the run starts again from step 0.")
        if idle_tasks():
            self._warn(
                f"This job has {idle_tasks() + 1} tasks, but only one trains. Start with srun --mpi=pmix or "
                "mpirun."
            )

    def _seconds(self) -> float:
        return self._earlier_seconds + time.monotonic() - self._started

    def _begin(self, parts: Assembly, cleanup: ExitStack) -> None:
        run, cluster, done = parts.run, self._cluster, threading.Event()
        cleanup.callback(done.set)
        self._earlier_seconds = parts.saved["seconds"] if parts.saved else 0
        run.hooks.append(
            StopConditions(
                self._folder.stop_file,
                self._started,
                lambda: self._writer.longest_save if self._writer else 0,
                done,
            )
        )
        if self._is_chief:
            self._store.tidy(run.progress.step)
            self._writer = Writer(self._store, self._config.checkpoint, self._claim.lock.verify, self._warn)
            cleanup.callback(self._writer.close)
            run.hooks.append(
                Saving(
                    parts.state, self._writer, lambda run: parts.describe(run) | {"seconds": self._seconds()}
                )
            )
            facts: dict[str, Any] = {
                "step": run.progress.step,
                "total_steps": run.total_steps,
                "world_size": cluster.size,
            }
            facts |= {
                "backend": self._backend(),
                "hosts": sorted(set(cluster.hosts)),
                "threads": cluster.threads,
            }
            self._claim.record_attempt(self._config.plain(), facts | {"xla": run.step.gradients.xla})
            self._reporter.essential.insert(0, MetricsFile())
            epochs = run.progress.epoch + -(
                -(run.total_steps - run.progress.step + run.progress.epoch_step) // run.order.steps_per_epoch
            )
            place = (self._folder.path, self._config.plain(), run.progress.step, run.total_steps, epochs)
            self._reporter.start(RunInfo(*place, cluster.size, self._backend(), model_summary(run.model)))
        self._run = run

    def _backend(self) -> str:
        name = self._cluster.backend.name
        return "mpi" if name == "single" and self._config.backend == "mpi" else name

    def _result(self, run: Run, status: str) -> dict[str, Any]:
        return {
            "status": status,
            "step": run.progress.step,
            "epoch": run.progress.epoch_number,
            "world_size": self._cluster.size,
            "backend": self._backend(),
            "metrics": {key: value for key, value in run.metrics.items() if not key.endswith("_samples")},
            "valid_samples": run.metrics.get("valid_samples", 0),
            "samples_per_second": None,
            "weights_sha256": None,
            "best": run.best,
            "skipped": run.progress.skipped,
            "seconds": round(self._seconds(), 3),
        }

    def _conclude(self, run: Run, ranks: list[dict[str, float]], samples: int) -> dict[str, Any]:
        assert self._writer is not None
        self._writer.wait()
        split = mean_split(ranks)
        result = self._result(run, "finished" if run.is_finished else "interrupted")
        result |= {
            "reason": run.finished_because if run.is_finished else run.stopped_because,
            "weights_sha256": weights_sha256(run.model),
            "conclusion": run.task.conclusion(run.metrics) if run.is_finished else None,
        }
        if samples:
            speed = samples / (sum(split.values()) - split["evaluation"])
            result |= {
                "samples_per_second": speed,
                "time_split": split,
                "bottleneck": bottleneck(ranks, self._cluster.hosts),
            }
        write_json(self._folder.result_file, result)
        self._folder.stop_file.unlink(missing_ok=True)
        self._run = None
        self._writer.close()
        self._reporter.finish(result)
        return result

    def record_failure(self, failure: Failure) -> None:
        """May run on the watchdog's thread, and on rank 1 if rank 0 is lost."""
        run, self._run = self._run, None
        is_deputy = self._cluster.rank == 1 and failure.rank == 0 and not self._folder.result()
        if run is not None and (is_deputy or self._claim.lock.is_held()):
            result = self._result(run, "failed") | {"error": str(failure), "failure": failure.kind}
            with suppress(OSError):
                write_json(self._folder.result_file, result | {"rank": failure.rank, "host": failure.host})
            with suppress(RunError):
                if self._writer:
                    self._writer.wait()
            self._reporter.finish(result)
        self._claim.release()

    def _earlier_result(self, run: Run) -> dict[str, Any] | None:
        result = self._folder.result() or {}
        if not (
            run.is_finished and (result.get("status"), result.get("step")) == ("finished", run.progress.step)
        ):
            return None
        length = "epochs" if self._config.epochs else "steps"
        advice = (
            f" ({run.finished_because})."
            if run.finished_because
            else f". Raise `{length}` to train it further."
        )
        self._reporter.note(
            f"{self._folder.path} has already finished, at step {run.progress.step:,}{advice}"
        )
        return result

    def train(self) -> dict[str, Any]:
        cluster = self._cluster
        with ExitStack() as cleanup, precision(self._config.precision):
            try:
                cluster.from_chief(self._open_folder)
                parts = Assembly(self._config, cluster, self._reporter, self._checkpoint, cleanup)
                self.model = parts.run.model
                if (result := cluster.from_chief(lambda: self._earlier_result(parts.run))) is None:
                    self._begin(parts, cleanup)
                    parts.run.train(parts.batches)
                    timings = parts.steady_state.measure(parts.run)
                    result = cluster.from_chief(lambda: self._conclude(parts.run, *timings))
            except BaseException as error:
                if cluster.watchdog and self._run:  # The other ranks may be waiting for this one.
                    cluster.watchdog.fail(Failure.of(error, cluster.rank))
                self.record_failure(Failure.of(error, cluster.rank))
                raise
        self._claim.release()
        return result
