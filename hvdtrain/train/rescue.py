"""Saves the step that the hosts have kept in memory.

`launch` runs this on one rank of each host before it leaves the hosts.
"""

import sys
from pathlib import Path

from hvdtrain.cluster import lifeline
from hvdtrain.cluster.startup import connect
from hvdtrain.runs.folder import RunFolder
from hvdtrain.runs.lock import FolderLock


def rescue(run_dir: Path) -> None:
    cluster = connect(None)
    # It imports TensorFlow, which had to be set up first.
    from hvdtrain.runs.checkpoints.recovery import recover

    folder = RunFolder(Path(cluster.from_chief(lambda: str(RunFolder(run_dir).fits()[-1].path))))
    lock = FolderLock(folder.path)
    cluster.from_chief(lock.acquire)
    try:
        step = recover(cluster, str(folder.path), lock.verify)
    finally:
        if cluster.rank == 0:
            lock.release()
    if cluster.rank == 0:
        print("No later step was in memory." if step is None else f"Saved step {step:,}.", flush=True)


if __name__ == "__main__":
    lifeline.connect()
    rescue(Path(sys.argv[1]))
