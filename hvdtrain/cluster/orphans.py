"""Keeping ranks and their launcher from outliving each other.

Over MPI, `horovodrun` turns into a shell whose child is mpirun. Killing that shell reaches no rank.
Only that shell is watched: the one that started it may leave, as it does under nohup.
"""

import os
import subprocess
import sys
import threading
import time
from contextlib import suppress

import psutil

from hvdtrain.cluster.placement import MPIRUN_NAMES
from hvdtrain.cluster.stop_request import request_stop

_END_LAUNCHER = """
import sys, psutil
launcher = psutil.Process(int(sys.argv[1]))
for seconds, end in ((10, launcher.terminate), (2, launcher.terminate), (5, launcher.kill)):
    if psutil.wait_procs([launcher], seconds)[1]:
        end()
"""


def _horovodrun_shell() -> psutil.Process | None:
    with suppress(psutil.Error):
        for process in psutil.Process().parents():
            words = process.cmdline()
            if words[1:2] == ["-c"] and words[-1].startswith(
                ("mpirun --allow-run-as-root --tag-output", "mpirun -l ")
            ):
                return process
    return None


def _wait_for_death(shell: psutil.Process) -> None:
    with suppress(psutil.Error):
        while shell.is_running() and shell.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.3)
    request_stop("horovodrun was killed")


def stop_when_orphaned() -> None:
    if shell := _horovodrun_shell():
        threading.Thread(target=_wait_for_death, args=(shell,), name="orphan-watch", daemon=True).start()


def end_mpirun_if_it_lingers(status: int) -> None:
    """After its ranks have left, mpirun waits without limit for a host that it cannot reach."""
    with suppress(psutil.Error, OSError):
        if psutil.Process(os.getppid()).name().startswith(MPIRUN_NAMES):
            subprocess.Popen(
                [sys.executable, "-c", _END_LAUNCHER, str(os.getppid())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
