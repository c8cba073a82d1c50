"""Data-parallel Keras training: the same run on any number of ranks, however often it is stopped.

Names load on first use, so that importing this package does not import TensorFlow.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hvdtrain.data.sharded import Sharded
    from hvdtrain.data.source import Arrays, Field, Source
    from hvdtrain.engine.hook import Hook
    from hvdtrain.engine.run import Run
    from hvdtrain.engine.task import Task
    from hvdtrain.errors import InputError, RunError, Stopped
    from hvdtrain.fit_api import fit
    from hvdtrain.inference import evaluate, export, load_model, predict, sample
    from hvdtrain.runs.reporter import Reporter, RunInfo
    from hvdtrain.sweep.sweep import Sweep
    from hvdtrain.tasks.supervised import Supervised
    from hvdtrain.trainer import Trainer, init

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
    "inference": ("evaluate", "export", "load_model", "predict", "sample"),
    "trainer": ("Trainer", "init"),
    "errors": ("InputError", "RunError", "Stopped"),
    "fit_api": ("fit",),
    "data.sharded": ("Sharded",),
    "runs.reporter": ("Reporter", "RunInfo"),
    "data.source": ("Arrays", "Field", "Source"),
    "engine.hook": ("Hook",),
    "engine.run": ("Run",),
    "engine.task": ("Task",),
    "sweep.sweep": ("Sweep",),
    "tasks.supervised": ("Supervised",),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"hvdtrain.{home}"), name)
    raise AttributeError(f"module 'hvdtrain' has no attribute '{name}'")


def __dir__() -> list[str]:
    return __all__
