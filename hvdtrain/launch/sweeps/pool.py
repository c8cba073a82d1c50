"""Keeping each slot of devices busy with one trial."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from hvdtrain.cluster.placement import child_environment, mpirun_command, usable_cores
from hvdtrain.cluster.stop_request import catch_signals, clear_stop, stop_reason
from hvdtrain.config import snapshot
from hvdtrain.files import write_json
from hvdtrain.launch.sweeps.gpus import gpu_names
from hvdtrain.launch.sweeps.plan import Trial
from hvdtrain.launch.sweeps.sweep_settings import Slot
from hvdtrain.runs.stop_calls import CALL_SECONDS, StopCaller
from hvdtrain.runs.trial_outcome import exit_file, trial_outcome

_PR_SET_PDEATHSIG = 1
_SAVE_SECONDS = 120.0
_prctl = getattr(ctypes.CDLL(None), "prctl", None)


@dataclass(frozen=True)
class _Running:
    trial: Trial
    devices: Slot
    process: subprocess.Popen[bytes]


def _stop_with_parent() -> None:
    """Even a sweep that is killed outright makes its trials save and leave."""
    if _prctl:
        _prctl(_PR_SET_PDEATHSIG, int(signal.SIGUSR1))


def _start(
    trial: Trial, devices: Slot, threads: int, gpus: dict[int, str], snapshot_file: Path
) -> subprocess.Popen[bytes]:
    environment = child_environment() | {snapshot.VARIABLE: str(snapshot_file)}
    if devices[0] is not None:
        names = [gpus[device] for device in devices if isinstance(device, int)]
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(names)
    command = [sys.executable, "-m", "hvdtrain", "train", str(trial.config_file)]
    if not (trial.settings.get("threads") or trial.settings.get("exact")):
        command.append(f"threads={threads}")
    if len(devices) > 1:
        command = mpirun_command(len(devices)) + command
    exit_file(trial.path).unlink(missing_ok=True)
    with (trial.path / "stdout.log").open("ab") as output, (trial.path / "stderr.log").open("ab") as errors:
        return subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=errors,
            env=environment,
            start_new_session=True,  # Ctrl-C then reaches the sweep alone, which stops its trials in order.
            preexec_fn=_stop_with_parent,
        )


def _stop_all(running: list[_Running]) -> None:
    processes = [entry.process for entry in running]
    callers = [StopCaller(entry.trial.path) for entry in running]
    try:
        deadline = time.monotonic() + _SAVE_SECONDS
        while any(process.poll() is None for process in processes) and time.monotonic() < deadline:
            for caller in callers:
                caller.call()
            time.sleep(CALL_SECONDS)
    finally:
        for caller in callers:
            caller.close()
        for process in processes:
            if process.poll() is None:
                with suppress(psutil.Error):
                    for child in psutil.Process(process.pid).children(recursive=True):
                        os.kill(child.pid, signal.SIGKILL)
                process.kill()
                process.wait()


def _record_end(ended: _Running, say: Callable[[str], None]) -> None:
    write_json(exit_file(ended.trial.path), ended.process.returncode)
    outcome = trial_outcome(ended.trial.path)
    cause = f": {outcome.cause}" if outcome.cause else ""
    say(f"{outcome.status}: {ended.trial}{cause}")


def _next_trial(waiting: deque[Trial]) -> Trial | None:
    """Takes the first that no process holds. A killed sweep's trial may still be saving."""
    for _ in range(len(waiting)):
        if trial_outcome(waiting[0].path).status != "running":
            return waiting.popleft()
        waiting.rotate(-1)
    return None


def run_pool(trials: list[Trial], slots: list[Slot], snapshot_file: Path, say: Callable[[str], None]) -> None:
    """Returns when every trial has ended, or when a signal has stopped those under way."""
    waiting = deque(trials)
    free = deque(slots)
    gpus = gpu_names(slots)
    running: list[_Running] = []
    threads = max(1, len(usable_cores()) // sum(map(len, slots)))
    restore_signals = catch_signals()
    try:
        while (waiting or running) and not stop_reason():
            for ended in [entry for entry in running if entry.process.poll() is not None]:
                running.remove(ended)
                free.append(ended.devices)
                _record_end(ended, say)
            while free and (trial := _next_trial(waiting)):
                devices = free.popleft()
                running.append(_Running(trial, devices, _start(trial, devices, threads, gpus, snapshot_file)))
                say(f"started: {trial}")
            time.sleep(0.05)
    finally:
        try:
            _stop_all(running)
        finally:
            restore_signals()
            clear_stop()
