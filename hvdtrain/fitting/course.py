"""Finds a call of `fit` among the fits that a run folder holds, by its content.

The folder holds the fits of the script's latest run, in their order. A call that is none of them starts a new
run, unless the same script goes on after a stop: that may take another course, as a search does.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from hvdtrain.errors import ChangedError
from hvdtrain.files import make_private_folder, read_json, write_json, write_private
from hvdtrain.runs.checkpoints.checkpoint import DamagedError, read_manifest
from hvdtrain.runs.checkpoints.manifest import Manifest
from hvdtrain.runs.checkpoints.store import Store
from hvdtrain.runs.earlier_runs import bring_back, earlier_runs, set_aside
from hvdtrain.runs.folder import RunFolder
from hvdtrain.runs.ownership.written import LIST
from hvdtrain.train.resuming.changes import Changes

_EARLIER_RUNS_SEARCHED = 5
_MOST_GIVEN_UP = 2


class StoredFit(NamedTuple):
    folder: RunFolder
    manifest: Manifest
    checkpoint: Path
    has_ended: bool  # It says whether the fit's script ran to the end.


Compare = Callable[[StoredFit], Changes]


class Move(NamedTuple):
    """What must be done before the call is made again."""

    number: int  # This is the call's place from then on.
    sets_aside: Changes | None = None  # If a fit is in the call's way, these are the changes from it.
    # If the unchanged script was stopped in a fit that it now gives up, these are the changes from that fit.
    gives_up: Changes | None = None


def _is_finished(fit: RunFolder) -> bool:
    return (result := fit.last_result()) is not None and result.status == "finished"


def _end_mark(fit: RunFolder) -> Path:
    return fit.private / "ended.json"


class Course:
    """The series of fits in a run folder, in which each call is given its place. Rank 0 alone uses it."""

    def __init__(self, run: RunFolder, is_script: bool) -> None:
        self._run = run
        self._is_script = is_script
        self._stored: dict[Path, StoredFit | None] = {}
        self._had_ended = {run.path: self._seems_ended(run)}
        self._sources: dict[str, str] | None = None
        self._given_up_file = run.path / LIST / "given-up.d"
        self.taken: set[int] = set()  # It holds the numbers of the fits that this process has been through.

    @staticmethod
    def _seems_ended(run: RunFolder) -> bool:
        last = run.fits()[-1]
        return _is_finished(last) or not last.checkpoint_steps()

    def _has_ended(self, fit: RunFolder, manifest: Manifest) -> bool:
        """Returns whether the fit's script ran to its end.

        Only a script that we run leaves a mark at its end. Otherwise the run's last fit decides.
        """
        if self._is_script and manifest.definition.identity.earlier is None:
            return read_json(_end_mark(fit)) == len(fit.attempts())
        run = fit.first_fit
        return self._had_ended[run.path] if run.path in self._had_ended else self._seems_ended(run)

    def stored(self, fit: RunFolder) -> StoredFit | None:
        if fit.path not in self._stored:
            self._stored[fit.path], store = None, Store(fit.checkpoints)
            for checkpoint in map(store.folder, reversed(store.steps())):
                with suppress(DamagedError):
                    self._stored[fit.path] = self.as_stored(fit, read_manifest(checkpoint), checkpoint)
                    break
        return self._stored[fit.path]

    def as_stored(self, fit: RunFolder, manifest: Manifest, checkpoint: Path) -> StoredFit:
        return StoredFit(fit, manifest, checkpoint, self._has_ended(fit, manifest))

    def _untaken(self) -> Iterator[tuple[int, StoredFit]]:
        for number in range(1, self._count + 1):
            if number not in self.taken and (found := self.stored(self._run.fit(number))):
                yield number, found

    @cached_property
    def _count(self) -> int:
        """Returns how many fits were there before this process. Those that it adds are all taken."""
        return len(self._run.fits())

    def _in_earlier_runs(self, compare: Compare) -> StoredFit | None:
        """Returns a fit of the latest earlier runs that is the same as the call, or None.

        No doubt is passed over for these fits, since their script has not simply gone on.
        """
        fits = (fit for run in earlier_runs(self._run)[:_EARLIER_RUNS_SEARCHED] for fit in run.fits())
        for found in filter(None, map(self.stored, fits)):
            changes = compare(found)
            if changes.remedy(accept=False) is None and not changes.has_passed_doubts:
                return found
        return None

    def move_for(self, number: int, here: StoredFit | None, compare: Compare, accept: bool) -> Move | None:
        """Returns the move that takes the call to its place, or None if it belongs at `number`.

        `here` is the fit that is stored at `number`.
        """
        changes = compare(here) if here else None
        fits_here = changes is not None and changes.remedy(accept) is None
        if changes and fits_here and not (changes.has_passed_doubts and changes.is_complete):
            return None
        others = {own: compare(found) for own, found in self._untaken() if own != number}
        same = {own: found for own, found in others.items() if found.remedy(accept=False) is None}
        # Of calls that only a doubt tells apart, the script may have left out the finished ones.
        unfinished = [own for own, found in same.items() if not (found.is_complete or found.is_edited)]
        if unfinished and (fits_here or all(found.has_passed_doubts for found in same.values())):
            return Move(unfinished[0])
        if fits_here:
            return None
        if unedited := [own for own, found in same.items() if not found.is_edited]:
            return Move(unedited[0])
        if here is None or changes is None:
            return Move(number) if self._in_earlier_runs(compare) else None
        goes_on = self._is_script and not changes.is_edited and not here.has_ended
        last = self._run.fits()[-1]
        given_up = changes if goes_on and last.checkpoint_steps() and not _is_finished(last) else None
        takes_another_course = goes_on and (self._count > 1 or changes.is_complete)
        if takes_another_course or max(self.taken, default=0) > number:
            is_reusable = not last.checkpoint_steps() and last.fit_number not in self.taken
            return Move(last.fit_number + (not is_reusable), gives_up=given_up)
        return Move(number, changes, given_up)

    def _count_giving_up(self, changes: Changes) -> None:
        """Counts that a stopped fit is given up, and refuses the third time in a row.

        A script that differs each time it starts would otherwise start again for ever under a scheduler.
        """
        file = self._given_up_file
        count = read_json(file) or 0
        if count >= _MOST_GIVEN_UP:
            file.unlink()
            raise ChangedError(
                f"{self._run.path}: the script is unchanged, but for the third time in a row its fit is "
                f"another than the one that was stopped:{changes.listed()}\nSeed or save whatever makes "
                "these, so that it can resume. Or pass --accept-changes to go on in spite of them."
            )
        file.parent.mkdir(exist_ok=True)
        write_json(file, count + 1)

    def make(self, move: Move, compare: Compare) -> int:
        """Carries out the move, and returns the call's new place."""
        if move.gives_up and (self._run.path / LIST).is_dir():
            self._count_giving_up(move.gives_up)
        if move.gives_up and not move.sets_aside:
            _say(f"This fit is none of those in {self._run.path}, which stay:{move.gives_up.listed()}")
        if move.sets_aside:
            _say(self._new_run_text(move.sets_aside, self._set_aside(move.number)))
        place = self._run.fit(move.number)
        if not place.checkpoint_steps() and (found := self._in_earlier_runs(compare)):
            _say(f"This fit is the same as {found.folder.path}, so what that one has trained is used.")
            bring_back(found.folder, place)
            self._stored.pop(place.path, None)
        return move.number

    def _set_aside(self, first: int) -> RunFolder:
        earlier = set_aside(self._run, first)
        self._stored.clear()
        self._count = first - 1
        self._had_ended[earlier.path] = self._had_ended[self._run.path]
        return earlier

    def _new_run_text(self, changes: Changes, earlier: RunFolder) -> str:
        settings = f"run_dir={earlier.path} --accept-changes"
        if not self._is_script:
            settings = f'run_dir="{earlier.path}", accept_changes=True'
        longer = " and more epochs" if changes.is_complete and changes.certain else ""
        how = f"To go on with that one instead, give {settings}{longer}."
        if changes.is_hopeless:
            how = "Undo the change to get it back."
        return (
            f"This is {'not' if changes.certain else 'perhaps not'} the run that {self._run.path} holds:"
            f"{changes.listed()}\nSo a new run starts here. The earlier one is kept in {earlier.path}.\n{how}"
        )

    def note_finished(self, sources: dict[str, str], has_trained: bool) -> None:
        self._sources = sources
        if has_trained:
            self._given_up_file.unlink(missing_ok=True)

    def end(self, drops_later_fits: bool) -> None:
        """Marks the fits as ended, once the script has come to its end.

        With `drops_later_fits`, later fits that an edit of the script has dropped are set aside, so that
        they do not pass for its last ones.
        """
        if not self.taken:
            return
        later = [found for number, found in self._untaken() if number > max(self.taken)]
        if drops_later_fits and any(
            found.manifest.definition.identity.sources != self._sources for found in later
        ):
            earlier = self._set_aside(max(self.taken) + 1)
            _say(
                f"The script no longer makes its later fits. The run that has them is kept in {earlier.path}."
            )
        for fit in self._run.fits() if drops_later_fits or not later else ():
            with suppress(OSError):
                make_private_folder(fit.private)
                write_private(_end_mark(fit), str(len(fit.attempts())))


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
