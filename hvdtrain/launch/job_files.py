"""What a run's or a sweep's folder keeps for its jobs: their snapshots, and the id of a PBS job."""

import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hvdtrain.config.snapshot import Snapshot
from hvdtrain.files import write_private
from hvdtrain.runs.ownership.folders import writing_in
from hvdtrain.runs.stop_calls import job_folder

# The supervisor names a file in it. `launch` leaves its snapshot there, and finds it after a requeue.
REQUEUE_VARIABLE = "HVDTRAIN_REQUEUE_SNAPSHOT"


class JobFiles:
    def __init__(self, folder: Path) -> None:
        self.path = job_folder(folder)
        self.pbs_id_file = self.path / "pbs-id"

    def snapshot_file(self, job: str) -> Path:
        return self.path / f"snapshot-{re.sub(r'[^A-Za-z0-9_]', '-', job)}.json"

    def replace_snapshots(self, snapshot: Snapshot) -> Path:
        """Writes the snapshot in place of all earlier ones, and returns its file.

        The file gets a new name, so that a job that was overlooked fails rather than run other code.
        """
        file = self.snapshot_file(uuid.uuid4().hex[:12])
        with writing_in(self.path):
            for earlier in self.path.glob("snapshot-*"):
                earlier.unlink(missing_ok=True)
            write_private(file, snapshot.to_bytes())
        return file

    @contextmanager
    def snapshot_meanwhile(self, snapshot: Snapshot) -> Iterator[Path]:
        """Writes the snapshot for the duration of the block, for a sweep that runs its trials itself."""
        file = self.replace_snapshots(snapshot)
        try:
            yield file
        finally:
            with suppress(OSError):
                file.unlink()
                self.path.rmdir()
