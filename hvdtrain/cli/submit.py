"""`hvdtrain submit`."""

import re
import shutil
import warnings
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from hvdtrain.cli.argument_kinds import Default, is_script
from hvdtrain.cli.launch import describe_run, snapshot_for
from hvdtrain.config.overrides import parse_overrides
from hvdtrain.config.references import split_file_reference
from hvdtrain.config.settings import Config
from hvdtrain.config.snapshot import Snapshot
from hvdtrain.config.units import counted
from hvdtrain.config.yaml_file import read_yaml
from hvdtrain.data.files.listing import list_files
from hvdtrain.errors import EXIT_FINISHED, InputError
from hvdtrain.files import write_text
from hvdtrain.launch.job_files import JobFiles
from hvdtrain.launch.launchers import require_launcher
from hvdtrain.launch.schedulers import pbs, slurm
from hvdtrain.launch.schedulers.batch_job import Resources, require_program, send_script
from hvdtrain.launch.schedulers.queued_jobs import require_no_other_writer, require_no_queued_job
from hvdtrain.launch.site import read_site
from hvdtrain.launch.sweeps.agenda import unfinished_folders
from hvdtrain.launch.sweeps.plan import list_tasks, sweep_plan
from hvdtrain.launch.sweeps.sweep import Sweep, checked_trials, prepare_trials
from hvdtrain.launch.sweeps.sweep_settings import takes_text
from hvdtrain.runs.folder import RunFolder
from hvdtrain.runs.ownership.folders import locked, require_free_run_folder, take_sweep_folder
from hvdtrain.runs.sweep_plan import SweepPlan

_SCHEDULERS: dict[str, Any] = {"slurm": slurm, "pbs": pbs}
_CORES_TO_FEED_A_GPU = 4


def _uses_srun(options: dict[str, Any]) -> bool:
    return options["scheduler"] == "slurm" and options["launcher"] in (None, "srun")


def _with_site(options: Namespace) -> Namespace:
    """Returns the options merged with the site's file.

    The command line wins, and its setup lines and directives come after the site's.
    """
    site = read_site(options.site)
    if isinstance(options.launcher, Default):  # launch takes srun by itself, where the scheduler is SLURM.
        options.launcher = None
    merged = dict(site) | {name: value for name, value in vars(options).items() if value is not None}
    merged |= {"setup": site.setup + options.setup, "sbatch": site.directives + options.sbatch}
    if merged["scheduler"] is None:
        merged["scheduler"] = "pbs" if shutil.which("qsub") and not shutil.which("sbatch") else "slurm"
    if options.mpi is None and not _uses_srun(merged):
        merged["mpi"] = None
    return Namespace(**vars(options) | merged)


def _healing_options(options: Namespace, ranks: int) -> list[str]:
    if options.min_ranks > ranks:
        raise InputError(f"--min-ranks is {options.min_ranks}, more than the job's {ranks} ranks.")
    if options.launcher:
        require_launcher(options.launcher)
    if options.mpi and not _uses_srun(vars(options)):
        raise InputError("--mpi names a plug-in of srun, which is not the launcher here. Remove it.")
    named = {
        "--min-ranks": options.min_ranks,
        "--launcher": options.launcher,
        "--mpi": options.mpi,
        "--start-timeout": options.start_timeout and f"{options.start_timeout:g}s",
    }
    flags = {
        "--from-checkpoints": options.from_checkpoints,
        "--keep-every-step": options.keep_every_step,
        "--accept-changes": options.accept_changes,
    }
    words = [f"{name}={value}" for name, value in named.items() if value]
    return words + [name for name, is_given in flags.items() if is_given]


def _warn_of_directives_on_ranks(options: Namespace) -> None:
    """Warns of directives that set nodes or tasks, since `launch` does not take its ranks from them."""
    for extra in options.sbatch if options.scheduler == "slurm" else ():
        if re.match(r"--(nodes|ntasks|ntasks-per-node)\b(?!-)|-[Nn]", extra):
            warnings.warn(
                f"{extra} changes the allocation, but not the ranks. Use --nodes and --ranks-per-node.",
                stacklevel=1,
            )


def _has_gres(options: Namespace) -> bool:
    if options.gres is not None:
        return options.gres
    if options.gpus_per_node and options.scheduler == "slurm":
        return slurm.may_hand_out_gpus(options.sbatch)
    return True


def _resources(options: Namespace, default_ranks: int) -> Resources:
    ranks_per_node = options.ranks_per_node or options.gpus_per_node or default_ranks
    return Resources(
        seconds=slurm.parse_time_limit(options.time),
        nodes=options.nodes,
        ranks_per_node=ranks_per_node,
        cpus_per_rank=options.cpus_per_rank or (_CORES_TO_FEED_A_GPU if options.gpus_per_node else None),
        gpus_per_node=options.gpus_per_node or None,
        has_gres=_has_gres(options),
        partition=options.partition,
        account=options.account,
        memory=options.mem,
        margin=options.margin and slurm.parse_time_limit(options.margin, "--margin"),
        retries=options.retries,
        spare_nodes=options.spare_nodes,
        healing=_healing_options(options, options.nodes * ranks_per_node),
        setup=options.setup,
        directives=options.sbatch,
    )


def _require_runnable(configs: list[Config], ranks: int) -> None:
    """Checks what a login node can check without TensorFlow. `hvdtrain check` does the rest."""
    listed = set()
    for config in configs:
        if ranks > config.batch_size:
            raise InputError(
                f"batch_size: {config.batch_size} is the global batch, too small for {ranks} ranks."
            )
        if (reference := split_file_reference(str(config.model))) and not reference[0].is_file():
            raise InputError(f"model: there is no file {reference[0]}.")
        for split in ("train", "valid", "test"):
            if (patterns := getattr(config.data, split)) and str(patterns) not in listed:
                list_files(patterns, f"data.{split}")
                listed.add(str(patterns))


@contextmanager
def _only_job_of(folder: Path) -> Iterator[None]:
    with locked(JobFiles(folder).path):  # Two commands given at once must not both find the folder free.
        require_no_queued_job(folder)
        require_no_other_writer(folder)
        yield


def _running_from(snapshot: Snapshot, folder: Path, resources: Resources) -> Resources:
    """Writes the snapshot, and returns the resources with the option that makes `launch` run it."""
    file = JobFiles(folder).replace_snapshots(snapshot)
    return replace(resources, healing=[*resources.healing, f"--snapshot={file}"])


def _send(text: str, folder: Path, options: Namespace, remark: str = "") -> None:
    job = send_script(text, folder, _SCHEDULERS[options.scheduler].SUBMIT)
    if options.scheduler == "pbs":
        write_text(JobFiles(folder).pbs_id_file, job)
    print(f"Submitted job {job}{remark}. Follow it with: hvdtrain status {folder}")


def _sweep_job(
    sweep: Sweep, plan: SweepPlan, snapshot_file: Path, resources: Resources, options: Namespace
) -> tuple[str, str]:
    """Returns the batch script, and a remark on it. A search's task takes its folds one after another."""
    if options.one_job:
        return slurm.sweep_script(resources, plan.root, snapshot_file), ""
    folders = unfinished_folders(plan)
    at_once = sweep.config.search.at_once if sweep.config.search else None
    text = slurm.array_script(resources, plan.root, snapshot_file, folders, at_once)
    return text, f", an array of {counted(len(folders), 'trial')}"


def _submit_sweep(options: Namespace) -> None:
    sweep = Sweep.from_file(options.config, parse_overrides(options.overrides, takes_text))
    resources = _resources(options, sweep.config.ranks)
    folder, ranks = Path(sweep.config.run_dir), resources.nodes * resources.ranks_per_node
    if options.one_job and sweep.config.ranks > ranks:
        raise InputError(f"ranks: a trial takes {sweep.config.ranks}, but the job has only {ranks}.")
    configs = [Config.parse(trial.settings) for trial in checked_trials(sweep) if not trial.script]
    _require_runnable(configs, sweep.config.ranks if options.one_job else ranks)
    if options.dry_run:
        plan = sweep_plan(sweep.config, list_tasks(sweep.config))
        print(_sweep_job(sweep, plan, Path("SNAPSHOT"), resources, options)[0], end="")
        return
    take_sweep_folder(folder)
    with _only_job_of(folder):
        snapshot, plan = prepare_trials(sweep), SweepPlan.read(folder)
        if not unfinished_folders(plan):
            print(f"Every trial of {folder} has finished.")
            return
        text, remark = _sweep_job(
            sweep, plan, JobFiles(folder).replace_snapshots(snapshot), resources, options
        )
        _send(text, folder, options, remark)


def _submit_run(options: Namespace) -> None:
    if options.one_job:
        raise InputError("--one-job is for a sweep. A config or a script is always one job.")
    config, folder, _ = describe_run(options)
    resources = _resources(options, 1)
    if not is_script(options.config):
        _require_runnable([config], resources.nodes * resources.ranks_per_node)
    require_free_run_folder(RunFolder(folder))
    words = [str(options.config.absolute()), *options.overrides]
    if options.scheduler == "pbs":  # It sends no signal ahead of the limit.
        limit = resources.seconds - resources.margin_seconds
        words.append(f"stop.after={min(config.stop.after or limit, limit):.0f}s")
    if options.rest:
        words += ["--", *options.rest]
    run_script = _SCHEDULERS[options.scheduler].run_script
    text = run_script(resources, folder, words)  # It refuses bad options before anything is written.
    if options.dry_run:
        print(text, end="")
        return
    snapshot = snapshot_for(options, config)
    with _only_job_of(folder):
        _send(run_script(_running_from(snapshot, folder, resources), folder, words), folder, options)


def submit(options: Namespace) -> int:
    options = _with_site(options)
    _warn_of_directives_on_ranks(options)
    if not options.dry_run:
        require_program(_SCHEDULERS[options.scheduler].SUBMIT)
    if is_script(options.config) or options.rest or "base" not in read_yaml(options.config):
        _submit_run(options)
    elif options.scheduler == "pbs":
        raise InputError("A sweep cannot be submitted to PBS. Run `hvdtrain sweep` inside a job instead.")
    else:
        _submit_sweep(options)
    return EXIT_FINISHED
