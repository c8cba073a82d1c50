"""Starting a contender, and giving it turns. In between it is suspended, and takes no time."""

import json
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from benchmarks.harness import ROOT


class GaveUpError(Exception):
    pass


class Contender:
    """The constructor returns after its first step."""

    def __init__(
        self,
        command: Sequence[str],
        model: str,
        settings: Mapping[str, Any],
        processes: int,
        patience: float,
        checkout: Path = ROOT,
    ) -> None:
        self.megabytes = 0.0  # The highest peak of any of its processes.
        self._scratch = tempfile.TemporaryDirectory()
        self._log = Path(self._scratch.name, "log")
        self._sockets: list[socket.socket] = []
        self._processes: list[psutil.Process] = []
        address = Path(self._scratch.name, "referee")
        with socket.socket(socket.AF_UNIX) as server, self._log.open("w") as log:
            server.bind(str(address))
            server.listen()
            started = time.monotonic()
            self._job = subprocess.Popen(
                [*command, model, str(address), json.dumps(settings)],
                cwd=checkout,
                env=os.environ | {"HVDTRAIN_CACHE": self._scratch.name, "PYTHONPATH": str(checkout)},
                stdout=log,
                stderr=subprocess.STDOUT,
            )
            self._accept(server, processes, started + patience)
        self._ranks = [connection.makefile("rw") for connection in self._sockets]
        self._await_reports()
        self.first_step_seconds = time.monotonic() - started

    def _accept(self, server: socket.socket, processes: int, deadline: float) -> None:
        server.settimeout(1)
        while len(self._sockets) < processes:
            if self._job.poll() is not None or time.monotonic() > deadline:
                raise self._given_up()
            with suppress(TimeoutError):
                self._sockets.append(server.accept()[0])
                self._sockets[-1].settimeout(max(deadline - time.monotonic(), 1))

    def _given_up(self) -> GaveUpError:
        printed = f"{self._job.args!r}\n{self._log.read_text()[-2000:]}"
        self.kill()
        return GaveUpError(printed)

    def _await_reports(self) -> float:
        try:
            reports = [json.loads(rank.readline()) for rank in self._ranks]
        except (TimeoutError, ValueError):
            raise self._given_up() from None
        self._processes = [psutil.Process(report["pid"]) for report in reports]
        for process in self._processes:
            process.suspend()
        self.megabytes = max(report["megabytes"] for report in reports)
        return max(report["milliseconds"] for report in reports)

    def _send(self, steps: int) -> None:
        for process in self._processes:
            process.resume()
        for rank in self._ranks:
            print(steps, file=rank, flush=True)

    def turn(self, steps: int) -> float:
        """Milliseconds per step."""
        try:
            self._send(steps)
        except (BrokenPipeError, psutil.NoSuchProcess):
            raise self._given_up() from None
        return self._await_reports()

    def finish(self) -> None:
        """Lets it end by itself, which for hvdtrain includes a checkpoint."""
        self._send(0)
        self._job.wait(300)
        self._scratch.cleanup()

    def kill(self) -> None:
        with suppress(psutil.NoSuchProcess):
            for process in psutil.Process(self._job.pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        self._job.kill()
        self._job.wait()
        self._scratch.cleanup()
