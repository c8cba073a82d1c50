"""`hvdtrain supervise`: run a training command inside a batch job, and requeue the job if it can go on."""

import os
import signal
import subprocess
from pathlib import Path
from types import FrameType
from typing import Any

from hvdtrain.errors import EXIT_BAD_INPUT, EXIT_FAILED, EXIT_FINISHED, EXIT_RESUMABLE, InputError
from hvdtrain.runs.folder import RunFolder
from hvdtrain.system.files import read_json, write_json
from hvdtrain.system.stop_request import STOP_FILE_REASON, stop_reason


def _job_name() -> str | None:
    if "SLURM_ARRAY_JOB_ID" in os.environ:  # The plain id of an array's last task names the whole array.
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ.get("SLURM_JOB_ID")


def _run(command: list[str]) -> tuple[int, bool]:
    """The exit status, and whether the job was cancelled."""
    # mpirun otherwise kills its ranks one second after TERM, before they have saved.
    environment = {"OMPI_MCA_odls_base_sigkill_timeout": "5", **os.environ}
    try:
        child = subprocess.Popen(command, env=environment)
    except OSError as error:
        raise InputError(f"Cannot start {command[0]}: {error.strerror}.") from None
    received: set[int] = set()

    def pass_on(number: int, frame: FrameType | None) -> None:
        received.add(number)
        child.send_signal(signal.SIGUSR1)

    for number in (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT):
        signal.signal(number, pass_on)
    return child.wait(), bool(received - {signal.SIGUSR1}) or stop_reason() == "SIGTERM"


def verdict(
    status: int, result: dict[str, Any] | None, has_progressed: bool, retries_left: int
) -> tuple[bool, str]:
    """Whether to requeue, and why. `result` is this attempt's, if it wrote one."""
    if status == EXIT_BAD_INPUT or (status == EXIT_FINISHED and result is None):
        return False, f"the command ended with status {status}"
    if result is None or result.get("failure") in ("died", "silent"):
        if retries_left <= 0:
            return False, "ranks were lost too often without a new checkpoint"
        return True, "a rank or node was lost"
    if result["status"] != "interrupted":
        return False, f"the run {result['status']}"
    if result["reason"] == STOP_FILE_REASON:
        return False, "the stop file asked for a halt"
    return (
        has_progressed,
        "the run stopped and can be resumed" if has_progressed else "the run made no progress",
    )


def supervise(run_dir: Path, command: list[str], retries: int) -> int:
    folder, job = RunFolder(run_dir), _job_name()
    run_dir.mkdir(parents=True, exist_ok=True)
    step, earlier_result = max(folder.checkpoint_steps(), default=0), folder.result()
    # Counted at the start, since a node that fails takes the supervisor with it and SLURM requeues unasked.
    record = read_json(run_dir / "supervisor.json") or {}
    fruitless = (
        record["fruitless"] + 1 if (record.get("job"), record.get("step")) == (job, step) and job else 0
    )
    write_json(run_dir / "supervisor.json", {"job": job, "step": step, "fruitless": fruitless})
    if fruitless > retries:
        print(f"Giving up: {fruitless} starts in a row brought no new checkpoint.", flush=True)
        return EXIT_FAILED
    status, is_cancelled = _run(command)
    result = folder.result() if folder.result() != earlier_result else None
    has_progressed = max(folder.checkpoint_steps(), default=0) > step
    again, why = verdict(status, result, has_progressed, retries - (0 if has_progressed else fruitless))
    if is_cancelled or job is None:
        again, why = False, "the job was cancelled" if is_cancelled else f"{why}, outside a SLURM job"
    print(f"{'Requeueing' if again else 'Not requeueing'}: {why}.", flush=True)
    if again and subprocess.run(["scontrol", "requeue", str(job)]).returncode:
        print("SLURM refused to requeue. Submit the job again to resume.", flush=True)
    by_result = {"finished": EXIT_FINISHED, "interrupted": EXIT_RESUMABLE}
    return by_result.get((result or {}).get("status", ""), status if status >= 0 else EXIT_FAILED)
