"""TensorBoard scalars and hyperparameters."""

import json
import time
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb

from hvdtrain.config.settings import flatten
from hvdtrain.data.formats.record_framing import frame
from hvdtrain.runs.folder import RunFolder
from hvdtrain.runs.reporter import Reporter, RunInfo
from hvdtrain.system.files import replacing

_SECTIONS = (
    "seed",
    "batch_size",
    "epochs",
    "steps",
    "model_args",
    "optimizer",
    "schedule",
    "clip_norm",
    "precision",
)


def _record(**content: Any) -> bytes:
    return frame(Event(**content).SerializeToString())


def _scalars(row: dict[str, Any]) -> bytes:
    summary = Summary()
    for key, value in row.items():
        if key not in ("step", "time") and isinstance(value, int | float):
            summary.value.add(tag=key, simple_value=value)
    return _record(wall_time=row["time"], step=row["step"], summary=summary)


def _hyperparameters(config: dict[str, Any]) -> Summary:
    settings = flatten({key: config[key] for key in _SECTIONS})
    return hparams_pb(
        {
            key: value if isinstance(value, str | int | float) else json.dumps(value)
            for key, value in settings.items()
            if value not in (None, [])
        }
    )


class TensorBoard(Reporter):
    """Each attempt starts one file afresh from `metrics.jsonl`, so steps that were run twice show once."""

    def start(self, info: RunInfo) -> None:
        folder, now = RunFolder(info.run_dir), time.time()
        folder.tensorboard.mkdir(exist_ok=True)
        outdated = list(folder.tensorboard.glob("events.out.tfevents.*.hvdtrain"))
        path: Path = folder.tensorboard / f"events.out.tfevents.{now:.6f}.hvdtrain"
        with replacing(folder.tensorboard / "draft") as draft, draft.open("wb") as file:
            file.write(_record(wall_time=now, file_version="brain.Event:2"))
            file.write(_record(wall_time=now, summary=_hyperparameters(info.config)))
            file.writelines(_scalars(row) for row in folder.rows())
        for old in outdated:
            old.unlink()
        self._file = (folder.tensorboard / "draft").rename(path).open("ab", buffering=0)

    def row(self, row: dict[str, Any]) -> None:
        self._file.write(_scalars(row))

    def finish(self, result: dict[str, Any]) -> None:
        self._file.close()
