"""What a checkpoint holds besides variables, and putting it back."""

import dataclasses
import json
from collections import Counter
from contextlib import suppress
from typing import Any

import keras

from hvdtrain.engine.hook import Hook
from hvdtrain.engine.loop import Run
from hvdtrain.engine.loss_scale import LossScale
from hvdtrain.runs.progress import Progress


def _by_name(hooks: list[Hook]) -> dict[str, Hook]:
    seen: Counter[str] = Counter()
    named = {}
    for hook in hooks:
        seen[name := type(hook).__name__] += 1
        named[name if seen[name] == 1 else f"{name}_{seen[name]}"] = hook
    return named


def _ending(run: Run) -> list[Any]:
    """The settings under which a run ended early. With others it may go on."""
    return [
        run.config.early_stopping and run.config.early_stopping.model_dump(),
        run.config.best.model_dump(),
    ]


def model_json(model: keras.Model) -> str | None:
    with suppress(Exception):  # A subclassed model need not have a config.
        return model.to_json()
    return None


def steering(run: Run) -> dict[str, Any]:
    """A copy, since the run goes on while this is written."""
    state = {
        "progress": dataclasses.asdict(run.progress),
        "metrics": run.metrics,
        "best": run.best,
        "validated_step": run.validated_step,
        "finished_because": run.finished_because,
        "ending": _ending(run),
        "loss_scale": dataclasses.asdict(run.step.loss_scale),
        "xla": run.step.gradients.xla,
        "hooks": {name: hook.state for name, hook in _by_name(run.hooks).items()},
    }
    return json.loads(json.dumps(state, default=lambda value: value.tolist()))


def restore_steering(run: Run, state: dict[str, Any], order_changed: bool) -> None:
    run.progress, run.metrics = Progress(**state["progress"]), state["metrics"]
    run.best, run.validated_step = state["best"], state["validated_step"]
    run.finished_because = state["finished_because"] if state["ending"] == _ending(run) else None
    if state["loss_scale"]["is_dynamic"] == run.step.loss_scale.is_dynamic:
        run.step.loss_scale = LossScale(**state["loss_scale"])
    for name, hook in _by_name(run.hooks).items():
        hook.state.update(state["hooks"].get(name, {}))
    if order_changed:  # The place within the epoch means nothing in another order.
        run.progress.epoch_step = 0
