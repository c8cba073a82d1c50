"""Data-parallel Keras training: the same run on any number of ranks, however often it is stopped.

Names load on first use, so that importing this package does not import TensorFlow.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hvdtrain.api import evaluate, export, fit, init, load_model, predict, sample
    from hvdtrain.data.sharded import Sharded
    from hvdtrain.errors import InputError, RunError, Stopped
    from hvdtrain.formats.source import Arrays, Field, Source
    from hvdtrain.launch.sweeps.sweep import Sweep
    from hvdtrain.runs.reporter import Reporter, RunInfo
    from hvdtrain.tasks.supervised.supervised import Supervised
    from hvdtrain.tasks.trainer import Trainer
    from hvdtrain.train.hook import Hook
    from hvdtrain.train.run import Run
    from hvdtrain.train.task import Task

if os.uname().machine == "x86_64":
    # TensorFlow leaves oneDNN off without AVX-512, yet there too it makes convolutions far faster.
    # Set here, since TensorFlow reads it once, when the user's script imports it.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")

__version__ = "0.1.0"
__all__ = [
    "Arrays",
    "Field",
    "Hook",
    "InputError",
    "Reporter",
    "Run",
    "RunError",
    "RunInfo",
    "Sharded",
    "Source",
    "Stopped",
    "Supervised",
    "Sweep",
    "Task",
    "Trainer",
    "evaluate",
    "export",
    "fit",
    "init",
    "load_model",
    "predict",
    "sample",
]
_HOMES = {
    "api": ("evaluate", "export", "fit", "init", "load_model", "predict", "sample"),
    "data.sharded": ("Sharded",),
    "errors": ("InputError", "RunError", "Stopped"),
    "formats.source": ("Arrays", "Field", "Source"),
    "launch.sweeps.sweep": ("Sweep",),
    "runs.reporter": ("Reporter", "RunInfo"),
    "tasks.supervised.supervised": ("Supervised",),
    "tasks.trainer": ("Trainer",),
    "train.hook": ("Hook",),
    "train.run": ("Run",),
    "train.task": ("Task",),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            if home.startswith(("tasks.", "train.")):  # These import TensorFlow.
                import_module("hvdtrain.upstream.installed_versions").require_supported_versions()
            return getattr(import_module(f"hvdtrain.{home}"), name)
    raise AttributeError(f"module 'hvdtrain' has no attribute '{name}'")


def __dir__() -> list[str]:
    return __all__
