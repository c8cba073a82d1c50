"""What became of one trial, read from its folder."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hvdtrain.errors import EXIT_FINISHED, EXIT_RESUMABLE
from hvdtrain.files import read_json, write_json
from hvdtrain.redaction import without_secrets
from hvdtrain.runs.folder import RunFolder
from hvdtrain.runs.lock import FolderLock

_LOG_TAIL_BYTES = 1 << 20


@dataclass
class TrialOutcome:
    folder: RunFolder
    status: str  # finished, failed, interrupted, running or pending
    cause: str
    values: dict[str, Any]
    is_outdated: bool = False  # Whether the folder's run had other settings, code or data than are planned.


def exit_file(trial: Path) -> Path:
    return trial / "exit.json"


def _inputs_file(trial: Path) -> Path:
    return trial / "inputs.json"


def is_trial(folder: Path) -> bool:
    return (folder / "trial.yaml").is_file() and planned_inputs(folder) is not None


def _inputs(trial: Path) -> dict[str, Any]:
    record = read_json(_inputs_file(trial))
    return record if isinstance(record, dict) else {}


def _last_start(folder: RunFolder) -> float | None:
    """Returns its time, or 0 if `run.json` is damaged. A result that has no run is known by its own date."""
    if folder.is_run():
        return next((start.time for start in reversed(folder.history())), 0.0)
    return folder.result_file.stat().st_mtime if folder.result_file.exists() else None


def planned_inputs(trial: Path) -> str | None:
    """Returns the digest of the code and data with which the sweep last planned the trial."""
    return _inputs(trial).get("sha256")


def plan_new_inputs(trial: Path, digest: str) -> None:
    """The folder's run stops counting, until the trial has trained again or has found nothing changed."""
    exit_file(trial).unlink(missing_ok=True)
    write_json(_inputs_file(trial), {"sha256": digest, "outdated_start": _last_start(RunFolder(trial))})


def _last_error(log: Path) -> str:
    """The message of a trial that failed before it could write a result."""
    if not log.exists():
        return ""
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _LOG_TAIL_BYTES))
        text = file.read().decode(errors="replace")
    text = re.sub(r"(?m)^(srun|slurmstepd): .*\n?", "", text)  # They only say that a rank has failed.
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


def _is_outdated(folder: RunFolder) -> bool:
    start = _inputs(folder.path).get("outdated_start")
    if start is None or read_json(exit_file(folder.path)) == EXIT_FINISHED:
        return False
    return _last_start(folder) in (start, 0.0)


def trial_outcome(path: Path) -> TrialOutcome:
    folder = RunFolder(path)
    outcome = TrialOutcome(folder, "pending", "", {"seconds": None}, _is_outdated(folder))
    if (result := folder.last_result()) and not outcome.is_outdated:
        values = result.metrics | {"seconds": result.seconds}
        outcome = TrialOutcome(folder, result.status, result.error or "", values)
    exit_status = read_json(exit_file(path)) if outcome.is_outdated else _exit_status(folder)
    if exit_status not in (None, EXIT_FINISHED, EXIT_RESUMABLE) and outcome.status != "failed":
        outcome.status = "failed"
        outcome.cause = _last_error(path / "stderr.log") or f"exit status {exit_status}"
    if FolderLock(path).holder():
        outcome.status = "running"
    outcome.cause = outcome.cause and without_secrets(outcome.cause)
    return outcome
