"""Runs the trials that a sweep's folder plans: all of them, or those of one task of a job array."""

from collections.abc import Callable
from pathlib import Path

from hvdtrain.config.snapshot import Snapshot
from hvdtrain.config.units import counted
from hvdtrain.launch.sweeps.agenda import Agenda, SearchAgenda
from hvdtrain.launch.sweeps.pool import Pool
from hvdtrain.launch.sweeps.slots import TrialSlot
from hvdtrain.launch.sweeps.trial_process import Starting
from hvdtrain.runs.out_of_fold import renew_out_of_fold
from hvdtrain.runs.stop_calls import stop_calls_heard
from hvdtrain.runs.sweep_plan import SweepPlan
from hvdtrain.runs.sweep_summary import TaskSummary, summarise_task


def run_planned(
    plan: SweepPlan, scope: Path, slots: list[TrialSlot], starting: Starting, say: Callable[[str], None]
) -> tuple[list[TaskSummary], str | None]:
    """Runs the trials within the folder `scope`.

    Returns what became of their tasks, and the reason for which they were stopped, if they were.
    """
    if plan.is_search:
        agenda: Agenda = SearchAgenda(plan, scope, Snapshot.read(starting.snapshot_file))
    else:
        agenda = Agenda(plan, scope)
    total = len(agenda.tasks) if plan.is_search else sum(map(len, agenda.tasks))
    to_do = f"A search of {counted(total, 'trial')}" if plan.is_search else f"{len(agenda)} of {total} trials"
    say(f"{to_do} to run, {len(slots)} at a time, in {scope}")
    with stop_calls_heard(scope):
        stopped_by = Pool(agenda, slots, starting, say).run()
    folders = {paths[0].parent for paths in agenda.tasks}
    own = {name: paths for name, paths in plan.tasks.items() if paths[0].parent in folders}
    tasks = [summarise_task(name, paths, plan.is_search) for name, paths in own.items()]
    for task in tasks if plan.folds else ():
        renew_out_of_fold(task)
    return tasks, stopped_by
