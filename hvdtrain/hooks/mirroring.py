"""Under `hvdtrain launch`: keeping each step in the memory of two hosts, and saying how far the run is."""

import base64
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from hvdtrain.checkpoint.definition import Recorded
from hvdtrain.checkpoint.manifest import Manifest
from hvdtrain.checkpoint.mirror import MirrorWriter, clear_mirrors, mirrors_of
from hvdtrain.cluster.cluster import Cluster
from hvdtrain.engine.hook import Hook
from hvdtrain.engine.run import Run
from hvdtrain.engine.variables import Variables
from hvdtrain.hooks.saving import is_permanent
from hvdtrain.runs.folder import RunFolder
from hvdtrain.system import lifeline


def _keepers(cluster: Cluster) -> list[int]:
    hosts = list(dict.fromkeys(cluster.hosts))[: lifeline.KEEPING_HOSTS]
    return [cluster.hosts.index(host) for host in hosts]


class Mirroring(Hook):
    """After all hooks but the saving. Every rank has the whole state, but only rank 0 has the hooks'."""

    def __init__(
        self,
        token: str,
        folder: RunFolder,
        variables: Variables,
        recorded: Recorded,
        manifest: Callable[[Run, bool], Manifest],
    ) -> None:
        self._mirrors = mirrors_of(token, folder.path)
        self._folder = folder
        self._variables = variables
        self._recorded = recorded
        self._manifest = manifest
        self._writer: MirrorWriter | None = None
        self._last_permanent: list[int] = []
        self._shared_arrays: set[str] = set()

    def start(self, run: Run) -> None:
        cluster, recorded = run.cluster, self._recorded
        self._last_step_ended: float | None = None
        keepers = _keepers(cluster)
        self._has_second_keeper = len(keepers) > 1
        if not lifeline.keeps_steps():
            return

        def what_rank_0_knows() -> list[Any]:
            code = base64.b64encode(recorded.code).decode()
            return [len(self._folder.attempts()), recorded.definition.model_dump_json(), code]

        attempt, definition, code = cluster.from_chief(what_rank_0_knows)
        if cluster.rank in keepers:
            try:
                self._writer = MirrorWriter(self._mirrors / str(attempt), definition, base64.b64decode(code))
            except OSError as error:
                self._give_up(error)

    def _give_up(self, error: OSError) -> None:
        self._writer = None
        clear_mirrors(self._mirrors)
        lifeline.tell(
            warning=f"steps cannot be kept in {self._mirrors.parents[1]} ({error.strerror}), so a loss may "
            "take the run back to its last checkpoint. Give that folder room for four copies of the state."
        )

    def _described(self, run: Run) -> dict[str, Any]:
        """The pinned steps may not be on disk yet."""
        permanent = is_permanent(run.config.checkpoint.permanent, run.progress)
        if permanent:
            self._last_permanent = [run.progress.step]
        manifest = self._manifest(run, permanent)
        attached = self._variables.attached
        return {
            "manifest": manifest.model_dump(exclude={"definition"}),
            "pinned": [*manifest.best_steps, *self._last_permanent],
            "attached": {name: [array.dtype.name, array.shape] for name, array in attached.items()},
        }

    def _share_attached(self, described: dict[str, Any], cluster: Cluster) -> None:
        """Callbacks' arrays are named by their content, so each travels once."""
        attached = self._variables.attached
        for name, (dtype, shape) in described.items():
            if name not in self._shared_arrays:
                shared = cluster.broadcast_array(
                    attached[name] if cluster.rank == 0 else np.empty(shape, dtype)
                )
                if self._writer:
                    attached[name] = shared
        self._variables.attached = {name: attached[name] for name in described if name in attached}
        self._shared_arrays = set(described)

    def _keep(self, run: Run) -> None:
        cluster = run.cluster
        described = self._described(run) if cluster.rank == 0 else {}
        if self._has_second_keeper:
            described = cluster.broadcast(described)
            self._share_attached(described["attached"], cluster)
        if self._writer:
            try:
                self._writer.write(self._variables.snapshot(), described["manifest"], described["pinned"])
            except OSError as error:
                self._give_up(error)

    def after_step(self, run: Run) -> None:
        # A run that is cut off while it ends takes its last step again, and so ends as an unbroken one.
        if lifeline.keeps_steps() and not run.is_finished:
            run.step.clock.charge("other")
            self._keep(run)
            run.step.clock.charge("checkpoint")
        if run.cluster.rank == 0:
            now = time.monotonic()
            # The first step compiles, which is part of starting.
            lifeline.tell(step=run.progress.step, seconds=now - (self._last_step_ended or now))
            self._last_step_ended = now
