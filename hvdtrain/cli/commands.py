"""One function per command. Each imports what it needs, so that the light ones start at once."""

import sys
from argparse import Namespace
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hvdtrain.cli.argument_kinds import Default, is_script
from hvdtrain.cli.score_table import table_text
from hvdtrain.cluster.placement import detect_launch
from hvdtrain.config.units import counted
from hvdtrain.errors import EXIT_FINISHED, EXIT_RESUMABLE, InputError, RunError
from hvdtrain.files import to_json
from hvdtrain.runs.folder import RunFolder, is_sweep
from hvdtrain.runs.ownership.written import has_receipt
from hvdtrain.runs.result import PRUNED

if TYPE_CHECKING:
    from hvdtrain.config.settings import Config

_DEMO_DATA = Path("runs/demo-data")


def _overrides(arguments: list[str]) -> dict[str, Any]:
    from hvdtrain.config.overrides import parse_overrides

    return parse_overrides(arguments)


def _say_once(text: str) -> None:
    if detect_launch().rank == 0:
        print(text + "\n", end="", flush=True)


def _telling(activity: str) -> AbstractContextManager[None]:
    from hvdtrain.runs.report.waits import told_if_long

    return told_if_long(activity, detect_launch().rank == 0)


def _training_config(options: Namespace) -> tuple["Config", bool]:
    """Returns the config, and whether it is the demo's."""
    from hvdtrain.config.loading import apply_overrides, load_config
    from hvdtrain.config.settings import Config
    from hvdtrain.config.snapshot import is_source

    words = list(options.overrides)
    if options.accept_changes:
        words.append("accept_changes=true")
    if words and ("=" not in words[0] or is_source(Path(words[0]))):
        return load_config(words[0], _overrides(words[1:])), False
    from hvdtrain.tasks.built_in import demo

    return Config.parse(apply_overrides(demo.settings(_DEMO_DATA), _overrides(words), Path.cwd())), True


def init(options: Namespace) -> int:
    from hvdtrain.cli.starter.init import init

    return init(options)


def train(options: Namespace) -> int:
    from hvdtrain.cluster.granted_gpus import narrow_to_chosen_gpus

    narrow_to_chosen_gpus()
    if options.script:
        from hvdtrain.cli.run_script import train_script

        return train_script(options)
    from hvdtrain.cluster.startup import join
    from hvdtrain.cluster.stop_request import catch_signals
    from hvdtrain.tasks.trainer import Trainer

    try:
        config, is_demo = _training_config(options)
    except InputError:
        join()  # The watchdog then has one rank speak, whichever ranks found the fault.
        raise
    catch_signals(config.stop.signals)
    if is_demo:
        from hvdtrain.tasks.built_in import demo

        cluster = join(config.thread_count)
        cluster.from_all(lambda: demo.write_shards(_DEMO_DATA) if cluster.local_rank == 0 else None)
    result = Trainer.of(config, options.started).train()
    if config.data.fold and result["status"] == "finished" and result["reason"] != PRUNED:
        from hvdtrain.tasks.trained.passes import predict_held_out

        _say_once(f"Wrote {predict_held_out(Path(config.run_dir), join(config.thread_count))}")
    if is_demo and result["status"] == "finished" and "valid_loss" in result["metrics"]:
        _say_once(demo.comparison(_DEMO_DATA, result["metrics"]))
    return EXIT_FINISHED if result["status"] == "finished" else EXIT_RESUMABLE


def check(options: Namespace) -> int:
    from hvdtrain.cluster.startup import connect
    from hvdtrain.config.loading import load_config

    if is_script(options.config):
        raise InputError(
            f"check takes a config. To try a script, run a step of it: stop.step=1 {options.config}"
        )
    config = load_config(options.config, _overrides(options.overrides))
    cluster = connect(None, config.thread_count)
    from hvdtrain.cli.checking.check import check

    with _telling("Checking"):
        check(config, cluster, max(options.ranks, cluster.size), options.full, _say_once, options.picture)
    _say_once("Ready to train.")
    return EXIT_FINISHED


def _data_choice(options: Namespace) -> dict[str, Any]:
    overrides = _overrides(options.overrides)
    named = [split for split in ("test", "valid") if f"data.{split}" in overrides]
    split = options.split or next(iter(named), "valid")
    return {
        "data": options.data,
        "checkpoint": options.checkpoint,
        "split": split,
        "overrides": overrides,
        "trust": options.trust,
        "steps": options.steps,
    }


def _remark_on_best_step(options: Namespace) -> None:
    """Says so if the last checkpoint was used by default, and an earlier one scored better."""
    if not isinstance(options.checkpoint, Default) or detect_launch().rank > 0:
        return
    folder = RunFolder(options.run_dir).fits()[-1]
    best, last = folder.saved_best(), max(folder.checkpoint_steps(), default=0)
    if best and best["step"] != last:
        print(
            f"That used the last step, {last:,}. For the best, step {best['step']:,}, add --checkpoint best.",
            file=sys.stderr,
        )


def evaluate(options: Namespace) -> int:
    from hvdtrain import api

    with _telling("Evaluating"):
        scores = api.evaluate(options.run_dir, output=options.output, **_data_choice(options))
    _say_once(to_json(scores))
    if scores.table and detect_launch().rank == 0:  # The line above is for programs, this for people.
        print(table_text(scores.table), file=sys.stderr, flush=True)
    return EXIT_FINISHED


def predict(options: Namespace) -> int:
    from hvdtrain import api

    output = options.output or options.run_dir / "predictions.h5"
    with _telling("Predicting"):
        count = api.predict(
            options.run_dir, output, probabilities=options.probabilities, **_data_choice(options)
        )
    _say_once(f"Wrote {counted(count, 'prediction')} to {output}")
    _remark_on_best_step(options)
    return EXIT_FINISHED


def export(options: Namespace) -> int:
    from hvdtrain import api

    settings = {name: getattr(options, name) for name in ("checkpoint", "trust", "bare", "format")}
    with _telling("Exporting"):
        paths = api.export(options.run_dir, options.output, **settings)
    for path in paths:
        print(f"Wrote {path}")
    return EXIT_FINISHED


def sample(options: Namespace) -> int:
    from hvdtrain import api

    settings = {
        name: getattr(options, name)
        for name in ("checkpoint", "trust", "count", "length", "temperature", "top_k", "seed")
    }
    texts = api.sample(options.run_dir, options.prompt, **settings)
    separator = "\n---\n" if any("\n" in text for text in texts) else "\n"
    print(separator.join(texts))
    return EXIT_FINISHED


def status(options: Namespace) -> int:
    if is_sweep(options.run_dir):
        from hvdtrain.cli.sweeps import sweep_status

        print(sweep_status(options.run_dir, options.json))
    else:
        from hvdtrain.cli.run_status import status_of_run

        print(status_of_run(options.run_dir, options.json))
    return EXIT_FINISHED


def report(options: Namespace) -> int:
    from hvdtrain.runs.ownership.names import free_name
    from hvdtrain.runs.ownership.outputs import claim_output
    from hvdtrain.runs.report.page import render_report, runs_in

    path = options.output
    if path is None:
        folder = options.folders[0] if len(options.folders) == 1 else Path()
        path = folder / "report.html"
        path = path if has_receipt(path) else free_name(path)
    output = claim_output(path, runs_in(options.folders), kind="report")
    page = render_report(options.folders)
    with output.writing() as draft:
        draft.write_text(page, encoding="utf-8")
    print(f"Wrote {path}")
    return EXIT_FINISHED


def sweep(options: Namespace) -> int:
    from hvdtrain.cli.sweeps import sweep

    return sweep(options)


def run_trials(options: Namespace) -> int:
    from hvdtrain.cli.sweeps import run_trials

    return run_trials(options)


def find_rate(options: Namespace) -> int:
    from hvdtrain.cli.find_rate import find_rate

    return find_rate(options)


def submit(options: Namespace) -> int:
    from hvdtrain.cli.submit import submit

    return submit(options)


def launch(options: Namespace) -> int:
    from hvdtrain.cli.launch import launch

    return launch(options)


def supervise(options: Namespace) -> int:
    from hvdtrain.launch.schedulers.supervisor import supervise

    if not options.rest:
        raise InputError(
            "Give the training command after --, such as: -- srun --mpi=pmix python -m hvdtrain CONFIG.yaml"
        )
    return supervise(options.run_dir, options.rest, options.retries, options.resubmit)


def doctor(options: Namespace) -> int:
    from hvdtrain.cli.doctor.examination import doctor

    return doctor(options.gpu)


def install_horovod(options: Namespace) -> int:
    from hvdtrain.upstream.install.horovod_wheel import install_horovod

    install_horovod(options.gpu, options.force, options.source)
    try:
        install_kernels(options)
    except RunError as error:  # Horovod is there, which is what was asked for.
        print(f"warning: {error}", file=sys.stderr)
    return EXIT_FINISHED


def install_kernels(options: Namespace) -> int:
    from hvdtrain.kernels.installing import install_kernels

    install_kernels()
    return EXIT_FINISHED
