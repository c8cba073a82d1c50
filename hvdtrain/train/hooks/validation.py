"""Validation, the best step, and ending early."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from hvdtrain.config.settings import BestConfig, Config, EarlyStoppingConfig
from hvdtrain.errors import InputError, did_you_mean
from hvdtrain.runs.checkpoints.manifest import BEFORE_CLOSING
from hvdtrain.runs.directions import SIGNS, direction_by_name
from hvdtrain.runs.report.waits import is_heard, told_if_long
from hvdtrain.train.hook import Hook
from hvdtrain.train.run import Run
from hvdtrain.train.scoring.evaluation import Evaluator, flat_scores


def count_waiting(state: dict[str, Any], score: float, margin: float) -> None:
    """Counts in `state` the validations since the score last fell by more than `margin`."""
    if math.isfinite(score) and (state["to_beat"] is None or score < state["to_beat"] - margin):
        state.update(to_beat=score, waited=0)
    else:
        state["waited"] += 1


class Validation(Hook):
    """Validates, tracks the best step, and ends the run early if `stopping` says so.

    A run that ends between two validations gets a closing one, which counts only while the run stays ended.

    `describe_data` runs on rank 0. `around` is given the evaluation to run, and returns its scores.
    """

    def __init__(
        self,
        evaluator: Evaluator,
        describe_data: Callable[[], str],
        every: int | None,
        best: BestConfig,
        stopping: EarlyStoppingConfig | None,
        around: Callable[[Evaluator], dict[str, Any]] | None = None,
    ) -> None:
        self._evaluator = evaluator
        self._describe_data = describe_data
        self._around = around
        self._every = every
        self._stopping = stopping
        score = best.metric.removeprefix("valid_")
        self._metric = f"valid_{score}"
        self._require_score(best.metric)
        self._direction: str | None = best.mode
        if best.mode == "auto":
            self._direction = evaluator.direction_of(score) or direction_by_name(score)

    def _require_score(self, metric: str) -> None:
        known = [f"valid_{name}" for name in self._evaluator.score_names()]
        if self._metric not in known:
            hint = did_you_mean(self._metric, known) or f" There are: {', '.join(known)}."
            raise InputError(f'best.metric: nothing is called "{metric}".{hint}')

    def require_direction(self) -> str:
        if self._direction is None:
            raise InputError(
                f"best.mode: is a lower or a higher {self._metric} better? Set it to min or max."
            )
        return self._direction

    @property
    def _sign(self) -> int:
        return SIGNS[self.require_direction()]

    def prepare(self, run: Run, scores_changed: bool) -> None:
        """Undoes the closing validation of a lengthened run, and forgets scores that no longer compare.

        Call it once the hook's state is restored, and before the run decides whether it has work left.
        """
        state = self.state
        metric, sign = state.get("watching", (None, None))
        if self._direction is None and metric == self._metric:
            self._direction = "min" if sign == SIGNS["min"] else "max"
            text = f"best.mode: {metric} does not say which way is better, so it stays {self._direction}."
            run.reporter.note(f"{text} Set it to min or max.", warning=True)
        if BEFORE_CLOSING in state and run.progress.step < run.total_steps:
            before = state.pop(BEFORE_CLOSING)
            state.update(waited=before["waited"], to_beat=before["to_beat"])
            run.best = before["best"]
            run.finished_because = before["finished_because"]
        data = run.cluster.from_chief(self._describe_data)
        if state.get("data", data) != data:
            run.reporter.note(f"Going on with other data.valid: {state['data']} -> {data}.", warning=True)
            scores_changed = True
        if scores_changed and run.validated_step:
            self._forget_scores(run)
        if scores_changed or [metric, sign] != [self._metric, self._sign]:
            self._start_again(run)
        state["data"] = data
        run.best_mode = self.require_direction()

    @staticmethod
    def _forget_scores(run: Run) -> None:
        run.metrics = {key: value for key, value in run.metrics.items() if not key.startswith("valid_")}
        run.validated_step = 0
        run.finished_because = None
        run.must_save = run.is_finished  # It still has the closing validation to do again.

    def _start_again(self, run: Run) -> None:
        if run.best and (run.must_save or not run.is_finished):
            text = "Earlier validations do not compare with those to come, so `best` starts again."
            run.reporter.note(f"{text} It was step {run.best['step']:,}.", warning=True)
        self.state.clear()
        self.state.update(watching=[self._metric, self._sign], waited=0, to_beat=None)
        run.best = None

    def start(self, run: Run) -> None:
        extreme = "lowest" if self._direction == "min" else "highest"
        run.reporter.note(
            f"The best step is the one with the {extreme} {self._metric}. The setting `best` changes that."
        )

    def is_due(self, run: Run) -> bool:
        return run.progress.step % self._every == 0 if self._every else run.progress.epoch_ended

    def after_step(self, run: Run) -> None:
        if self.is_due(run) or run.is_finished:
            self._validate(run)

    def at_end(self, run: Run) -> None:
        if run.validated_step != run.progress.step:
            self._validate(run)

    def _validate(self, run: Run) -> None:
        run.step.clock.charge("other")
        with told_if_long("Validating", is_heard(run.config, run.cluster)):
            found = flat_scores(self._around(self._evaluator) if self._around else self._evaluator())
        # All ranks take rank 0's values, so that no rounding can make them decide differently.
        scores = run.cluster.broadcast({f"valid_{name}": value for name, value in found.items()})
        run.step.clock.charge("evaluation")
        run.validated_step = run.progress.step
        run.metrics |= scores
        run.log(scores)
        if not self.is_due(run):
            self.state[BEFORE_CLOSING] = {
                "waited": self.state["waited"],
                "to_beat": self.state["to_beat"],
                "best": run.best,
                "finished_because": run.finished_because,
            }
        self._judge(run, scores)

    def _judge(self, run: Run, scores: dict[str, float]) -> None:
        state, stopping, value = self.state, self._stopping, scores[self._metric]
        score = self._sign * value
        if math.isfinite(score) and (run.best is None or score < self._sign * run.best["value"]):
            run.best = {"step": run.progress.step, "metric": self._metric, "value": value}
        count_waiting(state, score, stopping.min_delta if stopping else 0)
        if stopping and stopping.target is not None and score <= self._sign * stopping.target:
            run.finish(f"{self._metric} reached the target {stopping.target:g}")
        elif stopping and stopping.patience and state["waited"] >= stopping.patience:
            run.finish(f"{self._metric} stopped improving")


def prepare_validation(hooks: Sequence[Hook], run: Run, scores_changed: bool) -> None:
    for hook in hooks:
        if isinstance(hook, Validation):
            hook.prepare(run, scores_changed)


def require_no_validation_settings(config: Config, remedy: str) -> None:
    if config.in_search:
        raise InputError(f"A search compares its trials by {config.best.metric}, so it needs {remedy}.")
    if config.early_stopping or config.validation.every:
        raise InputError(f"early_stopping and validation.every need {remedy}.")
    if config.schedule.name == "plateau":
        raise InputError(f"schedule: a plateau is one of the validation's scores, so it needs {remedy}.")
