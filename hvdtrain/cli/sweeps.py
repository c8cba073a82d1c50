"""`hvdtrain sweep`, the command that its batch jobs run, and the status of a sweep."""

import warnings
from argparse import Namespace
from functools import partial
from pathlib import Path

from hvdtrain.config.overrides import parse_overrides
from hvdtrain.config.snapshot import Snapshot, activate
from hvdtrain.errors import EXIT_FAILED, EXIT_FINISHED, EXIT_RESUMABLE, InputError
from hvdtrain.files import to_json
from hvdtrain.launch.last_word import ENDED, NO_HOSTS, leave_last_word
from hvdtrain.launch.sweeps.pool import HostsLostError
from hvdtrain.launch.sweeps.running import run_planned
from hvdtrain.launch.sweeps.slots import TrialSlot, slots_for
from hvdtrain.launch.sweeps.sweep import Sweep, run_sweep
from hvdtrain.launch.sweeps.sweep_settings import takes_text
from hvdtrain.launch.sweeps.trial_process import Starting
from hvdtrain.runs.out_of_fold import joined_file, renew_out_of_fold
from hvdtrain.runs.sweep_plan import SweepPlan
from hvdtrain.runs.sweep_summary import TaskSummary, ranked, summarise
from hvdtrain.runs.sweep_tables import summary_file, summary_text, write_summary
from hvdtrain.runs.trial_outcome import TrialOutcome

_say = partial(print, flush=True)


def _exit_status(trials: list[TrialOutcome]) -> int:
    """Returns the sweep's exit status.

    While trials are left to do, a batch job must be requeued, even if others have failed.
    """
    states = {trial.status for trial in trials}
    if states - {"finished", "failed"}:
        return EXIT_RESUMABLE
    return EXIT_FAILED if "failed" in states else EXIT_FINISHED


def _text(tasks: list[TaskSummary], root: Path) -> str:
    text = summary_text(tasks, SweepPlan.read(root).is_search)
    if (joined := joined_file(ranked(tasks)[0])).exists():
        text += f"\nThe out-of-fold predictions{' of the best' * (len(tasks) > 1)} are in {joined}"
    return text


def sweep(options: Namespace) -> int:
    study = Sweep.from_file(options.config, parse_overrides(options.overrides, takes_text))
    root = Path(study.config.run_dir)
    try:
        run_sweep(study, _say)
        tasks = study.summary()
    finally:
        leave_last_word(ENDED)
    trials = [trial for task in tasks for trial in task.trials]
    _say(f"\n{_text(tasks, root)}\nThe summary is in {summary_file(root)}")
    if (status := _exit_status(trials)) == EXIT_RESUMABLE:
        _say("Run the same command to resume.")
    if any(trial.is_outdated and trial.status == "failed" for trial in trials):
        _say("To run changed trials from their start, give the sweep a new folder: run_dir=FOLDER")
    return status


def run_trials(options: Namespace) -> int:
    activate(Snapshot.read(options.snapshot))
    plan, scope = SweepPlan.read(options.run_dir), options.within
    slots = [TrialSlot(options.ranks)] if options.ranks else slots_for(plan.devices, plan.ranks)
    last_word = ENDED
    try:
        tasks, _ = run_planned(plan, scope, slots, Starting(options.snapshot, options.rest), _say)
    except HostsLostError:
        last_word = NO_HOSTS
        raise
    finally:
        leave_last_word(last_word)
    if scope == plan.root:
        write_summary(tasks, plan.root)
        _say(f"\n{_text(tasks, plan.root)}")
    return _exit_status([own for task in tasks for own in task.trials if own.path.is_relative_to(scope)])


def sweep_status(root: Path, as_json: bool) -> str:
    tasks = summarise(root)
    try:
        write_summary(tasks, root)
        for task in tasks:
            renew_out_of_fold(task)
    except (OSError, InputError) as error:  # Such as in a colleague's folder.
        warnings.warn(f"summary.csv was not renewed: {error}", stacklevel=1)
    if as_json:
        return to_json({task.name: [trial.status for trial in task.trials] for task in tasks}, indent=2)
    return _text(tasks, root)
