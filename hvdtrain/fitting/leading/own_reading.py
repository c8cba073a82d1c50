"""Files that every rank opens for itself, so that the lead need not read for all."""

import json
import os
import sys
from typing import Any

from hvdtrain.cluster.cluster import Cluster
from hvdtrain.config.data_settings import DataConfig
from hvdtrain.config.section import PYTHON_OBJECT
from hvdtrain.config.settings import plain
from hvdtrain.data.feeding.shares import BatchShare
from hvdtrain.data.splits import Splits
from hvdtrain.fitting.inputs.base import Input
from hvdtrain.fitting.inputs.own_files import FileInput
from hvdtrain.fitting.inputs.reading import Reading
from hvdtrain.runs.migrations.stored_reading import stored_schema

_ENVIRONMENT_AT_START = dict(os.environ)
_OF_READING = ("key", "seed", "batch_size", "steps", "shuffle", "class_weight", "is_training")


def recipe_for(data: Input) -> dict[str, Any] | None:
    """Returns what another rank needs to open the data, or None if that takes objects of the script."""
    if not isinstance(data, FileInput) or data.place is None or data.reading.preprocess:
        return None
    config, split, schema = data.place
    needed = "train" if getattr(config, split) is None else split  # A share of it may be held out.
    others = {other: None for other in ("train", "valid", "test") if other != needed}
    recipe = {
        "config": plain(config) | others | ({} if needed == "train" else {"valid_fraction": None}),
        "split": split,
        "schema": schema,
        "reading": plain({name: getattr(data.reading, name) for name in _OF_READING}),
    }
    return None if PYTHON_OBJECT in json.dumps(recipe) else recipe


def surroundings() -> dict[str, Any]:
    """Returns what the script may have changed, and what the names of files and modules depend on."""
    changes = {name: value for name, value in os.environ.items() if _ENVIRONMENT_AT_START.get(name) != value}
    return {"folder": os.getcwd(), "modules": plain(sys.path), "environment": changes}  # noqa: PTH109


def adopt(folder: str, modules: list[str], environment: dict[str, str]) -> None:
    os.chdir(folder)
    sys.path[:] = modules
    os.environ.update(environment)


def opened(recipe: dict[str, Any], cluster: Cluster) -> FileInput:
    """All ranks call it together."""
    config, split = DataConfig.parse(recipe["config"]), recipe["split"]
    reading = Reading(cluster=cluster, data=config, **recipe["reading"])
    splits = Splits(config, reading.seed, BatchShare(1), cluster, schema=stored_schema(recipe["schema"]))
    dataset = splits.training_samples() if reading.is_training else splits.dataset(split)
    assert dataset is not None
    return FileInput(dataset, reading)
