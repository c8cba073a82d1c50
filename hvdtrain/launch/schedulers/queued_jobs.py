"""Asks the scheduler whether a folder already has a job."""

import os
import re
import shutil
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

from hvdtrain.errors import InputError
from hvdtrain.launch.job_files import JobFiles
from hvdtrain.runs.folder import RunFolder, is_sweep, second_name
from hvdtrain.runs.lock import FolderLock

SCRIPT_NAME = "job.sh"
_ANSWER_SECONDS = 60
_ENDING_SECONDS = 90  # A cancelled job's ranks first save.
_NO_ANSWER = re.compile(r"timed out|unable to contact|cannot connect", re.IGNORECASE)
_PBS_ENDED = "CFX"


class QueuedJob(NamedTuple):
    name: str
    state: str  # "waiting", "running" or "ending"
    cancel: str  # The program that cancels it.
    reason: str = ""  # Why it waits, in the scheduler's word.

    def __str__(self) -> str:
        return f"job {self.name} is {self.state}" + (f" ({self.reason})" if self.reason else "")


def _ask(*command: str) -> str:
    """Returns the command's output, which is empty if the scheduler is absent or has forgotten the job."""
    if not shutil.which(command[0]):
        return ""
    try:
        answer = subprocess.run(
            command, capture_output=True, text=True, errors="surrogateescape", timeout=_ANSWER_SECONDS
        )
    except subprocess.TimeoutExpired:
        answer = subprocess.CompletedProcess(command, 1, "", "timed out")
    if answer.returncode and _NO_ANSWER.search(answer.stderr):
        raise InputError(
            f"{command[0]} cannot say whether this folder already has a job: {answer.stderr.strip()}. "
            "Try again later."
        )
    return answer.stdout


def _slurm_job(folder: Path) -> QueuedJob | None:
    """Returns the folder's SLURM job, or None.

    A job is known by its script's path, which also holds if the folder was deleted and made again.
    """
    script = folder.resolve() / SCRIPT_NAME
    writers = {holder.job for fit in RunFolder(folder).fits() if (holder := FolderLock(fit.path).holder())}
    for line in _ask("squeue", "--all", "--noheader", "--format=%F %A %T %o").splitlines():
        name, own_id, state, command = [*line.split(" ", 3), "", "", ""][:4]
        if own_id == os.environ.get("SLURM_JOB_ID") and is_sweep(folder):  # It goes on after a requeue.
            continue
        if command in (str(script), str(second_name(script))) or own_id in writers:
            words = {"PENDING": "waiting", "COMPLETING": "ending"}
            reason = (
                _ask("squeue", "--noheader", "--format=%r", f"--jobs={name}") if state == "PENDING" else ""
            )
            return QueuedJob(name, words.get(state, "running"), "scancel", reason.partition("\n")[0])
    return None


def _pbs_job(folder: Path) -> QueuedJob | None:
    id_file = JobFiles(folder).pbs_id_file
    if not id_file.is_file() or not (name := id_file.read_text().strip()):
        return None
    found = re.search(r"job_state = (\w)", _ask("qstat", "-f", name))
    if found is None or found[1] in _PBS_ENDED:
        return None
    return QueuedJob(name, {"R": "running", "E": "ending"}.get(found[1], "waiting"), "qdel")


def queued_job(folder: Path) -> QueuedJob | None:
    return _pbs_job(folder) or _slurm_job(folder)


def require_no_queued_job(folder: Path) -> None:
    """Refuses a folder that already has a job with the scheduler.

    It waits for a job that is ending, since that job may have been cancelled or be about to be requeued.
    """
    deadline = time.monotonic() + _ENDING_SECONDS
    while job := queued_job(folder):
        if job.state != "ending" or time.monotonic() > deadline:
            raise InputError(
                f"{folder} already has job {job.name}, which is {job.state}. Wait for it, cancel it with "
                f"`{job.cancel} {job.name}`, or choose another run_dir."
            )
        time.sleep(1)


def require_no_other_writer(folder: Path) -> None:
    """Refuses a folder in which a run or a sweep is under way outside SLURM."""
    for fit in RunFolder(folder).fits():
        if (holder := FolderLock(fit.path).holder()) and holder.job is None:
            raise holder.refusal(folder)
