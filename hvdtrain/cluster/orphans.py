"""Noticing that `horovodrun` was killed.

Over MPI it turns into a shell whose child is mpirun. Killing that shell reaches no rank. Only that shell
is watched: the one that started it may leave, as it does under nohup.
"""

import threading
import time
from contextlib import suppress

import psutil

from hvdtrain.core.stop_request import request_stop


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
