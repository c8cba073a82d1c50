"""Starting real jobs, always with a time limit."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import ClassVar

import psutil

from hvdtrain.cluster.placement import mpirun_command
from hvdtrain.cluster.simulated_gpu import SWITCH

ROOT = Path(__file__).parents[2]
HVDTRAIN = [sys.executable, "-m", "hvdtrain"]
# The steps are tiny and many, so compiling them well would take most of the time.
ON_SIMULATED_GPU = {
    SWITCH: "1",
    "XLA_FLAGS": "--xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false",
}
HOROVODRUN = str(Path(sys.executable).with_name("horovodrun"))


def launcher(ranks, kind="mpirun"):
    if kind == "mpirun":
        return mpirun_command(ranks) if ranks > 1 else []
    return [HOROVODRUN, "-np", str(ranks), *(["--gloo"] if kind == "gloo" else [])]


def environment(**extra):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    # Without what hvdtrain has set in this process, a job starts as from a user's shell.
    inherited = {key: value for key, value in os.environ.items() if not key.startswith(("TF_", "HOROVOD_"))}
    return {**inherited, "PYTHONPATH": str(ROOT), "PATH": path, **extra}


def wait_until(condition, seconds=120, what=""):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"timed out {what() if callable(what) else what}"
        time.sleep(0.05)
    return found


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Job:
    started: ClassVar[list] = []

    def __init__(self, command, cwd=None, outlives_test=False, **extra):
        self._log = tempfile.NamedTemporaryFile("a")  # noqa: SIM115
        self.process = subprocess.Popen(
            [str(word) for word in command],
            cwd=cwd,
            env=environment(**extra),
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            process_group=0,  # In a session of its own, it would get a share of the cores even to spin.
        )
        self._known = {psutil.Process(self.process.pid)}
        if not outlives_test:
            Job.started.append(self)

    @property
    def output(self):
        return Path(self._log.name).read_text(errors="replace")

    def family(self):
        """Every process seen under this job that is still alive, orphans too."""
        for process in list(self._known):
            with suppress(psutil.Error):
                self._known.update(process.children(recursive=True))
        return [process for process in self._known if is_alive(process)]

    def ranks(self):
        found = {}
        for process in self.family():
            with suppress(psutil.Error):
                variables = process.environ()
                rank = variables.get("OMPI_COMM_WORLD_RANK") or variables.get("HOROVOD_RANK")
                if rank and process.name().startswith("python"):
                    found[int(rank)] = process
        return found

    def wait_for_step(self, run_dir, step):
        def reached():
            assert self.process.poll() is None, self.output
            return any(row["step"] >= step for row in rows(run_dir))

        wait_until(reached, what=lambda: self.output)
        self.family()

    def wait(self, status=None, seconds=240):
        wait_until(lambda: self.process.poll() is not None, seconds, lambda: self.output)
        assert status is None or self.process.returncode == status, (
            f"{self.process.returncode}: {self.output}"
        )
        return self

    def kill(self):
        for process in self.family():
            with suppress(psutil.Error):
                process.kill()
        self.process.wait()

    @classmethod
    def kill_all(cls):
        while cls.started:
            cls.started.pop().kill()


def start(*arguments, ranks=1, kind="mpirun", **options):
    return Job([*launcher(ranks, kind), *HVDTRAIN, *arguments], **options)


def run(*arguments, status=0, **options):
    return start(*arguments, **options).wait(status).output


def read_json_lines(path):
    """Every whole row. A killed writer, or a live one, may leave half a line."""
    found = []
    with suppress(FileNotFoundError):
        for line in path.read_bytes().splitlines():
            with suppress(ValueError):
                found.append(json.loads(line))
    return found


def rows(run_dir, having="step"):
    return [row for row in read_json_lines(Path(run_dir, "metrics.jsonl")) if having in row]


def history(run_dir):
    """The rows without their timings."""
    steady = ("step", "epoch", "lr", "train_", "valid_", "grad_norm", "tokens", "skipped")
    return [{key: value for key, value in row.items() if key.startswith(steady)} for row in rows(run_dir)]


def result(run_dir):
    return json.loads(Path(run_dir, "result.json").read_text())
