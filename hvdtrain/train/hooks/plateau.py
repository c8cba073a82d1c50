"""The hook behind `schedule: {name: plateau}`."""

from hvdtrain.config.schedule import ScheduleConfig
from hvdtrain.train.hook import Hook
from hvdtrain.train.hooks.validation import Validation, count_waiting
from hvdtrain.train.run import Run

_USUAL_FACTOR, _USUAL_PATIENCE = 0.1, 10


class Plateau(Hook):
    """Cuts the rate when `best.metric` has not improved for some validations."""

    def __init__(self, schedule: ScheduleConfig, validation: Validation) -> None:
        self._factor = schedule.factor or _USUAL_FACTOR
        self._patience = schedule.patience or _USUAL_PATIENCE
        self._margin = schedule.min_delta or 0
        self._validation = validation

    def after_step(self, run: Run) -> None:
        validation, state = self._validation, self.state
        # A closing validation does not count, or a lengthened run would differ from an unbroken one.
        if not validation.is_due(run):
            return
        if state.get("watching") != validation.state["watching"]:
            state.update(watching=validation.state["watching"], to_beat=None, waited=0)
        metric, sign = state["watching"]
        count_waiting(state, sign * run.metrics[metric], self._margin)
        if state["waited"] >= self._patience:
            state["waited"] = 0
            run.state.rate_factor *= self._factor
