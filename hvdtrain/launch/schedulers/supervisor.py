"""`hvdtrain supervise`: run a training command inside a batch job, and requeue the job if it can go on."""

import os
import signal
import subprocess
import tempfile
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

from hvdtrain.cluster.stop_request import STOP_FILE_REASON, stop_reason
from hvdtrain.errors import EXIT_BAD_INPUT, EXIT_FAILED, EXIT_FINISHED, EXIT_RESUMABLE, InputError
from hvdtrain.files import read_json, write_text
from hvdtrain.launch import last_word
from hvdtrain.launch.job_files import REQUEUE_VARIABLE, JobFiles
from hvdtrain.runs.folder import RunFolder
from hvdtrain.runs.ownership.folders import writing_in
from hvdtrain.runs.ownership.names import free_name
from hvdtrain.runs.ownership.written import write_listed_json
from hvdtrain.runs.result import Result
from hvdtrain.runs.stop_calls import CALL_SECONDS, StopCaller


@dataclass(frozen=True)
class Verdict:
    requeue: bool
    why: str


def _job_name() -> str | None:
    if "SLURM_ARRAY_JOB_ID" in os.environ:  # The plain id of an array's last task names the whole array.
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ.get("SLURM_JOB_ID")


def _run(command: list[str], variables: dict[str, str], caller: StopCaller) -> tuple[int, bool]:
    """Runs the command, and returns its exit status and whether the job was cancelled."""
    # mpirun otherwise kills its ranks one second after TERM, before they have saved.
    environment = {"OMPI_MCA_odls_base_sigkill_timeout": "5", **os.environ}
    try:
        child = subprocess.Popen(command, env=environment | variables)
    except OSError as error:
        raise InputError(f"Cannot start {command[0]}: {error.strerror}.") from None
    received: set[int] = set()

    def note(number: int, frame: FrameType | None) -> None:
        received.add(number)

    for number in (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT):
        signal.signal(number, note)
    while (status := child.poll()) is None:
        if received or stop_reason() in ("SIGUSR1", "SIGTERM"):  # It may have come before these handlers.
            caller.call()
        time.sleep(CALL_SECONDS)
    return status, bool(received - {signal.SIGUSR1}) or stop_reason() == "SIGTERM"


def verdict(
    status: int, result: Result | None, has_progressed: bool, retries_left: int, said: str = ""
) -> Verdict:
    """Decides whether to requeue the job.

    `result` is this attempt's, if it wrote one. `said` is the last word of `launch`, if it left one.
    """
    if said == last_word.ENDED and status != EXIT_RESUMABLE:
        return Verdict(False, f"the run {'failed' if status else 'finished'}")
    if status == EXIT_BAD_INPUT or (status == EXIT_FINISHED and result is None):
        return Verdict(False, f"the command ended with status {status}")
    has_vanished = not said and (result is None or result.failure in ("died", "silent"))
    if has_vanished or said in (last_word.LOST, last_word.NO_HOSTS):
        if retries_left <= 0:
            return Verdict(False, "ranks were lost too often without a new checkpoint")
        return Verdict(True, "a rank or node was lost")
    if not said and result and result.status != "interrupted":
        return Verdict(False, f"the run {result.status}")
    if result and result.reason == STOP_FILE_REASON:
        return Verdict(False, "the stop file asked for a halt")
    if not has_progressed:
        return Verdict(False, "the run made no progress")
    return Verdict(True, "the run stopped and can be resumed")


def _count_start(run_dir: Path, job: str | None, step: int) -> int:
    """Records this start, and returns how many earlier starts of this job began at the same step.

    It counts at the start, since a node that fails takes the supervisor with it and SLURM requeues unasked.
    """
    with writing_in(run_dir):
        record_file = free_name(run_dir / "supervisor.json")
        record = read_json(record_file)
        fruitless = 0
        if job and record and record["job"] == job and record["step"] == step:
            fruitless = record["fruitless"] + 1
        write_listed_json(record_file, {"job": job, "step": step, "fruitless": fruitless})
    return fruitless


def _exit_status(status: int, result: Result | None, is_cancelled: bool) -> int:
    """Returns the run's exit status, which launchers do not always pass on.

    A script can still fail after its last fit.
    """
    if result and result.status == "finished" and is_cancelled:
        return EXIT_FINISHED
    if result and result.status == "interrupted":
        return EXIT_RESUMABLE
    return status if status >= 0 else EXIT_FAILED


def _saved_steps(folder: RunFolder) -> int:
    """Returns the sum of the last saved steps of all fits in the folder of a run, a sweep or a task."""
    trials = [
        file.parent for pattern in ("*/trial.yaml", "*/*/trial.yaml") for file in folder.path.glob(pattern)
    ]
    fits = [fit for run in (folder, *map(RunFolder, trials)) for fit in run.fits()]
    return sum(max(fit.checkpoint_steps(), default=0) for fit in fits)


def _submit_again(script: str, files: JobFiles) -> bool:
    """Submits the script to PBS again, and returns whether that worked.

    It notes the new job's id, by which `submit` sees that the folder has a job.
    """
    answer = subprocess.run(["qsub", script], stdout=subprocess.PIPE, text=True)
    print(answer.stdout, end="", flush=True)
    if answer.returncode == 0:
        with writing_in(files.path):
            write_text(files.pbs_id_file, answer.stdout.strip())
    return answer.returncode == 0


def _requeue(job: str, pbs_script: str | None, files: JobFiles) -> None:
    if pbs_script:
        is_queued = _submit_again(pbs_script, files)
    else:
        is_queued = subprocess.run(["scontrol", "requeue", job]).returncode == 0
    if not is_queued:
        print("The scheduler refused to requeue. Submit the job again to resume.", flush=True)


def supervise(run_dir: Path, command: list[str], retries: int, pbs_script: str | None) -> int:
    """Runs the command, requeues the job if the run can go on, and returns the exit status.

    PBS lets no user requeue, so there the script is submitted again, and all its jobs count as one.
    """
    folder = RunFolder(run_dir)
    job = "pbs" if pbs_script else _job_name()
    step = _saved_steps(folder)
    earlier_result = folder.fits()[-1].last_result()
    fruitless = _count_start(run_dir, job, step)
    if fruitless > retries:
        print(f"Giving up: {fruitless} starts in a row brought no new checkpoint.", flush=True)
        return EXIT_FAILED

    files = JobFiles(run_dir)
    snapshot_file = files.snapshot_file(job) if job and not pbs_script else None
    with tempfile.NamedTemporaryFile("r") as file, closing(StopCaller(run_dir)) as caller:
        variables = {last_word.VARIABLE: file.name, REQUEUE_VARIABLE: str(snapshot_file or "")}
        status, is_cancelled = _run(command, variables, caller)
        said = file.read()

    result = folder.fits()[-1].last_result()
    if result == earlier_result:
        result = None
    has_progressed = _saved_steps(folder) > step
    retries_left = retries if has_progressed else retries - fruitless
    decision = verdict(status, result, has_progressed, retries_left, said)
    if is_cancelled:
        decision = Verdict(False, "the job was cancelled")
    elif job is None:
        decision = Verdict(False, f"{decision.why}, outside a SLURM job")
    print(f"{'Requeueing' if decision.requeue else 'Not requeueing'}: {decision.why}.", flush=True)
    status = status if said else _exit_status(status, result, is_cancelled)
    if decision.requeue:
        _requeue(str(job), pbs_script, files)
    elif pbs_script:  # A job that the user submits starts its count afresh.
        _count_start(run_dir, None, step)
    # SLURM also cancels a job that it preempts and requeues.
    if snapshot_file and not (decision.requeue or is_cancelled):
        snapshot_file.unlink(missing_ok=True)
    return status
