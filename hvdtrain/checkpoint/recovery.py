"""Turning the steps that survived in a host's memory into checkpoints, from which a run resumes."""

import json
from collections.abc import Callable
from typing import Any

import numpy as np

from hvdtrain.checkpoint.manifest import Manifest
from hvdtrain.checkpoint.mirror import MirrorReader, clear_mirrors, mirrors_of
from hvdtrain.checkpoint.packing import unpacked
from hvdtrain.checkpoint.store import Store
from hvdtrain.cluster.cluster import Cluster
from hvdtrain.errors import InputError
from hvdtrain.runs.folder import RunFolder


def _from_holder(read: Callable[[], np.ndarray], holder: int, cluster: Cluster) -> np.ndarray:
    own = read() if cluster.rank == holder else np.empty(0, np.uint8)
    return own if holder == 0 else cluster.concatenate_on_chief(own)


def _as_bytes(value: Any) -> np.ndarray:
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


def recover(token: str, folder: RunFolder, verify_lock: Callable[[], None], cluster: Cluster) -> int | None:
    """On all ranks, once rank 0 has the folder. Returns the newest step that a host has kept."""
    store = Store(folder.checkpoints)
    attempt, saved = cluster.from_chief(lambda: (len(folder.attempts()), store.steps()))
    mirrors = mirrors_of(token, folder.path)
    mirror = MirrorReader(mirrors / str(attempt))  # An earlier attempt's was saved when the last one began.
    held = cluster.gather(mirror.needed_steps() if cluster.local_rank == 0 else [])
    holder = max(range(cluster.size), key=lambda rank: held[rank][-1:])

    def save(step: int) -> None:
        record = _from_holder(lambda: _as_bytes(mirror.description(step)), holder, cluster)
        code = _from_holder(mirror.code, holder, cluster)
        content = _from_holder(lambda: mirror.content(step), holder, cluster)

        def write() -> None:
            described = json.loads(record.tobytes())
            manifest = Manifest.model_validate(described["manifest"])
            try:
                store.save(unpacked(content, described["places"]), manifest, code.tobytes(), verify_lock)
                if step == held[holder][-1]:
                    store.retain(manifest.definition.config["checkpoint"]["keep"], manifest.best_steps)
            except OSError as error:
                raise InputError(f"Saving step {step} in {store.path} failed ({error}).") from None

        cluster.from_chief(write)

    # Rising, since no checkpoint may name a best that is not there. One that is newer on disk needs none.
    is_news = held[holder][-1:] > saved[-1:]
    for step in held[holder] if is_news else ():
        if step not in saved:
            save(step)
    if cluster.local_rank == 0:
        clear_mirrors(mirrors)
    return max(held[holder], default=None)
