"""TensorBoard scalars and hyperparameters."""

import itertools
import json
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb

from hvdtrain.config.settings import flatten
from hvdtrain.data.formats.record_framing import frame
from hvdtrain.report.event_file import scalars_before
from hvdtrain.runs.folder import RunFolder
from hvdtrain.runs.metrics import Metrics, Row, is_training_row
from hvdtrain.runs.reporter import Reporter, RunInfo
from hvdtrain.system.files import draft_name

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
_MOST_REPLAYED_ROWS = 5000  # TensorBoard itself shows 1,000 points of a curve.
_COPY_BYTES = 4 << 20


def _record(**content: Any) -> bytes:
    # TensorBoard's own RecordWriter works out checksums in Python, at 0.3 ms for each row.
    return frame(Event(**content).SerializeToString())


def _scalars(row: Row) -> bytes:
    summary = Summary()
    for key, value in row.items():
        if key not in ("step", "time") and isinstance(value, int | float):
            summary.value.add(tag=key, simple_value=value)
    return _record(wall_time=row.get("time"), step=row["step"], summary=summary)


def _hyperparameters(config: dict[str, Any]) -> Summary:
    settings = flatten({key: config[key] for key in _SECTIONS})
    return hparams_pb(
        {
            key: value if isinstance(value, str | int | float) else json.dumps(value)
            for key, value in settings.items()
            if value not in (None, [])
        }
    )


def _carry_over(earlier: Path, folder: RunFolder, step: int, target: BinaryIO) -> int:
    """Copy the scalars that still hold, as bytes. Returns the step up to which they are complete."""
    # Attempts without TensorBoard may have gone back further since that file was written.
    written = earlier.stat().st_mtime
    restarts = [attempt.step for attempt in folder.history() if attempt.time > written]
    with earlier.open("rb") as source:
        stretch = scalars_before(source, min([step, *restarts]))
        source.seek(stretch.start)
        for offset in range(stretch.start, stretch.end, _COPY_BYTES):
            target.write(source.read(min(_COPY_BYTES, stretch.end - offset)))
    return stretch.step


def _rows_to_replay(metrics: Metrics, step: int) -> Iterable[Row]:
    """The rows after `step`. Of very many, a sample of the training rows and the latest of the others."""
    rows = list(itertools.islice(metrics.after_step(step), _MOST_REPLAYED_ROWS + 1))
    if len(rows) <= _MOST_REPLAYED_ROWS:
        return rows
    rows = list(filter(is_training_row, metrics.sample_after_step(step, _MOST_REPLAYED_ROWS)))
    for prefix in (b'"valid_', b'"test_'):
        latest = itertools.islice(metrics.newest_first(holding=prefix), _MOST_REPLAYED_ROWS)
        rows += [row for row in latest if row["step"] > step]
    return sorted(rows, key=lambda row: row["step"])


class TensorBoard(Reporter):
    """Each attempt starts one file afresh with the history so far, so steps that were run twice show once."""

    def start(self, info: RunInfo) -> None:
        folder = RunFolder(info.run_dir)
        folder.tensorboard.mkdir(exist_ok=True)
        outdated = sorted(folder.tensorboard.glob("events.out.tfevents.*.hvdtrain"))
        now = time.time()
        draft = draft_name(folder.tensorboard / "draft")  # TensorBoard reads only names with "tfevents".
        try:
            with draft.open("wb") as file:
                file.write(_record(wall_time=now, file_version="brain.Event:2"))
                file.write(_record(wall_time=now, summary=_hyperparameters(info.config)))
                complete_step = _carry_over(outdated[-1], folder, info.step, file) if outdated else -1
                file.writelines(map(_scalars, _rows_to_replay(folder.metrics, complete_step)))
            path = draft.rename(folder.tensorboard / f"events.out.tfevents.{now:.6f}.hvdtrain")
        finally:
            draft.unlink(missing_ok=True)
        for old in outdated:
            old.unlink()
        self._file = path.open("ab", buffering=0)

    def row(self, row: Row) -> None:
        self._file.write(_scalars(row))

    def finish(self, result: dict[str, Any]) -> None:
        self._file.close()
