"""The hosts that a run may use, and which of them get its ranks."""

import math
import os
import re
import socket
import subprocess
from collections import Counter
from pathlib import Path

from hvdtrain.errors import InputError
from hvdtrain.text import decode_settings

LOCAL = "localhost"
Placement = dict[str, int]  # Each host's number of ranks, which follow one another in this order.
_ENTRY = re.compile(r"(\w[\w.-]*)(?::(\d+)|\s+slots\s*=\s*(\d+))?(?:\s+max[_-]slots\s*=\s*\d+)?")
_MOST_FAILURES = 2


def is_this_host(name: str) -> bool:
    """Returns whether a scheduler's name stands for this host. After salloc, the shell may be on another."""
    is_slurms_name = name == os.environ.get("SLURMD_NODENAME")
    return is_slurms_name or name.partition(".")[0] in (LOCAL, socket.gethostname().partition(".")[0])


def by_rank(placement: Placement) -> list[str]:
    return [host for host, count in placement.items() for _ in range(count)]


def parse_hosts(text: str, path: Path) -> dict[str, int | None]:
    """Returns each host's slots, or None for a bare name. It reads Open MPI's, MPICH's and PBS's notation."""
    slots: dict[str, int | None] = {}
    for number, line in enumerate(text.splitlines(), 1):
        if not (line := line.partition("#")[0].strip()):
            continue
        if not (entry := _ENTRY.fullmatch(line)):
            raise InputError(f'{path}, line {number}: "{line[:80]}" should be HOST, HOST:4 or HOST slots=4.')
        name, count = entry[1], entry[2] or entry[3]
        if name in slots:
            slots[name] = (slots[name] or 1) + int(count or 1)
        else:
            slots[name] = int(count) if count else None
    return slots


def _read_hosts(path: Path) -> dict[str, int | None]:
    try:
        return parse_hosts(decode_settings(path.read_bytes(), path), path)
    except OSError as error:
        raise InputError(f"--hostfile: cannot read {path}: {error.strerror}.") from None


def _slurm_hosts() -> dict[str, int | None]:
    command = ["scontrol", "show", "hostnames", os.environ["SLURM_JOB_NODELIST"]]
    names = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    per_node = os.environ.get("SLURM_NTASKS_PER_NODE")
    return dict.fromkeys(names, int(per_node) if per_node else None)


def _scheduled_hosts() -> dict[str, int | None]:
    if "SLURM_JOB_NODELIST" in os.environ:
        return _slurm_hosts()
    return _read_hosts(Path(os.environ["PBS_NODEFILE"])) if "PBS_NODEFILE" in os.environ else {}


def allocated_hosts() -> dict[str, int | None]:
    """Returns the hosts of the job that this process is in, each with its tasks if the job says them."""
    hosts = _scheduled_hosts()
    # SLURM writes 4(x2),3 for two hosts with four tasks and one with three.
    counts = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_TASKS_PER_NODE", ""))
    tasks = [int(count) for count, times in counts for _ in range(int(times or 1))]
    is_asked_for = "SLURM_NTASKS" in os.environ  # Otherwise SLURM counts each core as a task.
    return dict(zip(hosts, tasks, strict=True)) if is_asked_for and len(tasks) == len(hosts) else hosts


class Hosts:
    """The hosts of a run: those of a host file, which may change, or the scheduler's, or only this host."""

    def __init__(self, file: Path | None, ranks: int, min_ranks: int) -> None:
        self._file = file
        self._ranks = ranks
        self._min_ranks = min_ranks
        self._failures: Counter[str] = Counter()
        self.unreachable: set[str] = set()
        self._listed = _read_hosts(file) if file else _scheduled_hosts() or {LOCAL: ranks}
        if not self._listed:
            raise InputError(f"--hostfile: {file} names no host.")
        self._even_share = math.ceil(ranks / len(self._listed))
        self.is_local = file is None and list(self._listed) == [LOCAL]

    def look_again(self) -> None:
        """Reads the host file again. A host that is taken out of the file and put back starts afresh."""
        if self._file and (listed := _read_hosts(self._file)):
            self._listed = listed
            self.unreachable &= listed.keys()
            self._failures = Counter({name: self._failures[name] for name in listed})

    def blame(self, host: str) -> None:
        self._failures[host] += 1

    def _placed_on(self, names: list[str]) -> Placement:
        placement = {}
        left = self._ranks
        for name in names:
            slots = self._listed[name]
            if count := min(left, self._even_share if slots is None else slots):
                placement[name] = count
                left -= count
        return placement

    def placement(self) -> Placement:
        """Returns how many ranks each host gets.

        Hosts that have never failed come first. A host that has failed twice is used only if the run needs
        it.
        """
        usable = [name for name in self._listed if name not in self.unreachable]
        usable.sort(key=self._failures.__getitem__)
        trusted = self._placed_on([name for name in usable if self._failures[name] < _MOST_FAILURES])
        return trusted if sum(trusted.values()) >= self._min_ranks else self._placed_on(usable)

    def calls_for_change(self, placement: Placement) -> bool:
        """Returns whether the file now allows more ranks, or has lost a host that is in use."""
        ranks = sum(self.placement().values())
        has_lost = not placement.keys() <= self._listed.keys()
        return ranks > sum(placement.values()) or (has_lost and ranks >= self._min_ranks)
