"""Keeps each slot busy with one trial."""

import time
from collections import Counter, deque
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path

from hvdtrain.cluster.stop_request import catch_signals, clear_stop, stop_reason
from hvdtrain.errors import RunError
from hvdtrain.files import read_json, write_json
from hvdtrain.launch.sweeps.agenda import Agenda
from hvdtrain.launch.sweeps.slots import TrialSlot
from hvdtrain.launch.sweeps.trial_process import Starting, TrialProcess
from hvdtrain.runs.stop_calls import CALL_SECONDS, StopCaller
from hvdtrain.runs.sweep_plan import task_file
from hvdtrain.runs.trial_outcome import exit_file, label_of, trial_outcome

_SAVE_SECONDS = 120.0
_MOST_KILLS = 3  # A trial that is killed so often probably needs more memory than there is.


class HostsLostError(RunError):
    """Raised when no slot is left, so that only another allocation can go on."""


def _name_of(trial: Path) -> str:
    return f"{(read_json(task_file(trial.parent)) or {}).get('name', trial.parent.name)} ({label_of(trial)})"


class Pool:
    def __init__(
        self, agenda: Agenda, slots: list[TrialSlot], starting: Starting, say: Callable[[str], None]
    ) -> None:
        self._agenda = agenda
        self._free = deque(slots)
        self._starting = starting
        self._say = say
        self._running: list[TrialProcess] = []
        self._kills: Counter[Path] = Counter()
        self._fault = agenda.fault()

    def _record_end(self, ended: TrialProcess) -> None:
        write_json(exit_file(ended.path), ended.process.returncode)
        outcome = trial_outcome(ended.path)
        text = f"{'pruned' if outcome.is_pruned else outcome.status}: {_name_of(ended.path)}"
        if outcome.cause:
            text += f": {outcome.cause}"
        elif outcome.judged_by:
            best, step = outcome.values["best"], outcome.values["best_step"]
            text += f": best {outcome.judged_by[0]} {best:.4g}, at step {step:,}"
        self._say(text)
        self._agenda.note_end(ended.path)
        self._fault = self._agenda.fault()

    def _take_back(self, ended: TrialProcess) -> None:
        trial = ended.path
        if ended.has_lost_its_hosts:
            self._agenda.put_back(trial)
            self._say(
                f"lost its hosts, which get no further trial: {_name_of(trial)}. See {trial}/stderr.log"
            )
            return
        self._free.append(ended.slot)
        self._kills[trial] += ended.was_killed
        if ended.was_killed and self._kills[trial] < _MOST_KILLS:
            self._agenda.put_back(trial)
            self._say(f"was killed, and will resume: {_name_of(trial)}")
        else:
            self._record_end(ended)

    def _stop_all(self) -> None:
        callers = [StopCaller(own.path) for own in self._running]
        try:
            deadline = time.monotonic() + _SAVE_SECONDS
            while any(own.process.poll() is None for own in self._running) and time.monotonic() < deadline:
                for caller in callers:
                    caller.call()
                time.sleep(CALL_SECONDS)
        finally:
            for caller in callers:
                caller.close()
            for trial in self._running:
                trial.close()

    def _keep_busy(self) -> None:
        while not stop_reason():
            for ended in [own for own in self._running if own.process.poll() is not None]:
                self._running.remove(ended)
                with closing(ended):
                    self._take_back(ended)
            while self._free and not self._fault and (trial := self._agenda.take()):
                self._running.append(TrialProcess(trial, self._free.popleft(), self._starting))
                self._say(f"started: {_name_of(trial)}")
            if not self._running and self._fault:
                raise RunError(self._fault)
            if not self._running and not self._agenda:
                return
            if not self._running and not self._free:
                raise HostsLostError("The trials have lost all their hosts. Run the same command to resume.")
            time.sleep(0.05)

    def run(self) -> str | None:
        """Runs until every trial has ended, or until a stop. Returns the reason of that stop, or None."""
        with ExitStack() as cleanup:
            cleanup.callback(clear_stop)
            cleanup.callback(catch_signals())
            cleanup.callback(self._stop_all)
            self._keep_busy()
            return stop_reason()
