"""Starts the ranks, and starts them again on the hosts that are left, until the run ends."""

import os
import secrets
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from hvdtrain.cluster import lifeline
from hvdtrain.cluster.stop_request import stop_reason
from hvdtrain.config.units import counted
from hvdtrain.errors import EXIT_FAILED, EXIT_FINISHED, EXIT_RESUMABLE, InputError
from hvdtrain.launch.chronicle import Chronicle, say
from hvdtrain.launch.hosts import Hosts, Placement
from hvdtrain.launch.last_word import ENDED, LOST, NO_HOSTS, leave_last_word
from hvdtrain.launch.launchers import Launcher
from hvdtrain.launch.rank_group import LostRanks, RankGroup, end_process_tree
from hvdtrain.launch.subject import Subject
from hvdtrain.launch.whereabouts import Whereabouts
from hvdtrain.runs.folder import RunFolder, shared_memory_folder
from hvdtrain.runs.stop_calls import stop_calls_heard

HOSTS_CHANGED = "a change of the hosts"
_LOOK_SECONDS = 1.0
_MOST_PROBES_AT_ONCE = 32


@dataclass(frozen=True)
class Policy:
    ranks: int
    min_ranks: int
    retries: int  # Losses in a row without a new step.
    keeps_steps: bool
    keeps_every_step: bool  # Whether to keep each step, whatever that costs.
    start_seconds: float  # The time that all ranks have to connect.
    probe_seconds: float  # The time that a host has to start a trivial command.


class Healer:
    def __init__(
        self, subject: Subject, run_dir: Path, hosts: Hosts, launcher: Launcher, policy: Policy
    ) -> None:
        self._subject = subject
        self._run_dir = run_dir
        self._hosts = hosts
        self._launcher = launcher
        self._policy = policy
        self._token = secrets.token_hex(8)
        self._started = time.monotonic()
        self._chronicle = Chronicle(run_dir)
        self._clearing: list[threading.Thread] = []
        self._used_hosts: dict[str, None] = {}
        self._keepers: set[str] = set()  # The hosts whose memory has the kept step.
        self._file_fault = ""
        self._last_word = ENDED
        self._has_unsaved_step = False

    def _start(self, placement: Placement, program: list[str]) -> RankGroup:
        welcome = {
            "token": self._token,
            "keeps_steps": self._policy.keeps_steps,
            "keeps_every_step": self._policy.keeps_every_step,
            "furthest": self._chronicle.furthest,
            "is_restart": self._chronicle.has_incidents,
            "seconds": time.monotonic() - self._started,
        }
        return RankGroup(
            [*self._launcher.command(placement), sys.executable, "-m", *program],
            sum(placement.values()),
            self._hosts.is_local,
            welcome,
            self._subject.snapshot,
            self._policy.start_seconds,
            self._chronicle.hear,
        )

    def _look_at_hosts(self) -> None:
        try:
            self._hosts.look_again()
        except InputError as error:
            if str(error) != self._file_fault:
                say(f"warning: {error} The hosts stay as they were.")
            self._file_fault = str(error)

    def _train(self, placement: Placement) -> tuple[int | LostRanks, Whereabouts]:
        """Starts the ranks once, and returns how that start ended and where the ranks ran."""
        self._chronicle.ranks = sum(placement.values())
        self._used_hosts |= dict.fromkeys(placement)
        job = self._start(placement, ["hvdtrain", "train", *self._subject.words])
        looked = time.monotonic()
        try:
            while (outcome := job.poll()) is None:
                if reason := stop_reason():
                    job.stop(reason)
                elif time.monotonic() - looked > _LOOK_SECONDS:
                    looked = time.monotonic()
                    self._look_at_hosts()
                    if self._hosts.calls_for_change(placement):
                        job.stop(HOSTS_CHANGED)
            return outcome, Whereabouts(placement, job.hosts)
        finally:
            self._clearing.append(job.end())

    def _run_on(self, host: str, *program: str) -> bool:
        """Runs a program on the host, and returns whether it succeeded in time."""
        process = subprocess.Popen(
            [*self._launcher.command({host: 1}), *program],
            env={"PYTHONHASHSEED": "0", lifeline.VARIABLE: "", **os.environ},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        try:
            return process.wait(self._policy.probe_seconds) == 0
        except subprocess.TimeoutExpired:
            self._clearing.append(threading.Thread(target=end_process_tree, args=(process,)))
            self._clearing[-1].start()
            return False

    def _failing(self, hosts: list[str], *program: str) -> list[str]:
        with ThreadPoolExecutor(_MOST_PROBES_AT_ONCE) as pool:
            answers = list(pool.map(lambda host: self._run_on(host, *program), hosts))
        return [host for host, has_answered in zip(hosts, answers, strict=True) if not has_answered]

    def _judge(self, loss: LostRanks, placement: Placement, whereabouts: Whereabouts) -> None:
        """Blames the hosts of the lost ranks, and leaves out those that no longer answer."""
        suspects, has_any_called = whereabouts.hosts_of(loss.ranks), bool(whereabouts.by_rank)
        unreachable = [] if loss.kind == "died" else self._failing(sorted(suspects), "true")
        if not has_any_called and len(unreachable) in (0, len(placement)) and not self._chronicle.has_begun:
            self._last_word = NO_HOSTS
            raise InputError(
                f"No rank started under `{' '.join(self._launcher.command(placement)[:6])} ...`. See the "
                "launcher's message above, and check the hosts, --launcher and --mpi. If ranks are only "
                "slow to start, raise --start-timeout."
            )
        if has_any_called:  # Otherwise the launcher gave up on all for the sake of some.
            for host in suspects:
                self._hosts.blame(host)
        self._hosts.unreachable.update(unreachable)
        for host in unreachable:
            say(f"{host} does not answer, and is left out.")

    def _was_stopped_for_hosts(self) -> bool:
        result = RunFolder(self._run_dir).fits()[-1].last_result()
        return result is not None and result.reason == HOSTS_CHANGED and not stop_reason()

    def _save_kept_step(self) -> None:
        """Saves the step that hosts keep in memory, since ranks elsewhere or in a later job cannot see it."""
        hosts, self._keepers = sorted(self._keepers - self._hosts.unreachable), set()
        if not (hosts and self._policy.keeps_steps):
            return
        job = self._start(dict.fromkeys(hosts, 1), ["hvdtrain.train.rescue", str(self._run_dir)])
        try:
            while (outcome := job.poll()) is None:
                pass
        finally:
            self._clearing.append(job.end())
        self._has_unsaved_step = outcome != EXIT_FINISHED
        if self._has_unsaved_step:
            say(
                f"the kept step could not be saved. It stays in the memory of {' and '.join(hosts)}, and a "
                "start elsewhere resumes from the last checkpoint."
            )

    def _give_up(self, why: str, last_word: str) -> int:
        say(why)
        self._last_word = last_word
        self._save_kept_step()
        say("run the same command to resume.")
        return EXIT_RESUMABLE if last_word == ENDED else EXIT_FAILED

    def _ended(self, status: int) -> int:
        if status == EXIT_FINISHED or self._chronicle.has_resumed or not self._chronicle.has_incidents:
            return status
        if self._subject.is_script and status != EXIT_RESUMABLE:
            say("the script was run again from its top after the loss, and failed before training went on.")
        self._save_kept_step()
        return status

    def _heal(self) -> int:
        fruitless = 0
        while True:
            self._look_at_hosts()
            placement = self._hosts.placement()
            if (ranks := sum(placement.values())) < self._policy.min_ranks:
                why = f"the hosts have room for {counted(ranks, 'rank')}, below --min-ranks."
                return self._give_up(why, NO_HOSTS)
            if ranks < self._policy.ranks:
                say(f"the hosts have room for {ranks} of the {self._policy.ranks} ranks.")
            if self._keepers.isdisjoint(placement):
                self._save_kept_step()
            self._chronicle.new_start()
            outcome, whereabouts = self._train(placement)
            if self._chronicle.has_stepped:
                self._has_unsaved_step = False
                self._keepers = whereabouts.keepers()
            if outcome == EXIT_RESUMABLE and self._was_stopped_for_hosts():
                self._chronicle.note("the host file changed")
                self._keepers = set()  # The ranks have saved.
                continue
            if not isinstance(outcome, LostRanks):
                return self._ended(outcome)
            self._chronicle.note(outcome.what)
            self._judge(outcome, placement, whereabouts)
            fruitless = 0 if self._chronicle.has_progressed else fruitless + 1
            if reason := stop_reason():
                return self._give_up(f"stopping for {reason}.", ENDED)
            if fruitless > self._policy.retries:
                return self._give_up(
                    f"giving up, since {fruitless} starts in a row brought no new step.", LOST
                )

    def _clear_memory(self, status: int) -> None:
        memory = shared_memory_folder(self._token)
        # Ranks that end in order clear their own hosts' memory, but no other's.
        is_orderly = status in (EXIT_FINISHED, EXIT_RESUMABLE) and not self._chronicle.has_incidents
        if self._chronicle.has_begun and not (self._hosts.is_local or is_orderly):
            hosts = [host for host in self._used_hosts if host not in self._hosts.unreachable]
            self._failing(hosts, "rm", "-rf", str(memory))
        for thread in self._clearing:  # A rank that is still alive could write there again.
            thread.join()
        shutil.rmtree(memory, ignore_errors=True)

    def run(self) -> int:
        """Returns the run's exit status."""
        status = EXIT_FAILED
        try:
            with stop_calls_heard(self._run_dir):
                status = self._heal()
            return status
        finally:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            self._chronicle.write()
            leave_last_word(self._last_word)
            if not self._has_unsaved_step:
                self._clear_memory(status)
            for thread in self._clearing:
                thread.join()
