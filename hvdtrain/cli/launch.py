"""`hvdtrain launch`."""

import os
import tempfile
from argparse import Namespace
from pathlib import Path

from hvdtrain.cli.argument_kinds import is_script
from hvdtrain.cli.run_script import script_settings
from hvdtrain.cluster.placement import detect_launch
from hvdtrain.cluster.stop_request import catch_signals
from hvdtrain.config.fit_settings import checked_settings, default_run_dir
from hvdtrain.config.loading import load_config
from hvdtrain.config.overrides import parse_overrides
from hvdtrain.config.settings import Config
from hvdtrain.config.snapshot import Snapshot, activate, active
from hvdtrain.errors import InputError
from hvdtrain.files import write_private
from hvdtrain.launch.healing import Healer, Policy
from hvdtrain.launch.hosts import Hosts
from hvdtrain.launch.job_files import REQUEUE_VARIABLE
from hvdtrain.launch.launchers import Launcher
from hvdtrain.launch.project_files import named_code, take_snapshot
from hvdtrain.launch.script_settings_files import require_settings_as_submitted, settings_files_of
from hvdtrain.launch.site import read_site
from hvdtrain.launch.subject import Subject
from hvdtrain.runs.ownership.folders import writing_in

_START_SECONDS = 120.0
_LEAST_PROBE_SECONDS, _MOST_PROBE_SECONDS = 10.0, 60.0


def describe_run(options: Namespace) -> tuple[Config, Path, list[str]]:
    """Returns the settings and folder of a config or script, and the words that follow `hvdtrain train`."""
    place = str(options.config.absolute())
    if is_script(options.config):
        settings = script_settings(options.config, options.overrides)
        folder = Path(settings.get("run_dir") or default_run_dir(options.config))
        return checked_settings(settings), folder, [*options.overrides, place, *options.rest]
    if options.rest:
        raise InputError("Only a script takes arguments after --.")
    config = load_config(options.config, parse_overrides(options.overrides))
    return config, Path(config.run_dir), [place, *options.overrides]


def snapshot_for(options: Namespace, config: Config) -> Snapshot:
    subject, code = options.config, named_code(config.plain())
    if is_script(subject):
        return take_snapshot([subject, *code], settings_files_of(subject, options.rest))
    return take_snapshot(code, [subject])


def _subject(options: Namespace) -> tuple[Config, Path, Subject]:
    """Returns the run's settings, its folder, and what the ranks are to run.

    A snapshot is taken now, unless `submit` or this job's start before a requeue has left one.
    """
    named = os.environ.pop(REQUEUE_VARIABLE, None)
    for_requeue = Path(named) if named and not options.snapshot else None
    if earlier := (for_requeue if for_requeue and for_requeue.exists() else options.snapshot):
        activate(Snapshot.read(earlier))
    config, run_dir, words = describe_run(options)
    snapshot = active() or snapshot_for(options, config)
    if options.snapshot and is_script(options.config):
        require_settings_as_submitted(snapshot, options.snapshot)
    if for_requeue and not earlier:
        with writing_in(for_requeue.parent):
            write_private(for_requeue, snapshot.to_bytes())
    if options.accept_changes:
        words.insert(0, "--accept-changes")
    return config, run_dir, Subject(words, is_script(options.config), snapshot)


def launch(options: Namespace) -> int:
    if detect_launch().launcher != "none":
        raise InputError("launch starts the ranks itself. Run it once, without mpirun or srun before it.")
    if options.min_ranks > options.ranks:
        raise InputError(f"--min-ranks is {options.min_ranks}, more than the {options.ranks} of -np.")
    config, run_dir, subject = _subject(options)
    catch_signals(config.stop.signals)
    site = read_site(options.site)
    hosts = Hosts(options.hostfile, options.ranks, options.min_ranks)
    if (room := sum(hosts.placement().values())) < options.min_ranks:
        raise InputError(f"The hosts have slots for {room} ranks, below --min-ranks. Add hosts or slots.")
    probe_seconds = min(
        max(config.watchdog.timeout or _MOST_PROBE_SECONDS, _LEAST_PROBE_SECONDS), _MOST_PROBE_SECONDS
    )
    policy = Policy(
        options.ranks,
        options.min_ranks,
        options.retries,
        not options.from_checkpoints,
        options.keep_every_step,
        options.start_timeout or _START_SECONDS,
        probe_seconds,
    )
    name = options.launcher or site.launcher
    with tempfile.TemporaryDirectory() as scratch:
        launcher = Launcher(name, options.mpi or site.mpi, Path(scratch))
        if options.mpi and not launcher.is_srun:
            raise InputError("--mpi names a plug-in of srun, which is not the launcher here. Remove it.")
        return Healer(subject, run_dir, hosts, launcher, policy).run()
