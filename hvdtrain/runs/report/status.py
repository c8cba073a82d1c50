"""Where a run is, whether it is alive, and when it should finish."""

import itertools
import shutil
import time
from dataclasses import dataclass, replace
from typing import Any

from hvdtrain.config.units import counted, format_duration
from hvdtrain.redaction import redacted
from hvdtrain.runs.folder import RunFolder
from hvdtrain.runs.incidents import Incident, Incidents
from hvdtrain.runs.lock import FolderLock, LockOwner
from hvdtrain.runs.metrics import SCORE_PREFIXES, Row, is_training_row
from hvdtrain.runs.report.recorded_secrets import secrets_of
from hvdtrain.runs.report.wording import best_text, scores_text
from hvdtrain.runs.rollbacks import read_rollbacks
from hvdtrain.runs.starts import Start

_RECENT_ROWS = 2000
_SEARCHED_BYTES = 32 << 20
_ROWS_FOR_THE_PACE = 200
_FULL_BELOW_BYTES = 1 << 20


@dataclass(frozen=True)
class Status:
    """The state of a run. What only `run.json` knows is None if that file is damaged."""

    status: str  # running, killed, or how the last attempt ended
    step: int
    total_steps: int | None
    checkpoint_step: int | None
    attempts: int
    world_size: int | None
    owner: LockOwner | None
    seconds_since_last_row: float | None
    seconds_left: float | None
    reason: str | None
    metrics: dict[str, Any]
    best: dict[str, Any] | None
    logged_steps: range | None
    incidents: list[Incident]
    kept_share: float | None  # Of the wall time under `launch`: what went into steps that were kept.

    def to_json(self) -> dict[str, Any]:
        values = dict(vars(self))
        del values["logged_steps"]
        values["incidents"] = [vars(incident) for incident in self.incidents]
        if self.owner:
            values["owner"] = {"host": self.owner.host, "pid": self.owner.pid, "job": self.owner.job}
        return values


def _earlier_scores(folder: RunFolder, prefix: str) -> Row:
    """Returns the scores of the last validation or test before the recent rows.

    If that lies far back, they come from the checkpoint, which spares a search.
    """
    found = folder.metrics.newest_first(holding=f'"{prefix}'.encode(), within_bytes=_SEARCHED_BYTES)
    if row := next(found, None):
        return row
    return {key: value for key, value in folder.saved_metrics().items() if key.startswith(prefix)}


def _latest_scores(folder: RunFolder, recent: list[Row]) -> dict[str, Any]:
    """Returns each score's last value."""
    rows = list(recent)
    for prefix in ("valid_", "test_"):
        if not any(key.startswith(prefix) for row in recent for key in row):
            rows.insert(0, _earlier_scores(folder, prefix))
    return {
        key: value
        for prefix in SCORE_PREFIXES
        for row in rows
        for key, value in row.items()
        if key.startswith(prefix)
    }


def _seconds_left(recent: list[Row], attempt: Start, step: int) -> float | None:
    rows = [row for row in recent if is_training_row(row) and row["step"] > attempt.step and "time" in row]
    rows = rows[-_ROWS_FOR_THE_PACE:]
    if not (rows and attempt.total_steps) or rows[-1]["step"] <= rows[0]["step"]:
        return None
    per_step = (rows[-1]["time"] - rows[0]["time"]) / (rows[-1]["step"] - rows[0]["step"])
    return per_step * (attempt.total_steps - step)


def _is_disk_full(folder: RunFolder) -> bool:
    usage = shutil.disk_usage(folder.path)
    return usage.free < _FULL_BELOW_BYTES < usage.total  # Some file systems give no sizes at all.


def run_status(folder: RunFolder) -> Status:
    result = folder.last_result()
    history = folder.history()
    attempt = history[-1] if history else None
    owner = FolderLock(folder.path).holder()
    checkpoint_step = max(folder.checkpoint_steps(), default=None)
    recent = list(itertools.islice(folder.metrics.newest_first(), _RECENT_ROWS))[::-1]

    state: str = result.status if result else "killed"
    if owner:
        state = "running"
    if result:
        step = result.step
    elif recent:
        step = recent[-1]["step"]
    else:
        step = attempt.step if attempt else checkpoint_step or 0
    last_row_time = recent[-1].get("time") if recent else None

    record = Incidents.read(folder.first_fit.path)
    rollbacks = [rollback.as_incident() for rollback in read_rollbacks(folder.path)]
    incidents = sorted([*record.incidents, *rollbacks], key=lambda incident: incident.time)
    reason = (result.error or result.reason) if result else None
    if state == "killed" and _is_disk_full(folder):
        reason = "the disk is full, so it could not record why it ended. Make room first"
    secrets = secrets_of(folder) if reason or incidents else []  # Reading the config takes time.
    return Status(
        status=state,
        step=step,
        total_steps=attempt.total_steps if attempt else None,
        checkpoint_step=checkpoint_step,
        attempts=len(history),
        world_size=attempt.world_size if attempt else None,
        owner=owner,
        seconds_since_last_row=None if last_row_time is None else time.time() - last_row_time,
        seconds_left=_seconds_left(recent, attempt, step) if attempt and state != "finished" else None,
        reason=redacted(reason, secrets=secrets),
        metrics=redacted(_latest_scores(folder, recent), secrets=secrets),
        best=redacted(result.best if result else folder.saved_best(), secrets=secrets),
        logged_steps=folder.metrics.last_logged_steps(),
        incidents=[replace(own, what=redacted(own.what, secrets=secrets)) for own in incidents],
        kept_share=record.kept_share,
    )


def _lines_while_running(status: Status, owner: LockOwner) -> list[str]:
    job = f", SLURM job {owner.job}" if owner.job else ""
    ranks = f", {counted(status.world_size, 'rank')}" if status.world_size else ""
    lines = [f"alive: process {owner.pid} on {owner.host}{job}{ranks}"]
    if status.seconds_since_last_row is not None:
        lines.append(f"last logged {format_duration(status.seconds_since_last_row)} ago")
    if status.seconds_left is not None:
        when = time.strftime("%a %d %b %H:%M", time.localtime(time.time() + status.seconds_left))
        lines.append(f"should finish in {format_duration(status.seconds_left)}, at {when}")
    return lines


def _lines_while_stopped(status: Status, job: str | None) -> list[str]:
    to_go = f"; about {format_duration(status.seconds_left)} to go" if status.seconds_left else ""
    return [
        f"not running: {status.reason or 'it ended without a result'}",
        f"{job or 'run the same command to resume'}{to_go}",
    ]


def status_text(status: Status, job: str | None) -> str:
    """Returns the status as lines. `job` tells of the scheduler's job that will resume the run, if any."""
    share = (
        f" of {status.total_steps:,} ({status.step / status.total_steps:.0%})" if status.total_steps else ""
    )
    lines = [f"{status.status} at step {status.step:,}{share}"]
    if status.owner:
        lines += _lines_while_running(status, status.owner)
    elif status.status != "finished":
        lines += _lines_while_stopped(status, job)
    saved = "none" if status.checkpoint_step is None else f"step {status.checkpoint_step:,}"
    starts = f"; started {counted(status.attempts, 'time')}" if status.attempts else ""
    lines.append(f"last checkpoint: {saved}{starts}")
    if scores := scores_text(status.metrics, status.logged_steps):
        lines.append(scores)
    if status.best:
        lines.append(f"best: {best_text(status.best)}")
    if status.kept_share is not None:
        lines.append(f"{status.kept_share:.0%} of the wall time went into steps that were kept")
    if status.incidents:
        lines.append(f"{counted(len(status.incidents), 'incident')}:")
        lines += (f"  {incident}" for incident in status.incidents)
    return "\n  ".join(lines)
