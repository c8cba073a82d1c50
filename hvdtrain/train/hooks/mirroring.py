"""Under `hvdtrain launch`: keeping each step in the memory of two hosts, and saying how far the run is."""

import base64
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from hvdtrain.cluster import lifeline
from hvdtrain.cluster.devices import own_gpu
from hvdtrain.runs.checkpoints.manifest import Manifest
from hvdtrain.runs.checkpoints.mirror import (
    MirrorWriter,
    clear_mirror,
    clear_stale_mirrors,
    home_of,
    mirror_folder,
)
from hvdtrain.runs.checkpoints.packing import Packing
from hvdtrain.runs.checkpoints.recovery import save_without_launch
from hvdtrain.runs.checkpoints.variables import Variables
from hvdtrain.runs.folder import RunFolder
from hvdtrain.runs.lock import FolderLock
from hvdtrain.train.hook import Hook
from hvdtrain.train.hooks.saving import is_permanent
from hvdtrain.train.resuming.definition import Recorded
from hvdtrain.train.run import Run
from hvdtrain.train.step.copies import Copies

_CONSEQUENCE = ", so a loss may take the run back to its last checkpoint"
_SHARE_OF_TIME = 0.03  # For copies off a GPU, which take longer than many a step.
_LONGEST_STRIDE = 1000


def stride_for(copy_seconds: float, step_seconds: float) -> int:
    """Returns how many steps must pass for a copy of the state to take a small share of the time."""
    return max(1, min(math.ceil(copy_seconds / _SHARE_OF_TIME / step_seconds), _LONGEST_STRIDE))


class _Keeper:
    """Every rank has one. Each has the whole state, but only rank 0 has the hooks'."""

    def __init__(
        self,
        copies: Copies,
        token: str,
        name: str,
        run_dir: str,
        variables: Any = None,
        recorded: Any = None,
        lock: FolderLock | None = None,
    ) -> None:
        self._cluster = cluster = copies.cluster
        folder = RunFolder(Path(run_dir))
        self._variables = variables
        self._writer: MirrorWriter | None = None
        self._has_failed = False
        self._array_names: set[str] = set()

        def what_rank_0_knows() -> list[Any]:
            code = base64.b64encode(recorded.code).decode()
            return [home_of(folder), recorded.definition.model_dump_json(), code, [*variables.by_name]]

        home, definition, code, names = cluster.from_chief(what_rank_0_knows)
        self._mirror = mirror_folder(token, home, name)
        by_name = dict(zip(names, copies.variables(lambda: variables.by_name.values()), strict=True))
        keepers = list(dict.fromkeys(cluster.hosts))[: lifeline.KEEPING_HOSTS]
        self._has_second_keeper = len(keepers) > 1
        host = cluster.hosts[cluster.rank]
        if host not in keepers:
            return
        rank_on_host = cluster.hosts[: cluster.rank].count(host)
        packing = Packing(by_name, rank_on_host, cluster.hosts.count(host))
        self._writer = MirrorWriter(self._mirror, packing, rank_on_host == 0)
        if rank_on_host == 0:
            clear_stale_mirrors()
            lock = lock or FolderLock(folder.path)
            lifeline.set_last_resort(partial(save_without_launch, self._mirror, folder, lock))
        with self._noting_failure():
            self._writer.open(definition, base64.b64decode(code))

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._writer, self._has_failed = None, True
            lifeline.tell(
                warning=f"steps cannot be kept in {self._mirror.parents[2]} ({error.strerror})"
                f"{_CONSEQUENCE}. Give that folder room for four copies of the state."
            )

    def _new_arrays(self, kinds: dict[str, Any]) -> dict[str, np.ndarray]:
        """Those of rank 0 that the step before lacked."""
        cluster = self._cluster
        names = [name for name in kinds if name not in self._array_names]
        self._array_names = set(kinds)
        own = self._variables.beside_variables() if cluster.rank == 0 else {}
        if not self._has_second_keeper:
            return {name: own[name] for name in names if name in own}
        arrays = {}
        for name in names:
            dtype, shape = kinds[name]
            arrays[name] = cluster.broadcast_array(own[name] if name in own else np.empty(shape, dtype))
        return arrays

    def keep(self, describe: Callable[[], dict[str, Any]] = dict) -> int:
        """Keeps the step that has just ended. Returns after how many to do so again, or 0 if it failed."""
        cluster = self._cluster
        described = describe() if cluster.rank == 0 else {}
        began = time.perf_counter()
        if self._writer:
            with self._noting_failure():
                self._writer.copy_share()
        # This is also the sign that all shares are there.
        has_failed, seconds = cluster.max([self._has_failed, time.perf_counter() - began])
        if has_failed:
            self._writer = None
            clear_mirror(self._mirror)
            return 0
        described = cluster.broadcast(described)
        arrays = self._new_arrays(described["arrays"])
        if self._writer:
            with self._noting_failure():
                self._writer.commit(described, arrays)
        return stride_for(seconds, described["step_seconds"]) if own_gpu() else 1


class Mirroring(Hook):
    """After all hooks but the saving."""

    def __init__(
        self,
        token: str,
        name: str,
        folder: RunFolder,
        lock: FolderLock,
        variables: Variables,
        recorded: Recorded,
        manifest: Callable[[Run, bool], Manifest],
    ) -> None:
        self._token = token
        self._name = name  # Of this attempt's mirror.
        self._folder = folder
        self._lock = lock  # Only rank 0 has acquired it.
        self._variables = variables
        self._recorded = recorded
        self._manifest = manifest
        self._keeper: _Keeper | None = None
        self.seconds = 0.0  # Spent on keeping steps.
        self._last_permanent: list[int] = []
        self._last_step_ended: float | None = None
        self._stride = 1  # One in so many steps is kept.
        self._has_told_stride = False

    def start(self, run: Run) -> None:
        self._kept_step, self._kept_at = run.progress.step, time.perf_counter()
        if not lifeline.keeps_steps():
            return
        if not all(found.shape.is_fully_defined() for found in self._variables.by_name.values()):
            lifeline.tell(warning=f"steps cannot be kept, since a variable has no fixed shape{_CONSEQUENCE}.")
            return
        copies = run.step.copies
        own = {"variables": self._variables, "recorded": self._recorded, "lock": self._lock}
        self._keeper = copies.made_on_all_ranks(
            _Keeper, copies, self._token, self._name, str(self._folder.path), **own
        )

    def _described(self, run: Run) -> dict[str, Any]:
        """The pinned steps may not be on disk yet."""
        permanent = is_permanent(run.config.checkpoint.permanent, run.progress)
        if permanent:
            self._last_permanent = [run.progress.step]
        manifest = self._manifest(run, permanent)
        seconds, steps = time.perf_counter() - self._kept_at, run.progress.step - self._kept_step
        arrays = self._variables.beside_variables()
        return {
            "manifest": manifest.model_dump(exclude={"definition"}),
            "step_seconds": seconds / steps,
            "pinned": [*manifest.best_steps, *self._last_permanent],
            "arrays": {name: [array.dtype.name, array.shape] for name, array in arrays.items()},
        }

    def _is_due(self, run: Run) -> bool:
        """A step that a later manifest may name is always kept."""
        step = run.progress.step
        is_best = run.best is not None and run.best["step"] == step
        is_named = is_best or is_permanent(run.config.checkpoint.permanent, run.progress)
        return is_named or step - self._kept_step >= self._stride

    def _keep(self, run: Run) -> None:
        run.settle()
        run.step.clock.charge("other")
        describe = partial(self._described, run)
        self._stride = run.step.copies.on_all_ranks(_Keeper.keep, self._keeper, describe=describe)
        self._kept_step, self._kept_at = run.progress.step, time.perf_counter()
        self.seconds += run.step.clock.charge("checkpoint")
        if not self._stride:
            self._keeper = None
        elif self._stride > 1 and not self._has_told_stride:
            self._has_told_stride = True
            run.reporter.note(
                f"A copy off the GPU is slow, so healing keeps about one step in {self._stride:,}."
            )

    def after_step(self, run: Run) -> None:
        # A run that is cut off while it ends takes its last step again, and so ends as an unbroken one.
        if self._keeper and not run.is_finished and self._is_due(run):
            self._keep(run)
        if run.cluster.rank == 0:
            now = time.monotonic()
            # The first step compiles, which is part of starting.
            lifeline.tell_step(run.progress.step, now - (self._last_step_ended or now))
            self._last_step_ended = now
