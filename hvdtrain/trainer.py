"""The trainer as users hold it."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from hvdtrain.cluster.cluster import Cluster
from hvdtrain.cluster.horovod import allow_timeline
from hvdtrain.cluster.startup import connect
from hvdtrain.config.loading import load_config
from hvdtrain.config.settings import Config
from hvdtrain.system.stop_request import catch_signals, clear_stop


def init(backend: str = "auto", threads: int | None = None) -> Cluster:
    """Join the job and give this rank its GPU and cores. Call it before building a model yourself."""
    return connect(backend, threads)


def train(config: Config, started: float) -> tuple[dict[str, Any], Any]:
    """The result and the model. `started` is the time.monotonic() from which `stop.after` counts."""
    restore_signals = catch_signals(config.stop.signals)
    if config.profile:
        allow_timeline()
    try:
        cluster = connect(config.backend, config.thread_count)
        from hvdtrain.api.attempt import Attempt  # TensorFlow must be configured before it is imported.

        attempt = Attempt(config, cluster, started)
        with cluster.watched(config.watchdog, attempt.record_failure):
            return attempt.train(), attempt.model
    finally:
        restore_signals()
        clear_stop()


class Trainer:
    """Trains `model`: a Keras model, a Task, or a function that returns either.

    `data` is a config's `data` section, or just the training data. The settings are a config's other keys.
    """

    def __init__(self, model: Any, data: Any = None, **settings: Any) -> None:
        is_section = isinstance(data, Mapping) and ("train" in data or "x" not in data)
        self._config = Config.parse(
            {"model": model, "data": data if is_section else {"train": data}, **settings}
        )
        self.model: Any = None  # The trained Keras model, once `train` has returned.

    @classmethod
    def from_config(cls, path: str | Path, overrides: Mapping[str, Any] | None = None) -> Self:
        """From a YAML file, with overrides under dotted keys."""
        config = load_config(path, overrides)
        return cls(**dict(config) | {"data": dict(config.data)})

    def train(self) -> dict[str, Any]:
        """Train or resume, until the run finishes or is stopped. Returns the content of `result.json`."""
        result, self.model = train(self._config, time.monotonic())
        return result
