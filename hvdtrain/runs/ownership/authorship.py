"""Did we write this file? Its content says so, since a name proves nothing and a copy has another inode."""

import hashlib
import re
from contextlib import suppress
from pathlib import Path

from hvdtrain.files import cache_folder
from hvdtrain.retries import StorageError, open_retrying, retrying

_START_BYTES = 1 << 20


def _starts_like(path: Path, pattern: bytes) -> bool:
    if not retrying(path.is_file, f"looking for {path}"):
        return False
    try:
        with open_retrying(path) as file:
            return re.match(pattern, file.read(_START_BYTES), re.DOTALL) is not None
    except StorageError:  # It says nothing of whose the file is.
        raise
    except OSError:
        return False


def is_blank(path: Path) -> bool:
    """Such a file holds nothing to lose. A crash can leave one that is empty or filled with zeros."""
    return _starts_like(path, rb"[\s\0]*\Z") and path.stat().st_size <= _START_BYTES


def is_checkpoint(folder: Path) -> bool:
    return _starts_like(folder / "checkpoint.json", rb'\{\s*"format": ?\d+,')


def is_checkpoint_pointer(path: Path) -> bool:
    return _starts_like(path, rb'model_checkpoint_path: "step-\d{8,}/[\w-]+"\n\Z')


def is_resolved_config(path: Path) -> bool:
    return _starts_like(path, rb"run_dir: [^\n]*(\n [^\n]*)*\nseed: \d+\nmodel:.*\nmicro_batch_size: ")


def is_metrics(path: Path) -> bool:
    return _starts_like(path, rb'\{"step": \d+, "epoch": \d+, [^\n]*"time": ')


def is_result(path: Path) -> bool:
    return _starts_like(path, rb'\{\n  "status": "\w+",\n  "step": \d+,\n  "epoch": ')


def is_lock(path: Path) -> bool:
    """Whole, or cut short by a kill."""
    return _starts_like(path, rb'\{\s*"host": (.*"table": |[^}]*\Z)')


def is_sweep_plan(path: Path) -> bool:
    return _starts_like(path, rb'\{\s*"format": \d+,\s*"tasks": \{')


def is_summary(path: Path) -> bool:
    return _starts_like(path, rb"task,trials,finished,success_rate,[^\n]*seconds_std,errors\r?\n")


def is_report(path: Path) -> bool:
    return _starts_like(path, rb'<!DOCTYPE html>\n.*<p class="quiet">hvdtrain report, written ')


def is_job_script(path: Path) -> bool:
    return _starts_like(
        path, rb"#!/bin/bash\n#(SBATCH --job-name=|PBS -N ).* -m hvdtrain supervise --retries "
    )


def is_incident_record(path: Path) -> bool:
    return _starts_like(path, rb'\{\s*"wall_seconds": [^\n]*\s*"kept_seconds": ')


def is_rollback_record(path: Path) -> bool:
    return _starts_like(path, rb'\{\s*"rollbacks": \[\s*\{\s*"time": ')


def is_supervisor_record(path: Path) -> bool:
    return _starts_like(path, rb'\{\s*"job": [^\n]*\s*"step": \d+,\s*"fruitless": \d+\s*\}')


# Predictions and exported models have no place for a mark of ours, so the cache keeps a receipt for each.


def _receipt(output: Path) -> Path:
    files = (
        [output] if output.is_file() else [output / "saved_model.pb", output / "variables/variables.index"]
    )
    digest = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return cache_folder() / "outputs" / digest.hexdigest()


def leave_receipt(output: Path) -> None:
    with suppress(OSError):  # Without one, a rerun keeps a backup.
        receipt = _receipt(output)
        receipt.parent.mkdir(parents=True, exist_ok=True)
        receipt.touch()


def has_receipt(output: Path) -> bool:
    try:
        return _receipt(output).exists()
    except OSError:
        return False
