"""Training rows of `metrics.jsonl`, and the summary of each epoch."""

import resource
import sys
from typing import Any

import numpy as np

from hvdtrain.engine.hook import Hook
from hvdtrain.engine.loop import Run
from hvdtrain.runs.progress import Tally
from hvdtrain.runs.timing import PARTS, busy_seconds


def peak_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class _Interval(Hook):
    """Losses and time since the last report. The sums are saved, so a resumed run reports the same values."""

    def start(self, run: Run) -> None:
        self._tally = Tally(self.state.setdefault("sums", {}))
        self._restart_clock(run)

    def _restart_clock(self, run: Run) -> None:
        self._mark = dict(run.step.clock.seconds), run.progress.step, run.progress.samples

    def _is_due(self, run: Run) -> bool:
        raise NotImplementedError

    def _report(self, run: Run, values: dict[str, Any], seconds: dict[str, float]) -> None:
        raise NotImplementedError

    def _flush(self, run: Run) -> None:
        own = run.step.clock.since(self._mark[0])
        seconds = dict(
            zip(PARTS, (run.cluster.sum(list(own.values())) / run.cluster.size).tolist(), strict=True)
        )
        training = sum(seconds.values()) - seconds["evaluation"]
        values = {"lr": run.outcome.rate, "train_loss": None}
        values |= {f"train_{name}": mean for name, mean in self._tally.means().items()}
        values |= {"samples_per_second": (run.progress.samples - self._mark[2]) / training}
        self._report(run, values | {f"{part}_seconds": round(seconds[part], 6) for part in PARTS}, own)
        self._tally.pairs.clear()
        self._restart_clock(run)

    def after_step(self, run: Run) -> None:
        for name, pair in run.outcome.pairs.items() if run.outcome.applied else ():
            self._tally.add(name, *pair)
        if self._is_due(run):
            self._flush(run)

    def at_end(self, run: Run) -> None:
        if run.progress.step > self._mark[1]:
            self._flush(run)


class TrainingRows(_Interval):
    def _is_due(self, run: Run) -> bool:
        return run.progress.step % run.config.log_every == 0 or run.is_finished

    def _report(self, run: Run, values: dict[str, Any], seconds: dict[str, float]) -> None:
        cluster, progress = run.cluster, run.progress
        # The rank rides in the low digits of the microseconds, so one maximum names the slowest.
        ranked = np.round(busy_seconds(seconds) * 1e6) * cluster.size + cluster.rank
        slowest, memory = cluster.max([ranked, peak_memory()]).astype(np.int64).tolist()
        run.metrics |= {
            key: value for key, value in values.items() if key == "lr" or key.startswith("train_")
        }
        if run.step.loss_scale.is_dynamic:
            values["loss_scale"] = run.step.loss_scale.value
        run.log(
            values
            | {"grad_norm": run.outcome.gradient_norm, "samples": progress.samples, "tokens": progress.tokens}
            | {
                "skipped": progress.skipped,
                "peak_memory_bytes": memory,
                "slowest_rank": slowest % cluster.size,
            }
            | {"slowest_host": cluster.hosts[slowest % cluster.size]}
        )


class EpochSummary(_Interval):
    def _is_due(self, run: Run) -> bool:
        return run.progress.epoch_ended

    def _report(self, run: Run, values: dict[str, Any], seconds: dict[str, float]) -> None:
        scores = {key: value for key, value in run.metrics.items() if key.startswith("valid_")}
        is_fresh = run.validated_step > self._mark[1]
        position = {"step": run.progress.step, "epoch": run.progress.epoch_number}
        run.reporter.epoch(position | values | (scores if is_fresh else {}))


class SteadyState(Hook):
    """The time split and the speed of this attempt, without its first step, which compiles."""

    def start(self, run: Run) -> None:
        self._first_step = run.progress.step + 1
        self._mark: tuple[dict[str, float], int] = ({}, run.progress.samples)
        self._first = self._mark

    def after_step(self, run: Run) -> None:
        if run.progress.step == self._first_step:
            self._first = (dict(run.step.clock.seconds), run.progress.samples)
        else:
            self._mark = self._first

    def measure(self, run: Run) -> tuple[list[dict[str, float]], int]:
        """Every rank's seconds, and the samples that were trained on in them."""
        return run.cluster.gather(run.step.clock.since(self._mark[0])), run.progress.samples - self._mark[1]
