"""Sends a run's metrics to Weights & Biases. Needs `pip install wandb`. In a config:

    reporters: [{name: examples/wandb/reporter.py:WeightsAndBiases, project: my-project}]

It writes offline, since compute nodes rarely reach the internet. Upload later with `wandb sync`.
"""

from typing import Any

import wandb

import hvdtrain


class WeightsAndBiases(hvdtrain.Reporter):
    def __init__(self, project: str = "hvdtrain", mode: Any = "offline") -> None:
        self._project, self._mode = project, mode

    def start(self, info: hvdtrain.RunInfo) -> None:
        # Each attempt is a W&B run, and the group joins them.
        self._run = wandb.init(
            project=self._project,
            group=info.run_dir.name,
            dir=info.run_dir,
            config=info.config,
            mode=self._mode,
        )

    def row(self, row: dict[str, Any]) -> None:
        numbers = {key: value for key, value in row.items() if isinstance(value, int | float)}
        self._run.log(numbers, step=row["step"])

    def finish(self, result: dict[str, Any]) -> None:
        self._run.finish(exit_code=int(result["status"] == "failed"))
