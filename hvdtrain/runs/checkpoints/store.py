"""Commits, chooses and retains a run's checkpoints."""

import shutil
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from hvdtrain.errors import InputError
from hvdtrain.files import sync, write_text
from hvdtrain.retries import retrying
from hvdtrain.runs.checkpoints.checkpoint import (
    COMPUTATION,
    MANIFEST,
    Checkpoint,
    DamagedError,
    may_be_the_storage,
    read_manifest,
    write_checkpoint,
)
from hvdtrain.runs.checkpoints.manifest import Manifest
from hvdtrain.runs.folder import RunFolder, checkpoint_steps
from hvdtrain.runs.ownership.names import holds_only


def _draft_of(folder: Path) -> Path:
    return folder.with_name(f".draft-{folder.name}-{uuid.uuid4().hex[:8]}")


def _remove(folder: Path) -> None:
    """Deletes a checkpoint. It renames it first, so that a kill leaves no half under a checkpoint's name."""
    shutil.rmtree(folder.rename(_draft_of(folder)), ignore_errors=True)


class Store:
    def __init__(self, path: Path) -> None:
        self.path = path

    def folder(self, step: int) -> Path:
        return self.path / f"step-{step:08}"

    def steps(self) -> list[int]:
        return retrying(lambda: checkpoint_steps(self.path), f"listing {self.path}")

    def newest(self, warn: Callable[[str], None]) -> Checkpoint | None:
        """Returns the newest good checkpoint, or None only if there are none at all."""
        faults = []
        for step in reversed(self.steps()):
            try:
                checkpoint = Checkpoint.verified(self.folder(step))
            except DamagedError as error:
                faults.append(f"{self.folder(step)} is damaged ({error})")
                continue
            for fault in faults:
                warn(f"{fault}; using step {step} instead.")
            return checkpoint
        if faults:
            raise InputError(
                "No checkpoint is usable:\n  " + "\n  ".join(faults) + "\n"
                f"Restore one from a backup, or move {self.path} away to start again from step 0."
            )
        return None

    def tidy(self, resumed_step: int) -> None:
        """Clears away unfinished saves, and sets aside the damaged checkpoints that a resume passed over."""
        retrying(lambda: self._tidy(resumed_step), f"tidying {self.path}")

    def _tidy(self, resumed_step: int) -> None:
        for draft in self.path.glob(".draft-*"):
            shutil.rmtree(draft, ignore_errors=True)
        for step in self.steps():
            if step > resumed_step:
                self.folder(step).rename(self.path / f"damaged-{step:08}-{uuid.uuid4().hex[:8]}")

    def _is_ours_alone(self, step: int) -> bool:
        """Returns whether the checkpoint may be deleted, since the user has put nothing into it."""
        with suppress(DamagedError):
            return holds_only(
                self.folder(step), [MANIFEST, "checkpoint", *read_manifest(self.folder(step)).files]
            )
        return False

    def _give_way(self, step: int) -> None:
        """Removes or renames a checkpoint, to make room for a new one of the same step."""
        if self._is_ours_alone(step):
            _remove(self.folder(step))
        else:
            self.folder(step).rename(self.path / f"replaced-{step:08}-{uuid.uuid4().hex[:8]}")

    def commit(self, step: int, fill: Callable[[Path], object]) -> None:
        """Has `fill` write a draft folder, and then renames the draft to the step's folder.

        A checkpoint exists once its folder has its name, and it has its name only when it is whole.
        """
        # Each try starts afresh: after a failed write or sync, nothing of the draft can be trusted.
        retrying(lambda: self._commit(step, fill), f"writing {self.folder(step)}", may_be_the_storage)

    def _commit(self, step: int, fill: Callable[[Path], object]) -> None:
        draft = _draft_of(self.folder(step))
        try:
            draft.mkdir(parents=True)
            fill(draft)
            if self.folder(step).exists():
                self._give_way(step)
            draft.rename(self.folder(step))
            retrying(lambda: sync(self.path), f"syncing {self.path}")
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def _latest_up_to(self, last_step: int) -> Checkpoint | None:
        """Returns the latest checkpoint up to that step. Only its manifest is verified."""
        for step in reversed(self.steps()):
            with suppress(DamagedError):
                if step <= last_step:
                    return Checkpoint(self.folder(step), read_manifest(self.folder(step)))
        return None

    def save(
        self, values: Mapping[str, Any], manifest: Manifest, code: bytes, verify_lock: Callable[[], None]
    ) -> None:
        def fill(draft: Path) -> None:
            if code:
                (draft / COMPUTATION).write_bytes(code)
            write_checkpoint(draft, values, manifest, self._latest_up_to(manifest.step))
            verify_lock()

        step = manifest.step
        self.commit(step, fill)
        # This file is for tf.train.latest_checkpoint; we never read it.
        write_text(
            self.path / "checkpoint", f'model_checkpoint_path: "{self.folder(step).name}/ckpt-{step}"\n'
        )

    def is_permanent(self, step: int) -> bool:
        with suppress(DamagedError):
            return read_manifest(self.folder(step)).permanent
        return True  # It may have been; that is for the user to judge.

    def retain(self, keep: int, best_steps: set[int]) -> None:
        retrying(lambda: self._retain(keep, best_steps), f"removing old checkpoints from {self.path}")

    def _retain(self, keep: int, best_steps: set[int]) -> None:
        for step in self.steps()[:-keep]:
            if step not in best_steps and not self.is_permanent(step) and self._is_ours_alone(step):
                _remove(self.folder(step))

    def copy_to(self, archive: "Store", step: int) -> None:
        def fill(draft: Path) -> None:
            for file in filter(Path.is_file, self.folder(step).iterdir()):
                sync(Path(shutil.copy(file, draft)))
            Checkpoint.verified(draft)

        if step in archive.steps():
            if read_manifest(archive.folder(step)).files != read_manifest(self.folder(step)).files:
                raise FileExistsError(
                    f"{archive.folder(step)} is another run's. Give each run its own archive"
                )
        else:
            archive.commit(step, fill)


def _verified(folder: Path) -> Checkpoint:
    try:
        return Checkpoint.verified(folder)
    except DamagedError as error:
        raise InputError(f"{folder} is damaged ({error}). Choose another checkpoint.") from None


def find_checkpoint(place: str | Path, which: str | int, warn: Callable[[str], None]) -> Checkpoint:
    """Returns the checkpoint at `place`, or the "last", "best" or numbered one of the run there."""
    folder = Path(place).absolute()
    if retrying((folder / MANIFEST).exists, f"reading {folder}"):
        return _verified(folder)
    store = Store(RunFolder.existing(place).checkpoints)
    if which in ("last", "best"):
        if (newest := store.newest(warn)) is None:
            raise InputError(f"{place} has no checkpoint yet.")
        if which == "last":
            return newest
        if newest.manifest.best_step is None:
            raise InputError(f"{place} has no best checkpoint, since nothing was validated. Use the last.")
        which = newest.manifest.best_step
    if not str(which).isdigit() or int(which) not in store.steps():
        raise InputError(f'{place} has no checkpoint "{which}". Choose last, best or one of {store.steps()}.')
    return _verified(store.folder(int(which)))
