"""`init_from`: starting a new run from another's weights, and nothing else of it."""

from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np

from hvdtrain.checkpoint.store import find_checkpoint
from hvdtrain.config.references import user_fault
from hvdtrain.config.settings import InitFromConfig
from hvdtrain.engine.naming import named_layers, named_weights
from hvdtrain.errors import InputError
from hvdtrain.internals.keras_internals import all_layers
from hvdtrain.runs.reporter import Reporter


def is_keras_file(path: str) -> bool:
    return path.endswith((".keras", ".h5"))


def inherited_assets(config: InitFromConfig) -> dict[str, Any]:
    if is_keras_file(config.path):
        return {}
    return find_checkpoint(config.path, config.checkpoint, lambda text: None).manifest.definition.assets


def _matches(name: str, patterns: list[str]) -> bool:
    return any(fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}/*") for pattern in patterns)


def _require_matches(patterns: list[str], model: keras.Model, key: str) -> None:
    names = [name for name, layer in named_layers(model) if layer.weights]
    for pattern in patterns:
        if not any(_matches(name, [pattern]) for name in names):
            raise InputError(
                f'init_from.{key}: no layer matches "{pattern}". The model has: {", ".join(names)}.'
            )


def freeze(model: keras.Model, patterns: list[str]) -> None:
    _require_matches(patterns, model, "freeze")
    for name, layer in named_layers(model):
        if _matches(name, patterns):
            layer.trainable = False


def _stored_weights(
    config: InitFromConfig, model: keras.Model, warn: Callable[[str], None]
) -> dict[str, np.ndarray]:
    if not is_keras_file(config.path):
        return find_checkpoint(config.path, config.checkpoint, warn).weights()
    if not Path(config.path).is_file():
        raise InputError(f"init_from: there is no file {config.path}.")
    try:
        if not config.path.endswith(".weights.h5"):
            known = {type(layer).__name__: type(layer) for layer in all_layers(model)}
            own = {name: kind for name, kind in known.items() if not kind.__module__.startswith("keras")}
            donor = keras.saving.load_model(config.path, custom_objects=own, compile=False)
            return {name: weight.numpy() for name, weight in named_weights(donor).items()}
        # Such a file has no names of ours, so see which weights Keras fills in.
        weights, fresh = named_weights(model), model.get_weights()
        model.set_weights(
            [np.full_like(value, np.nan) if value.dtype.kind == "f" else value for value in fresh]
        )
        model.load_weights(config.path, skip_mismatch=True)
        stored = {
            name: weight.numpy() for name, weight in weights.items() if not np.isnan(weight.numpy()).all()
        }
        model.set_weights(fresh)
        return stored
    except Exception as error:
        raise user_fault(f"init_from: Keras cannot load {config.path}", error) from error


def load_initial_weights(config: InitFromConfig, model: keras.Model, reporter: Reporter) -> None:
    """Load each weight whose name and shape fit, and report what was not loaded."""
    _require_matches(config.skip, model, "skip")
    stored = _stored_weights(config, model, partial(reporter.note, warning=True))
    weights = named_weights(model)
    left = {}
    for name, weight in weights.items():
        if _matches(name, config.skip):
            left[name] = "skipped"
        elif name not in stored:
            left[name] = "not there"
        elif stored[name].shape != tuple(weight.shape):
            left[name] = f"{stored[name].shape} there, {tuple(weight.shape)} here"
        else:
            weight.assign(stored[name])
    if len(left) == len(weights):
        raise InputError(
            f"init_from: no weight of {config.path} fits this model. It has {', '.join(list(stored)[:6])}; "
            f"the model has {', '.join(list(weights)[:6])}. Give the layers the same names."
        )
    lines = [f"Loaded {len(weights) - len(left)} of {len(weights)} weights from {config.path}."]
    lines += [f"  not loaded: {name} ({why})" for name, why in left.items()]
    lines += [f"  not used: {name}" for name in stored if name not in weights]
    reporter.note("\n".join(lines))
