"""One function per command. Each imports what it needs, so that the light ones start at once."""

from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hvdtrain.config.units import counted
from hvdtrain.errors import EXIT_FAILED, EXIT_FINISHED, EXIT_RESUMABLE, InputError
from hvdtrain.runs.folder import RunFolder
from hvdtrain.system.files import to_json, write_text
from hvdtrain.system.launcher import detect_launch

if TYPE_CHECKING:
    from hvdtrain.config.settings import Config

_DEMO_DATA = Path("runs/demo-data")


def _overrides(arguments: list[str]) -> dict[str, Any]:
    from hvdtrain.config.loading import parse_overrides

    return parse_overrides(arguments)


def _say_once(text: str) -> None:
    if detect_launch().rank == 0:
        print(text + "\n", end="", flush=True)


def _training_config(options: Namespace) -> tuple["Config", bool]:
    """The config, and whether it is the demo's."""
    from hvdtrain.config.loading import apply_overrides, load_config
    from hvdtrain.config.settings import Config

    words = options.overrides + ["accept_changes=true"] * options.accept_changes
    if words and ("=" not in words[0] or Path(words[0]).is_file()):
        return load_config(words[0], _overrides(words[1:])), False
    from hvdtrain.tasks import demo

    return Config.parse(apply_overrides(demo.settings(_DEMO_DATA), _overrides(words), Path.cwd())), True


def train(options: Namespace) -> int:
    from hvdtrain import trainer
    from hvdtrain.cluster.startup import join
    from hvdtrain.system.stop_request import catch_signals

    try:
        config, is_demo = _training_config(options)
    except InputError:
        join()  # So that the watchdog has one rank speak, whichever ranks found the fault.
        raise
    catch_signals(config.stop.signals)
    if is_demo:
        from hvdtrain.tasks import demo

        cluster = join(config.thread_count)
        cluster.from_all(lambda: demo.write_shards(_DEMO_DATA) if cluster.local_rank == 0 else None)
    result, _ = trainer.train(config, options.started)
    if is_demo and result["status"] == "finished" and "valid_loss" in result["metrics"]:
        _say_once(demo.comparison(_DEMO_DATA, result["metrics"]))
    return EXIT_FINISHED if result["status"] == "finished" else EXIT_RESUMABLE


def check(options: Namespace) -> int:
    from hvdtrain.cluster.startup import connect
    from hvdtrain.config.loading import load_config

    config = load_config(options.config, _overrides(options.overrides))
    cluster = connect(None, config.thread_count)
    from hvdtrain.check import check

    check(config, cluster, max(options.ranks, cluster.size), options.full, _say_once)
    _say_once("Ready to train.")
    return EXIT_FINISHED


def _data_choice(options: Namespace) -> dict[str, Any]:
    overrides = _overrides(options.overrides)
    named = [split for split in ("test", "valid") if f"data.{split}" in overrides]
    split = options.split or next(iter(named), "valid")
    return {"data": options.data, "checkpoint": options.checkpoint, "split": split, "overrides": overrides}


def evaluate(options: Namespace) -> int:
    from hvdtrain import inference

    _say_once(to_json(inference.evaluate(options.run_dir, **_data_choice(options))))
    return EXIT_FINISHED


def predict(options: Namespace) -> int:
    from hvdtrain import inference

    output = options.output or options.run_dir / "predictions.h5"
    count = inference.predict(options.run_dir, output, **_data_choice(options))
    _say_once(f"Wrote {counted(count, 'prediction')} to {output}")
    return EXIT_FINISHED


def export(options: Namespace) -> int:
    from hvdtrain import inference

    for path in inference.export(options.run_dir, options.output, checkpoint=options.checkpoint):
        print(f"Wrote {path}")
    return EXIT_FINISHED


def sample(options: Namespace) -> int:
    from hvdtrain import inference

    settings = {
        name: getattr(options, name)
        for name in ("checkpoint", "count", "length", "temperature", "top_k", "seed")
    }
    texts = inference.sample(options.run_dir, options.prompt, **settings)
    print(("\n---\n" if any("\n" in text for text in texts) else "\n").join(texts))
    return EXIT_FINISHED


def status(options: Namespace) -> int:
    from hvdtrain.report.status import run_status, status_text
    from hvdtrain.sweep.summary import is_sweep, summarise, summary_text, write_summary

    if is_sweep(options.run_dir):
        tasks = summarise(options.run_dir)
        write_summary(tasks, options.run_dir / "summary.csv")
        states = {task.name: [trial.status for trial in task.trials] for task in tasks}
        print(to_json(states, indent=2) if options.json else summary_text(tasks))
    elif (options.run_dir / "job.sh").exists() and not RunFolder(options.run_dir).is_run():
        print(
            to_json({"status": "submitted"})
            if options.json
            else f"{options.run_dir}: submitted, and not training yet. See squeue and its slurm-*.log."
        )
    else:
        found = run_status(RunFolder.existing(options.run_dir))
        print(to_json(found, indent=2) if options.json else f"{options.run_dir}: {status_text(found)}")
    return EXIT_FINISHED


def report(options: Namespace) -> int:
    from hvdtrain.report.page import render_report

    page = render_report(options.folders)
    output = options.output or (options.folders[0] if len(options.folders) == 1 else Path()) / "report.html"
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        write_text(output, page)
    except OSError as error:
        raise InputError(
            f"Cannot write {output}: {error.strerror}. Choose another place with --output."
        ) from None
    print(f"Wrote {output}")
    return EXIT_FINISHED


def sweep(options: Namespace) -> int:
    from hvdtrain.sweep.summary import summary_text
    from hvdtrain.sweep.sweep import Sweep

    study = Sweep.from_file(options.config, _overrides(options.overrides))
    tasks = study.run(_say_once)
    print(f"\n{summary_text(tasks)}\nThe summary is in {study.config.run_dir}/summary.csv")
    states = {trial.status for task in tasks for trial in task.trials}
    if states - {"finished", "failed"}:
        print("Run the same command to resume.")
    return EXIT_FAILED if "failed" in states else EXIT_FINISHED if states == {"finished"} else EXIT_RESUMABLE


def submit(options: Namespace) -> int:
    from hvdtrain.cli.submit import submit

    return submit(options)


def supervise(options: Namespace) -> int:
    from hvdtrain.slurm.supervisor import supervise

    if not options.rest:
        raise InputError(
            "Give the training command after --, such as: -- srun --mpi=pmix python -m hvdtrain CONFIG.yaml"
        )
    return supervise(options.run_dir, options.rest, options.retries)


def doctor(options: Namespace) -> int:
    from hvdtrain.cli.doctor import doctor

    return doctor()


def install_horovod(options: Namespace) -> int:
    from hvdtrain.install.horovod import install_horovod

    install_horovod(options.gpu, options.force, options.source)
    return EXIT_FINISHED
