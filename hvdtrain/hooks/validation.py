"""Validation, the best step, and ending early."""

import math
import re

from hvdtrain.config.settings import BestConfig, EarlyStoppingConfig
from hvdtrain.engine.evaluation import Evaluator
from hvdtrain.engine.hook import Hook
from hvdtrain.engine.run import Run
from hvdtrain.errors import InputError, did_you_mean

_HIGHER_IS_BETTER = re.compile(r"acc|auc|precision|recall|f1|f_?beta|iou|r2|correlation|similarity|true_")


class Validation(Hook):
    def __init__(
        self, evaluator: Evaluator, every: int | None, best: BestConfig, stopping: EarlyStoppingConfig | None
    ) -> None:
        self._evaluator = evaluator
        self._every = every
        self._stopping = stopping
        self._metric = "valid_" + best.metric.removeprefix("valid_")
        known = [f"valid_{name}" for name in evaluator.score_names()]
        if self._metric not in known:
            hint = did_you_mean(self._metric, known) or f" There are: {', '.join(known)}."
            raise InputError(f'best.metric: nothing is called "{best.metric}".{hint}')
        is_max = best.mode == "max" or (
            best.mode == "auto" and _HIGHER_IS_BETTER.search(self._metric.lower())
        )
        self._sign = -1 if is_max else 1

    def start(self, run: Run) -> None:
        if self.state.get("watching") != [self._metric, self._sign]:
            self.state.update(watching=[self._metric, self._sign], waited=0, to_beat=None)
            run.best = None

    def after_step(self, run: Run) -> None:
        is_due = run.progress.step % self._every == 0 if self._every else run.progress.epoch_ended
        if is_due or run.is_finished:
            self._validate(run)

    def at_end(self, run: Run) -> None:
        if run.validated_step != run.progress.step:
            self._validate(run)

    def _validate(self, run: Run) -> None:
        run.step.clock.charge("other")
        # Rank 0's values, so that no rounding can make the ranks decide differently.
        scores = run.cluster.broadcast({f"valid_{name}": value for name, value in self._evaluator().items()})
        run.step.clock.charge("evaluation")
        run.validated_step = run.progress.step
        run.metrics |= scores
        run.log(scores)
        self._judge(run, scores[self._metric])

    def _judge(self, run: Run, value: float) -> None:
        state, stopping = self.state, self._stopping
        score = self._sign * value  # Lower is better.
        if math.isfinite(score) and (run.best is None or score < self._sign * run.best["value"]):
            run.best = {"step": run.progress.step, "metric": self._metric, "value": value}
            run.must_save = True
        margin = stopping.min_delta if stopping else 0
        if math.isfinite(score) and (state["to_beat"] is None or score < state["to_beat"] - margin):
            state.update(to_beat=score, waited=0)
        else:
            state["waited"] += 1
        if stopping and stopping.target is not None and score <= self._sign * stopping.target:
            run.finish(f"{self._metric} reached the target {stopping.target:g}")
        elif stopping and stopping.patience and state["waited"] >= stopping.patience:
            run.finish(f"{self._metric} stopped improving")
