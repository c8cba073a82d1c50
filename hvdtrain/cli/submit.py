"""`hvdtrain submit`."""

from argparse import Namespace
from pathlib import Path

from hvdtrain.cli.commands import is_script
from hvdtrain.cli.script import script_settings
from hvdtrain.config.for_fit import checked_settings, default_run_dir
from hvdtrain.config.loading import load_config
from hvdtrain.config.overrides import parse_overrides
from hvdtrain.config.references import split_file_reference
from hvdtrain.config.settings import Config
from hvdtrain.config.units import counted
from hvdtrain.config.yaml_file import read_yaml
from hvdtrain.data.listing import list_files
from hvdtrain.errors import EXIT_FINISHED, InputError
from hvdtrain.runs.folder import RunFolder
from hvdtrain.runs.ownership import require_free_run_folder
from hvdtrain.slurm import script
from hvdtrain.sweep.settings import takes_text
from hvdtrain.sweep.sweep import Sweep


def _resources(options: Namespace, default_ranks: int) -> script.Resources:
    return script.Resources(
        seconds=script.parse_time_limit(options.time),
        nodes=options.nodes,
        ranks_per_node=options.ranks_per_node or options.gpus_per_node or default_ranks,
        cpus_per_rank=options.cpus_per_rank,
        gpus_per_node=options.gpus_per_node,
        partition=options.partition,
        account=options.account,
        memory=options.mem,
        margin=options.margin and script.parse_time_limit(options.margin),
        retries=options.retries,
        launcher=options.launcher,
        setup=options.setup,
        sbatch=options.sbatch,
    )


def _require_runnable(configs: list[Config], resources: script.Resources) -> None:
    """What can be checked on a login node, without TensorFlow. `hvdtrain check` does the rest."""
    ranks = resources.nodes * resources.ranks_per_node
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


def _send(text: str, folder: Path, options: Namespace, remark: str = "") -> None:
    if options.dry_run:
        print(text, end="")
    else:
        print(
            f"Submitted job {script.submit(text, folder)}{remark}. Follow it with: hvdtrain status {folder}"
        )


def _submit_sweep(options: Namespace) -> None:
    sweep = Sweep.from_file(options.config, parse_overrides(options.overrides, takes_text))
    resources = _resources(options, sweep.config.ranks)
    folder = Path(sweep.config.run_dir)
    trials = sweep.trials()
    _require_runnable([Config.parse(trial.settings) for trial in trials], resources)
    if not options.dry_run:
        trials = sweep.prepare()
    if not trials:
        print(f"Every trial of {folder} has finished.")
        return
    text = script.array_script(resources, folder, [trial.path for trial in trials])
    _send(text, folder, options, f", an array of {counted(len(trials), 'trial')}")


def _submit_run(options: Namespace) -> None:
    config = load_config(options.config, parse_overrides(options.overrides))
    resources = _resources(options, 1)
    folder = Path(config.run_dir)
    _require_runnable([config], resources)
    require_free_run_folder(RunFolder(folder))
    text = script.run_script(resources, folder, [str(options.config.absolute()), *options.overrides])
    _send(text, folder, options)


def _submit_script(options: Namespace) -> None:
    settings = script_settings(options.config, options.overrides)
    checked_settings(settings)
    folder = Path(settings.get("run_dir") or default_run_dir(options.config))
    require_free_run_folder(RunFolder(folder))
    words = [*options.overrides, str(options.config.absolute()), *options.rest]
    _send(script.run_script(_resources(options, 1), folder, words), folder, options)


def submit(options: Namespace) -> int:
    if not options.dry_run:
        script.require_sbatch()
    if is_script(options.config):
        _submit_script(options)
    elif options.rest:
        raise InputError("Only a script takes arguments after --.")
    elif "base" in read_yaml(options.config):
        _submit_sweep(options)
    else:
        _submit_run(options)
    return EXIT_FINISHED
