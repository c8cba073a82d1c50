"""One writer per folder, without flock, which many cluster file systems lack."""

import json
import os
import socket
import threading
import time
import uuid
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil

from hvdtrain.cluster.lifeline import launch_token
from hvdtrain.errors import InputError, RunError
from hvdtrain.files import read_json
from hvdtrain.retries import StorageError, read_retrying, retrying
from hvdtrain.runs.ownership.written import is_blank

TOUCH_SECONDS = 3.0
SILENCE_SECONDS = 30.0
_SURELY_DEAD_SECONDS = 900.0  # More than two hosts' clocks ever differ.


@dataclass(frozen=True)
class LockOwner:
    """The content of `lock.json`. All is None while the owner has made the file but not yet filled it."""

    host: str | None = None
    pid: int | None = None
    started: float | None = None
    table: str | None = None
    job: str | None = None
    token: str | None = None

    def refusal(self, folder: Path) -> InputError:
        """Returns the error for a command that needs the folder while this owner has it."""
        return InputError(
            f"{folder} is in use by process {self.pid} on {self.host}. Wait for that job, stop it, or choose "
            "another run_dir."
        )


def _process_table() -> str:
    """Names the set of process ids: a container or a rebooted host has another."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {Path('/proc/self/ns/pid').readlink()}"
    except OSError:
        return socket.gethostname()


def _start_of(process: psutil.Process) -> float:
    return process.create_time() - psutil.boot_time()  # Unmoved by changes of the clock.


def _runs_here(owner: LockOwner) -> bool | None:
    """Returns whether the owner's process lives, or None if it is not on this host."""
    if owner.table != _process_table() or owner.started is None:
        return None
    try:
        process = psutil.Process(owner.pid)
        return process.status() != psutil.STATUS_ZOMBIE and abs(_start_of(process) - owner.started) < 2
    except psutil.NoSuchProcess:
        return False


class FolderLock:
    """A file that names its owner, who keeps touching it. A dead owner's lock is taken over."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / "lock.json"
        self._prefix = f"{launch}:" if (launch := launch_token()) else ""
        self._token = self._prefix + uuid.uuid4().hex
        self._released = threading.Event()

    def _touched(self) -> float:
        def look() -> float:
            # Opening, unlike stat, makes NFS ask the server.
            with self.path.open("rb") as file:
                return os.fstat(file.fileno()).st_mtime

        return retrying(look, f"reading {self.path}")

    def _owner(self) -> LockOwner:
        try:
            return LockOwner(**read_json(self.path))
        except TypeError:
            return LockOwner()

    def is_foreign(self) -> bool:
        """Returns whether the user has a file under the lock's name.

        Our own file is whole, or was cut short by a kill.
        """
        if not os.path.lexists(self.path) or is_blank(self.path):
            return False
        if isinstance(record := read_json(self.path), dict):
            return not {"host", "table"} <= record.keys()
        try:
            return b'"host":' not in read_retrying(self.path)[:20]
        except FileNotFoundError:
            return False
        except IsADirectoryError:
            return True

    def holder(self) -> LockOwner | None:
        """Returns the owner if it seems to be alive, and otherwise None. It does not wait."""
        if self.is_foreign():
            return None
        with suppress(FileNotFoundError):
            owner = self._owner()
            alive = _runs_here(owner)
            if alive or (alive is None and time.time() - self._touched() < 2 * SILENCE_SECONDS):
                return owner
        return None

    def _is_alive(self, owner: LockOwner) -> bool:
        if (alive := _runs_here(owner)) is not None:
            return alive
        # Another host's clock cannot be trusted, so watch for a touch instead of judging the age.
        touched = self._touched()
        if time.time() - touched > _SURELY_DEAD_SECONDS:
            return False
        deadline = time.monotonic() + (SILENCE_SECONDS if owner.token else TOUCH_SECONDS + 1)
        while time.monotonic() < deadline:
            time.sleep(0.2)
            if self._touched() != touched:
                return True
        return False

    def acquire(self, ousts_own_launch: bool = True) -> None:
        """Takes the lock, or raises InputError if a live process holds it.

        `launch` ends one set of ranks before it starts the next, so by default the next set does not wait
        for the lock of the last.
        """
        retrying(lambda: self._take(ousts_own_launch), f"locking {self.path.parent}")
        threading.Thread(target=self._keep_touching, name="lock", daemon=True).start()

    def _take(self, ousts_own_launch: bool) -> None:
        while not self._create():
            with suppress(FileNotFoundError):
                owner = self._owner()
                if owner.token == self._token:  # An earlier try made the file, and then failed.
                    return
                is_of_own_launch = bool(self._prefix) and str(owner.token).startswith(self._prefix)
                if not (is_of_own_launch and ousts_own_launch) and self._is_alive(owner):
                    raise owner.refusal(self.path.parent)
                if self._owner() == owner:
                    self.path.unlink()

    def _create(self) -> bool:
        owner = LockOwner(
            host=socket.gethostname(),
            pid=os.getpid(),
            started=_start_of(psutil.Process()),
            table=_process_table(),
            job=os.environ.get("SLURM_JOB_ID"),
            token=self._token,
        )
        try:
            with self.path.open("x") as file:
                file.write(json.dumps(asdict(owner)))
        except FileExistsError:
            return False
        return True

    def _keep_touching(self) -> None:
        while not self._released.wait(TOUCH_SECONDS):
            with suppress(OSError):
                if self.is_held():
                    os.utime(self.path)

    def is_held(self) -> bool:
        return self._owner().token == self._token

    def verify(self) -> None:
        """Raises if another job took the folder while this one was suspended or cut off."""
        if not self.is_held():
            raise RunError(f"Another job has taken over {self.path.parent}, so this one stops writing to it.")

    def release(self) -> None:
        self._released.set()
        # A lock that is left behind is taken over, and an error here would hide the run's own.
        with suppress(StorageError):
            retrying(self._remove, f"removing {self.path}")

    def _remove(self) -> None:
        if self.is_held():
            self.path.unlink(missing_ok=True)
