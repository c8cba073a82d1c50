"""`hvdtrain status` for one run, which may still be waiting in a queue or starting."""

from contextlib import suppress
from pathlib import Path

from hvdtrain.errors import InputError
from hvdtrain.files import to_json
from hvdtrain.launch.schedulers.queued_jobs import QueuedJob, queued_job
from hvdtrain.runs.folder import RunFolder
from hvdtrain.runs.lock import FolderLock
from hvdtrain.runs.ownership.written import is_ours
from hvdtrain.runs.report.status import run_status, status_text
from hvdtrain.runs.trial_outcome import trial_outcome


def _has_finished_since(path: Path, job_scripts: list[Path]) -> bool:
    """Returns whether the run has finished since it was last submitted."""
    folder = RunFolder(path).fits()[-1]
    if (result := folder.last_result()) and result.status == "finished":
        with suppress(FileNotFoundError):  # A new start removes the result.
            finished_at = folder.result_file.stat().st_mtime
            return all(script.stat().st_mtime < finished_at for script in job_scripts)
    return False


def _job_of(path: Path, job_scripts: list[Path]) -> QueuedJob | None:
    """Returns the run's job. A scheduler may be slow, so it is asked only if a job may have work to do."""
    if job_scripts and not _has_finished_since(path, job_scripts):
        with suppress(InputError):  # The folder can still tell the rest if the scheduler does not answer.
            return queued_job(path)
    return None


def status_of_run(path: Path, as_json: bool) -> str:
    job_scripts = list(filter(is_ours, path.glob("job*.sh")))
    job = _job_of(path, job_scripts)
    queue = {"job": job._asdict()} if job else {}
    if not RunFolder(path).is_run():
        if owner := FolderLock(path).holder():
            doing = f"process {owner.pid} on {owner.host} is opening the data and building the model"
            return to_json({"status": "starting", **queue}) if as_json else f"{path}: starting: {doing}"
        if job_scripts:
            where = job or "the scheduler lists no job for it. See the job's log in that folder"
            return to_json({"status": "submitted", **queue}) if as_json else f"{path}: submitted; {where}"
    if (trial := trial_outcome(path)).is_outdated and trial.status != "running":
        reason = trial.cause or "its settings, code or data have changed since it ran"
        if as_json:
            return to_json({"status": trial.status, "reason": reason})
        return f"{path}: {trial.status}: {reason}"
    folder = RunFolder.existing(path)
    found = run_status(folder)
    if folder.path.parent == path.absolute():  # It is a script's later fit.
        path /= folder.path.name
    if as_json:
        return to_json(found.to_json() | queue, indent=2)
    return f"{path}: {status_text(found, str(job) if job else None)}"
