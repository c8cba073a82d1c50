"""Opening the manifests of earlier formats. The files stay as they are."""

from collections.abc import Callable
from typing import Any

from hvdtrain.runs.checkpoints.variables import MAIN_OPTIMIZER, MODEL, OPTIMIZERS
from hvdtrain.runs.folder import FORMAT

Content = dict[str, Any]


def _from_format_1(old: Content) -> Content:
    """Its variables had no names: first came the model's weights, then the one optimizer's variables."""
    names = [MODEL + name for name in old["identity"]["weights"]]
    names += [f"{OPTIMIZERS}{MAIN_OPTIMIZER}/{index}" for index in range(len(old["dtypes"]) - len(names))]
    run = old["run"]
    definition = {key: old[key] for key in ("config", "identity", "fields", "assets", "keras_model")}
    state_keys = ("progress", "metrics", "best", "validated_step", "finished_because", "loss_scale", "xla")
    return {
        "step": old["step"],
        "seconds": old["seconds"],
        "permanent": old["permanent"],
        "definition": definition | {"data_schema": old["data"], "ending": run["ending"]},
        "state": {key: run[key] for key in state_keys},
        "hooks": run["hooks"],
        "variables": dict(zip(names, old["dtypes"], strict=True)),
        "files": old["files"],
    }


# Each turns its format into the next.
_MIGRATIONS: dict[int, Callable[[Content], Content]] = {1: _from_format_1}


def migrated(content: Content) -> Content:
    for older in range(content["format"], FORMAT):
        content = _MIGRATIONS[older](content)
    return content
