"""What became of one trial, read from its folder."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hvdtrain.errors import EXIT_FINISHED, EXIT_RESUMABLE
from hvdtrain.files import read_json
from hvdtrain.runs.folder import RunFolder
from hvdtrain.runs.lock import FolderLock

_LOG_TAIL_BYTES = 1 << 20


@dataclass
class TrialOutcome:
    folder: RunFolder
    status: str  # finished, failed, interrupted, running or pending
    cause: str
    values: dict[str, Any]


def exit_file(trial: Path) -> Path:
    return trial / "exit.json"


def _last_error(log: Path) -> str:
    """The message of a trial that failed before it could write a result."""
    if not log.exists():
        return ""
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _LOG_TAIL_BYTES))
        text = file.read().decode(errors="replace")
    if "error: " in text:
        message = text.rpartition("error: ")[2]
        lines = message.partition("\n---")[0].splitlines()  # mpirun's remarks follow a rule of dashes.
    else:
        lines = text.splitlines()[-1:]
    return " ".join(line.strip() for line in lines)


def _exit_status(folder: RunFolder) -> int | None:
    """It speaks only if the trial wrote no result afterwards, as one that was run by hand would."""
    ended = exit_file(folder.path)
    if not ended.exists():
        return None
    if folder.last_result() and folder.result_file.stat().st_mtime > ended.stat().st_mtime:
        return None
    return read_json(ended)


def trial_outcome(path: Path) -> TrialOutcome:
    folder = RunFolder(path)
    outcome = TrialOutcome(folder, "pending", "", {"seconds": None})
    if result := folder.last_result():
        values = result.metrics | {"seconds": result.seconds}
        outcome = TrialOutcome(folder, result.status, result.error or "", values)
    exit_status = _exit_status(folder)
    if exit_status not in (None, EXIT_FINISHED, EXIT_RESUMABLE) and outcome.status != "failed":
        outcome.status = "failed"
        outcome.cause = _last_error(path / "stderr.log") or f"exit status {exit_status}"
    if FolderLock(path).holder():
        outcome.status = "running"
    return outcome
