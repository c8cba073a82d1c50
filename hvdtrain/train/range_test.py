"""Takes a few steps at a rising learning rate, and writes nothing. All ranks take part, as in a run."""

import math
from contextlib import ExitStack
from typing import Any

import keras

from hvdtrain.cluster.cluster import Cluster
from hvdtrain.config.schedule import ScheduleConfig
from hvdtrain.config.settings import Config, Named
from hvdtrain.errors import InputError
from hvdtrain.runs.rate_curve import RateCurve
from hvdtrain.runs.reporter import Reporter
from hvdtrain.train.hook import Hook
from hvdtrain.train.job import FrontEnd, Occasion
from hvdtrain.train.lifecycle import learning_rates, ready_to_run, start_feed
from hvdtrain.train.loop import train_until_end
from hvdtrain.train.optimizers import rated_optimizers
from hvdtrain.train.run import Run
from hvdtrain.upstream.keras_internals import make_rate_plain


class _Recording(Hook):
    def __init__(self, curve: RateCurve) -> None:
        self._curve = curve

    def after_step(self, run: Run) -> None:
        total, weight = run.outcome.pairs.get("loss", (math.nan, 0))
        loss = total / weight if weight else run.step.logs.get("loss")
        if loss is None:
            raise InputError("find-rate: the model's train_step gives no loss. Return one under that name.")
        self._curve.losses.append(run.cluster.broadcast(float(loss)))
        if self._curve.has_diverged:
            run.finish("the loss has diverged")


def _for_the_test(config: Config, rates: list[float]) -> Config:
    """Returns the config with `rates` as its schedule, and without anything else that sets the rate."""
    optimizer: dict[str, Any] = dict(config.optimizer)
    optimizer.pop("learning_rate", None)
    if isinstance(optimizer["name"], keras.Optimizer):
        for inner in rated_optimizers(optimizer["name"]):
            make_rate_plain(inner)
    schedule = ScheduleConfig(name="piecewise", values=rates, boundaries=list(range(1, len(rates))))
    changes = {"optimizer": Named(**optimizer), "schedule": schedule, "steps": len(rates), "epochs": None}
    return config.model_copy(update=changes | {"callbacks": [], "rollback": None})


def range_test(config: Config, front_end: FrontEnd, cluster: Cluster, rates: list[float]) -> RateCurve:
    """Takes one step at each rate until the loss diverges, and returns the losses.

    The job's hooks and callbacks are left out, since they would save, validate or change the rate.
    """
    curve, reporter = RateCurve(rates), Reporter()
    with ExitStack() as cleanup:
        job = front_end(Occasion(_for_the_test(config, rates), cluster, reporter, None, cleanup))
        start_feed(job.step.feed, job.first_state, cleanup)
        run = ready_to_run(job, job.first_state, cluster, reporter)
        train_until_end(run, [_Recording(curve)], learning_rates(job, run), max_skipped=len(rates))
    return curve
