"""Turns the steps that survived in a host's memory into checkpoints, from which a run resumes."""

import json
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hvdtrain.cluster.array_messages import json_bytes
from hvdtrain.cluster.cluster import Cluster
from hvdtrain.errors import InputError, RunError
from hvdtrain.runs.checkpoints.manifest import Manifest
from hvdtrain.runs.checkpoints.mirror import MirrorReader, clear_mirror, home_of, last_mirror_name, mirrors_of
from hvdtrain.runs.checkpoints.packing import unpacked
from hvdtrain.runs.checkpoints.store import Store
from hvdtrain.runs.folder import RunFolder
from hvdtrain.runs.lock import FolderLock


def _from_holder(read: Callable[[], np.ndarray], holder: int, cluster: Cluster) -> np.ndarray:
    own = read() if cluster.rank == holder else np.empty(0, np.uint8)
    return own if holder == 0 else cluster.concatenate_on_chief(own)


def _steps_to_save(held: list[int], saved: list[int]) -> list[int]:
    """Returns the held steps that are not on disk, or none if the disk has a step at least as new.

    They rise, since no checkpoint may name a best step that is not there.
    """
    return [step for step in held if step not in saved] if held[-1:] > saved[-1:] else []


class _Kept(NamedTuple):
    description: dict[str, Any]
    content: np.ndarray
    code: np.ndarray

    def save(self, store: Store, is_newest: bool, verify_lock: Callable[[], None]) -> None:
        manifest = Manifest.model_validate(self.description["manifest"])
        values = unpacked(self.content, self.description["places"])
        try:
            store.save(values, manifest, self.code.tobytes(), verify_lock)
            if is_newest:
                store.retain(manifest.definition.config["checkpoint"]["keep"], manifest.best_steps)
        except OSError as error:
            raise InputError(f"Saving step {manifest.step} in {store.path} failed ({error}).") from None


def _mirrors_of_other_fits(folder: RunFolder) -> list[str]:
    """Returns the mirrors of the script's other fits, which must not be cleared.

    A script that runs again passes through its finished fits before it reaches the one that was killed.
    """
    return [last_mirror_name(fit) for fit in folder.first_fit.fits() if fit != folder]


def recover(cluster: Cluster, run_dir: str, verify_lock: Callable[[], None] = lambda: None) -> int | None:
    """Saves the steps that hosts have kept as checkpoints, and returns the newest kept step.

    All ranks call it, once rank 0 has the folder. A script's helpers do so without `verify_lock`.
    It also clears what hosts have kept of earlier attempts, or of an earlier folder at the same path.
    """
    folder = RunFolder(Path(run_dir))
    home = cluster.from_chief(lambda: home_of(folder))
    mirrors = mirrors_of(home) if cluster.local_rank == 0 else {}
    if not cluster.max(bool(mirrors)):
        return None
    store = Store(folder.checkpoints)
    name, saved, spared = cluster.from_chief(
        lambda: (last_mirror_name(folder), store.steps(), _mirrors_of_other_fits(folder))
    )
    held = cluster.gather(MirrorReader(mirrors[name]).needed_steps() if name in mirrors else [])
    holder = max(range(cluster.size), key=lambda rank: held[rank][-1:])
    newest = max(held[holder], default=None)

    def mirror() -> MirrorReader:
        return MirrorReader(mirrors[name])

    def save(step: int) -> None:
        text = _from_holder(lambda: json_bytes(mirror().description(step)), holder, cluster)
        content = _from_holder(lambda: mirror().content(step), holder, cluster)
        code = _from_holder(lambda: mirror().code(), holder, cluster)
        cluster.from_chief(
            lambda: _Kept(json.loads(text.tobytes()), content, code).save(store, step == newest, verify_lock)
        )

    for step in _steps_to_save(held[holder], saved):
        save(step)
    for used in mirrors.keys() - set(spared):
        clear_mirror(mirrors[used])
    return newest


def save_without_launch(kept_in: Path, folder: RunFolder, lock: FolderLock) -> None:
    """Saves this host's kept steps when `launch` is lost too, since the next job may run on other hosts.

    One rank of a keeping host calls it.
    The host may only be cut off, so it writes nothing while the folder has a live owner or a later attempt.
    """
    store = Store(folder.checkpoints)
    with suppress(RunError, OSError), ExitStack() as cleanup:
        if last_mirror_name(folder) != kept_in.name:
            return
        if not lock.is_held():
            lock.acquire(ousts_own_launch=False)
        cleanup.callback(lock.release)
        if last_mirror_name(folder) != kept_in.name:  # It may have waited long for the lock.
            return
        mirror = MirrorReader(kept_in)
        steps = _steps_to_save(mirror.needed_steps(), store.steps())
        for step in steps:
            kept = _Kept(mirror.description(step), mirror.content(step), mirror.code())
            kept.save(store, step == steps[-1], lock.verify)
        clear_mirror(kept_in)
