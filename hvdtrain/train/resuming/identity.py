"""What defines a run, as texts that stay the same from one process and one folder to the next."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from hvdtrain.config.settings import flatten
from hvdtrain.data.dataset import Dataset
from hvdtrain.formats.source import describe
from hvdtrain.runs.checkpoints.stable_names import named_layers, named_weights
from hvdtrain.train.resuming.code.capture import array_name
from hvdtrain.train.resuming.code.capture_keras import KerasCapture
from hvdtrain.train.resuming.code.describe import Describer
from hvdtrain.train.task import Task

WHOLE_MODEL = ""  # Among the names of its layers.
_DEFINING = (
    *("seed", "model_args", "loss", "batch_size", "optimizer", "schedule", "clip_norm", "precision", "exact"),
    *("compression", "loss_weights", "class_weight"),
)
_SHOWN_AS_SETTINGS = tuple(
    f"task.{name}"
    for name in (
        "loss_setting",
        "metric_settings",
        "weighted_metrics",
        "loss_weights",
        "class_weights",
        "target_scales",
    )
)
_DEFINING_DATA = (
    *("shuffle", "window", "transform", "split_by", "mix", "time", "patch", "missing", "categorical", "text"),
    *("tokens", "normalize", "channels", "pad", "pad_multiple", "group_by_length"),
)
_DEFINING_NOTHING = ("data.time.open_end", "data.time.static_file")


def defining_settings(settings: Mapping[str, Any], threads: int | None) -> dict[str, Any]:
    """Of a plain config, under dotted keys."""
    chosen = {key: settings[key] for key in _DEFINING}
    chosen["data"] = {key: settings["data"][key] for key in _DEFINING_DATA}
    if chosen["data"]["missing"] == "keep":  # It changes what is refused, and no value.
        chosen["data"]["missing"] = None
    if settings["exact"]:
        chosen |= {"micro_batch_size": settings["micro_batch_size"], "threads": threads}
    return {key: value for key, value in flatten(chosen).items() if key not in _DEFINING_NOTHING}


def describe_data(dataset: Dataset) -> str:
    return f"{len(dataset):,} samples of {describe(dataset.fields)}, fingerprint {dataset.fingerprint()}"


def describe_arrays(key: str, given: Any) -> dict[str, str]:
    """Arrays in memory are cheap to compare in more than a few samples."""
    arrays = keras.tree.flatten(given)
    if not all(type(array) is np.ndarray for array in arrays):
        return {}
    return {key: hashlib.sha256(repr(sorted(map(array_name, arrays))).encode()).hexdigest()[:12]}


def describe_selection(data: Mapping[str, Any], classes: Sequence[str]) -> dict[str, str]:
    """Of a plain `data` section. Naming what had been found without a name changes nothing."""
    described = {}
    for key in ("x", "y", "weight"):
        if isinstance(data[key], list):
            described[f"data.{key}"] = ", ".join(map(str, data[key]))
        elif data[key] is not None:
            described[f"data.{key}"] = str(data[key])
    if classes:
        described["data.classes"] = ", ".join(classes)
    return described


def describe_weights(model: keras.Model) -> dict[str, str]:
    return {name: f"{tuple(weight.shape)} {weight.dtype}" for name, weight in named_weights(model).items()}


class Objects:
    """Describes live objects, among which the layers of `model` are known by their places in it."""

    def __init__(self, model: keras.Model) -> None:
        self.capture = KerasCapture(model)
        self._layers = {WHOLE_MODEL: model, **dict(named_layers(model))}

    def _describe(self, roots: Mapping[str, Any]) -> dict[str, dict[str, str]]:
        numbers = self.capture.parts(roots)
        labels: dict[int, str] = {}
        for place, layer in enumerate(self._layers.values()):
            kind = type(layer).__name__ if place else "model"
            labels.setdefault(self.capture(layer), f"{kind} (layer {place})")
        return Describer(self.capture.graph, labels).describe(numbers)

    def model(self) -> dict[str, dict[str, str]]:
        described = self._describe(self._layers)
        for name, layer in self._layers.items():
            described[name][""] = type(layer).__name__
        whole = described[WHOLE_MODEL]
        if ".wiring" in whole:  # It says all, whether the model is sequential or functional.
            whole = {key: text for key, text in whole.items() if not key.startswith(".layers")}
        described[WHOLE_MODEL] = whole | {"": "wired" if ".wiring" in whole else "subclassed"}
        return described

    def task(self, task: Task) -> dict[str, str]:
        lines = self.one("task", task)
        return {key: text for key, text in lines.items() if not key.startswith(_SHOWN_AS_SETTINGS)}

    def one(self, key: str, value: Any) -> dict[str, str]:
        return {key + inner: text for inner, text in self._describe({key: value})[key].items()}
