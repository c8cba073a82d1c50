"""The settings that go with `fit`, or before a script's name."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hvdtrain.config.settings import Config
from hvdtrain.errors import InputError

_FROM_COMPILE = ("optimizer", "loss", "loss_weights", "metrics")


def checked_settings(settings: Mapping[str, Any]) -> Config:
    """Checks a fit's settings and returns them as a Config.

    The Config has stand-ins for what only a call of `fit` can tell.
    """
    for key in settings:
        if key in _FROM_COMPILE:
            raise InputError(f"{key}: fit takes it from the model. Give it to model.compile.")
        if key in ("model", "model_args"):
            raise InputError(f"{key}: fit trains the model that it is called with. Remove this key.")
    length = {} if "steps" in settings else {"epochs": 1}
    config = Config.parse({"model": None, "run_dir": ".", "batch_size": 1, **length, **settings})
    if not config.data.weighted_metrics:
        raise InputError(
            "data.weighted_metrics: fit weights the metrics that compile has as weighted_metrics."
        )
    data = config.data
    if data.handles_missing or data.word_columns or data.normalize or data.pads:
        raise InputError(
            "data: fit gives the model its samples as they are, so missing, categorical, text, normalize "
            "and pad do not apply. Use Keras's preprocessing layers or data.transform, or train from a "
            "config."
        )
    if data.fold:
        raise InputError(
            "folds: a script chooses its own validation data. Give it an argument for the fold's number, and "
            "list the numbers in a grid. Or train from a config."
        )
    if data.time and data.time.steps:
        raise InputError(
            "data.time.steps: fit runs the model's own step. To train on a roll-out, use a config."
        )
    if "learning_rate" in config.optimizer.arguments:
        raise InputError("schedule: give a Keras schedule to the optimizer, as its learning_rate.")
    if config.tester and config.tester.predictions:
        raise InputError(
            "tester.predictions: fit does not write them. Use a callback, or `hvdtrain predict`."
        )
    return config


def merged(settings: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    joined = dict(settings)
    for key, value in overrides.items():
        are_sections = isinstance(value, dict) and isinstance(joined.get(key), dict)
        joined[key] = merged(joined[key], value) if are_sections else value
    return joined


def default_run_dir(script: str | os.PathLike[str] | None) -> Path:
    """Returns the default run folder, which is beside the script, as a config's is beside the config.

    A notebook has no script, and gets `runs/fit`.
    """
    script = script or getattr(sys.modules["__main__"], "__file__", None)
    if script is None or Path(script).name == "__main__.py":
        return Path("runs", "fit").absolute()
    return Path(script).absolute().parent / "runs" / Path(script).stem
