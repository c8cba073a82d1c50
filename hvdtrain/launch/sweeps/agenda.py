"""Chooses the next trial. All state is in the sweep's folder, so any process can take over."""

from collections import deque
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from hvdtrain.config.search_settings import Point
from hvdtrain.config.snapshot import Snapshot, reading_from
from hvdtrain.errors import InputError
from hvdtrain.files import read_json, to_json, write_private
from hvdtrain.launch.sweeps.plan import drawn_task, point_file, write_task
from hvdtrain.launch.sweeps.recipe import Recipe
from hvdtrain.launch.sweeps.trial_inputs import TrialInputs
from hvdtrain.runs.folder import RunFolder
from hvdtrain.runs.search.halving import scores_of
from hvdtrain.runs.search.study import Tried, next_point
from hvdtrain.runs.sweep_plan import SweepPlan, task_file
from hvdtrain.runs.sweep_summary import summarise_task
from hvdtrain.runs.trial_outcome import exit_file, has_failed_for_good, trial_outcome

_FAILURES_TO_GIVE_UP = 4


def is_to_do(trial: Path) -> bool:
    return trial_outcome(trial).status != "finished" and not has_failed_for_good(trial)


def unfinished_folders(plan: SweepPlan) -> list[Path]:
    """Returns a folder for each task of a job array: a trial's, or in a search a whole point's."""
    tasks = [summarise_task(name, paths, plan.is_search) for name, paths in plan.tasks.items()]
    if plan.is_search:
        return [task.trials[0].path.parent for task in tasks if len(task.finished) < len(task.trials)]
    by_repeat = zip(*(task.trials for task in tasks), strict=True)
    return [trial.path for trials in by_repeat for trial in trials if trial.status != "finished"]


class Agenda:
    """The queue of trials that are still to do within the folder `scope`. It hands each out once."""

    def __init__(self, plan: SweepPlan, scope: Path) -> None:
        self.plan = plan
        own = ([path for path in paths if path.is_relative_to(scope)] for paths in plan.tasks.values())
        self.tasks = [paths for paths in own if paths]
        if not self.tasks:
            raise InputError(f"{scope} holds no trial of the sweep in {plan.root}.")
        self._waiting = deque(filter(is_to_do, self._in_order()))

    def _in_order(self) -> list[Path]:
        """Returns the trials with every task's first trial in front, so each task gets a result early."""
        return [path for paths in zip(*self.tasks, strict=True) for path in paths]

    def __len__(self) -> int:
        return len(self._waiting)

    def take(self) -> Path | None:
        """Removes and returns the first waiting trial that no process holds, or None.

        A trial of a sweep that was killed may still be saving.
        """
        for _ in range(len(self._waiting)):
            if trial_outcome(self._waiting[0]).status != "running":
                return self._waiting.popleft()
            self._waiting.rotate(-1)
        return None

    def put_back(self, trial: Path) -> None:
        self._waiting.appendleft(trial)

    def note_end(self, trial: Path) -> None:
        pass

    def fault(self) -> str | None:
        """Returns why it would be useless to start further trials."""
        return None


def _tried(paths: list[Path]) -> Tried | None:
    if (point := read_json(point_file(paths[0].parent))) is None:
        return None
    task = summarise_task("", paths, is_search=True)
    if task.judged_by is None or (score := task.mean("best")) is None:
        has_ended = task.is_pruned or has_failed_for_good(paths[0])
        return Tried(point, "PRUNED" if has_ended else "RUNNING")
    if task.is_pruned:
        validations = len(scores_of(task.trials[0].folder, *task.judged_by))
        return Tried(point, "PRUNED", task.judged_by[1] * score, validations)
    return Tried(point, "COMPLETE", task.judged_by[1] * score)


def _has_ended(trial: Path) -> bool:
    """Returns whether the trial's process has exited, and no queue will start it again."""
    return exit_file(trial).exists() and not is_to_do(trial)


def _has_score(trial: Path) -> bool:
    return any(next(fit.metrics.newest_first(holding=b'"valid_'), None) for fit in RunFolder(trial).fits())


class SearchAgenda(Agenda):
    """The queue of a search, which draws a task's values when its turn comes.

    A task's other folds and repeats wait for its first trial.
    """

    def __init__(self, plan: SweepPlan, scope: Path, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._others = {paths[0]: paths[1:] for paths in plan.tasks.values()}
        self._recipe = Recipe.read(plan.root)
        self._has_any_score = False
        self._settled: dict[Path, Tried] = {}  # The tasks that have ended, by their first trials.
        super().__init__(plan, scope)

    def _released_by(self, first: Path) -> list[Path]:
        outcome = trial_outcome(first)
        return self._others[first] if outcome.status == "finished" and not outcome.is_pruned else []

    def _in_order(self) -> list[Path]:
        return [path for first, *_ in self.tasks for path in (first, *self._released_by(first))]

    def _is_valid(self, folder: Path, point: Point) -> bool:
        """Returns whether the values go together. Each of them alone was checked before the search."""
        try:
            self._recipe.trials_of(drawn_task(folder, point))
        except InputError:
            return False
        return True

    def _tried_so_far(self) -> Iterator[Tried]:
        """Yields the drawn tasks. One that has ended is read only once, since a search may have thousands."""
        for paths in self.plan.tasks.values():
            first = paths[0]
            if first in self._settled:
                yield self._settled[first]
                continue
            # This is asked first, since another process may end the task while we read it.
            is_settled = _has_ended(first) and all(map(_has_ended, self._released_by(first)))
            if tried := _tried(paths):
                if is_settled:
                    self._settled[first] = tried
                yield tried

    def _draw(self, folder: Path) -> None:
        """Draws the task's point, unless one is stored, and writes the task's files.

        `task.json` is written last, so a process that is cut off leaves the same point to the next.
        """
        assert self._recipe.config.search is not None
        if (point := read_json(point_file(folder))) is None:
            tried = list(self._tried_so_far())
            number = list(self.plan.tasks).index(folder.name)
            point = next_point(self._recipe.config.search, number, tried, partial(self._is_valid, folder))
            folder.mkdir(exist_ok=True)
            write_private(point_file(folder), to_json(point))
        task = drawn_task(folder, point)
        with reading_from(self._snapshot):  # The trial runs this code, whatever the files hold by now.
            write_task(self._recipe, task, TrialInputs(self._recipe.trials_of(task)).digest)

    def take(self) -> Path | None:
        if (trial := super().take()) and not task_file(trial.parent).exists():
            self._draw(trial.parent)
        return trial

    def note_end(self, trial: Path) -> None:
        if trial in self._others:
            self._waiting.extendleft(filter(is_to_do, reversed(self._released_by(trial))))

    def fault(self) -> str | None:
        self._has_any_score = self._has_any_score or any(map(_has_score, self._others))
        failed = [] if self._has_any_score else list(filter(has_failed_for_good, self._others))
        if len(failed) < min(_FAILURES_TO_GIVE_UP, len(self._others)):
            return None
        return (
            f"The search has stopped, since {len(failed)} trials failed and none has come to a score. The "
            f"first said: {trial_outcome(failed[0]).cause}\n  See {failed[0]}/stderr.log. Mend that, and run "
            "the same command again."
        )
