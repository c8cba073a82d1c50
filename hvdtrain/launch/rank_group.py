"""One start of the ranks: the launcher's process, and a line to each rank."""

import hashlib
import json
import os
import secrets
import selectors
import subprocess
import threading
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import psutil

from hvdtrain.cluster import lifeline
from hvdtrain.cluster.lines import Line, listen
from hvdtrain.config.snapshot import Snapshot
from hvdtrain.config.units import format_duration
from hvdtrain.errors import EXIT_FINISHED
from hvdtrain.launch.whereabouts import ReportedHost

_UNWATCHED_SECONDS = 900.0  # A rank may be silent for so long outside of training, as in a slow import.
_LEAVING_SECONDS = 30.0
_LAST_MESSAGES_SECONDS = 1.0
_POLL_SECONDS = 0.1


class LostRanks(NamedTuple):
    ranks: list[int]
    kind: str  # "died", "silent", "stuck", or "absent" for those that never called.
    what: str


class _Rank(Line):
    number = -1  # Until it has said hello.
    heard = 0.0
    timeout: float | None = None
    has_left = False


def end_process_tree(process: "subprocess.Popen[bytes]", is_ending: bool = False) -> None:
    """Ends the launcher's process and all its descendants.

    The launcher gets a moment to end its ranks on other hosts, and to clear its files away.
    """
    with suppress(psutil.Error):
        family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
        if is_ending:  # mpirun crashes on a TERM that comes while it aborts.
            with suppress(subprocess.TimeoutExpired):
                process.wait(3)
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(5)
        for member in family:
            with suppress(psutil.Error):
                member.kill()
    process.wait()


class RankGroup:
    """One start of the ranks, watched over a connection to each.

    `on_news` gets what the ranks say about the run. Each rank gets `welcome` and `snapshot` when it connects.
    """

    def __init__(
        self,
        command: list[str],
        size: int,
        is_local: bool,
        welcome: dict[str, Any],
        snapshot: Snapshot,
        start_seconds: float,
        on_news: Callable[[dict[str, Any]], None],
    ) -> None:
        self.hosts: dict[int, ReportedHost] = {}  # Of the ranks that have called.
        self._size = size
        self._welcome = welcome
        self._snapshot = zlib.compress(snapshot.to_bytes())
        self._start_seconds = start_seconds
        self._on_news = on_news
        self._secret = secrets.token_hex(16)
        self._ranks: dict[int, _Rank] = {}
        self._statuses: list[int] = []
        self._loss: LostRanks | None = None
        self._stop: str | None = None
        self._awake = 0.0  # Seconds that this process has run; a suspended job must not time itself out.
        self._ending_since: float | None = None
        self._listener, addresses = listen(is_local, size)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        invitation = {
            "addresses": addresses,
            "port": self._listener.getsockname()[1],
            "secret": self._secret,
            "snapshot": [len(self._snapshot), hashlib.sha256(self._snapshot).hexdigest()],
        }
        # With fixed hashes from the start, a script's ranks need not replace themselves.
        environment = {"PYTHONHASHSEED": "0", **os.environ, lifeline.VARIABLE: json.dumps(invitation)}
        # In a session of its own, where Ctrl-C does not make the launcher kill ranks that are saving.
        self._process = subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, start_new_session=True
        )

    def stop(self, reason: str) -> None:
        """Asks the ranks to save at the next step boundary and leave."""
        if self._stop is None:
            self._stop = reason
            for rank in self._ranks.values():
                rank.send(stop=reason)

    def _greet(self, rank: _Rank, hello: dict[str, Any]) -> bool:
        if not secrets.compare_digest(str(hello.get("secret")).encode(), self._secret.encode()):
            return False
        rank.number = hello["rank"]
        self._ranks[rank.number] = rank
        self.hosts[rank.number] = ReportedHost(hello["host"], hello["node"])
        rank.send(welcome=True, **self._welcome)
        with suppress(OSError):  # The rank then hangs up, and counts as lost.
            rank.socket.sendall(self._snapshot)
        if self._stop:
            rank.send(stop=self._stop)
        return True

    def _lose(self, number: int, kind: str, what: str) -> None:
        """Records a lost rank, unless a loss or an error is already known.

        Only the first sign counts, since the other ranks end because of it. After an error, all ranks end.
        """
        if self._loss is None and not any(self._statuses):
            host = self.hosts[number].name if number in self.hosts else "its host"
            self._loss = LostRanks([number], kind, f"rank {number} on {host} {what}")

    def _hang_up(self, rank: _Rank) -> None:
        self._selector.unregister(rank.socket)
        rank.socket.close()
        if self._ranks.pop(rank.number, None) and not rank.has_left:
            self._lose(rank.number, "died", "died")

    def _listen_to(self, rank: _Rank) -> None:
        messages = rank.receive()
        rank.heard = self._awake
        if messages and rank.number < 0 and not self._greet(rank, messages.pop(0)):
            messages = None
        if messages is None:
            self._hang_up(rank)
        for message in messages or ():
            if "timeout" in message:
                rank.timeout = message["timeout"]
            elif "lost" in message:
                silent = f"went silent for rank {rank.number}"
                words = {"died": "died", "stuck": "was stuck", "silent": silent}
                self._lose(message["lost"], message["kind"], words[message["kind"]])
            elif "status" in message or "leaving" in message:
                rank.has_left = True
                self._statuses.append(message.get("status", 0))
            else:
                self._on_news(message)

    def _serve(self, seconds: float) -> None:
        began = time.monotonic()
        for key, _ in self._selector.select(seconds):
            if key.data is None:
                with suppress(OSError):
                    caller = _Rank(self._listener.accept()[0])
                    caller.socket.settimeout(5)
                    self._selector.register(caller.socket, selectors.EVENT_READ, caller)
            else:
                self._listen_to(key.data)
        self._awake += min(time.monotonic() - began, 2)

    def _hear_last_messages(self) -> None:
        """Serves the ranks until all have hung up, for a moment at most."""
        deadline = self._awake + _LAST_MESSAGES_SECONDS
        while self._ranks and self._awake < deadline:
            self._serve(_POLL_SECONDS)

    def _check_silence(self) -> None:
        for rank in self._ranks.values():
            limit = rank.timeout or _UNWATCHED_SECONDS
            if self._awake - rank.heard > limit and not rank.has_left:
                self._lose(rank.number, "silent", f"was silent for {format_duration(limit)}")

    def _absent(self) -> LostRanks | None:
        numbers = [number for number in range(self._size) if number not in self.hosts]
        if not numbers:
            return None
        return LostRanks(numbers, "absent", f"{len(numbers)} of {self._size} ranks did not start")

    def _has_lingered(self) -> bool:
        """Returns whether the launcher still runs long after its ranks began to end.

        A launcher may wait for ever for a rank that was cut off while the job ended.
        """
        have_all_left = len(self.hosts) == self._size and all(rank.has_left for rank in self._ranks.values())
        if self._ending_since is None and (any(self._statuses) or have_all_left):
            self._ending_since = self._awake
        return self._ending_since is not None and self._awake - self._ending_since > _LEAVING_SECONDS

    def poll(self) -> int | LostRanks | None:
        """Waits a moment, and returns the run's exit status, the lost ranks, or None while all is well."""
        self._serve(_POLL_SECONDS)
        self._check_silence()
        if self._loss is None and self._awake > self._start_seconds:
            self._loss = self._absent()
        if self._loss or (self._process.poll() is None and not self._has_lingered()):
            return self._loss
        self._hear_last_messages()
        if status := next(filter(None, self._statuses), None):
            return self._loss or status
        if lost := self._loss or self._absent():
            return lost
        if not all(rank.has_left for rank in self._ranks.values()):
            return LostRanks([], "died", "the launcher ended while its ranks ran")
        return EXIT_FINISHED

    def end(self) -> threading.Thread:
        """Tells the ranks to exit, waits for those that answer, and returns a thread that ends the rest."""
        for rank in self._ranks.values():
            rank.send(exit=True)
        clearing = threading.Thread(target=end_process_tree, args=(self._process, True))
        clearing.start()
        self._hear_last_messages()
        for key in list(self._selector.get_map().values()):
            (key.data.socket if key.data else self._listener).close()
        self._selector.close()
        return clearing
