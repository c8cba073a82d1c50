"""The command line's grammar."""

import argparse
import glob
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import hvdtrain
from hvdtrain.cli import commands
from hvdtrain.cli.argument_kinds import Default, is_script
from hvdtrain.errors import InputError, did_you_mean


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


_AddCommand = Callable[..., _Parser]  # It adds a command, and returns the parser for its options.


def _at_least(lowest: int, kind: type = int) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not kind(text) >= lowest:
            raise argparse.ArgumentTypeError(f"must be at least {lowest}")
        return kind(text)

    return number


def _add_submit_options(submit: _Parser) -> None:
    submit.add_argument("--time", required=True, help="the limit of each job, such as 4h or 04:00:00")
    submit.add_argument("--nodes", type=_at_least(1), default=1)
    submit.add_argument(
        "--ranks-per-node", "--ntasks-per-node", type=_at_least(1), help="default: one per GPU, or 1"
    )
    submit.add_argument("--cpus-per-rank", "--cpus-per-task", type=_at_least(1))
    submit.add_argument("--gpus-per-node", type=_at_least(0))
    submit.add_argument(
        "--no-gres",
        dest="gres",
        action="store_false",
        default=None,
        help="the GPUs come with the nodes, so do not ask the scheduler for them; default: as sinfo says",
    )
    submit.add_argument("--mem", help="memory per node, such as 64G")
    submit.add_argument("--partition", "--queue")
    submit.add_argument("--account")
    submit.add_argument(
        "--margin", help="how long before the limit to save; default 5m, at most a quarter of --time"
    )
    submit.add_argument("--scheduler", choices=("slurm", "pbs"), help="default: the one that is there")
    submit.add_argument(
        "--spare-nodes", type=_at_least(0), default=0, help="further nodes, to take the place of lost ones"
    )
    submit.add_argument(
        "--setup", action="append", default=[], metavar="LINE", help="a shell line to run first"
    )
    submit.add_argument(
        "--sbatch",
        "--directive",
        action="append",
        default=[],
        metavar="OPTION",
        help="a further option for the scheduler, such as --sbatch=--qos=long",
    )
    submit.add_argument(
        "--one-job", action="store_true", help="for a sweep: fill one allocation, in place of a job array"
    )
    submit.add_argument("--dry-run", action="store_true", help="show the script instead of submitting it")


def _duration(text: str) -> float:
    from hvdtrain.config.units import parse_duration

    try:
        return parse_duration(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _add_launch_options(launch: _Parser) -> None:
    launch.add_argument(
        "-np", "-n", dest="ranks", type=_at_least(1), required=True, help="the ranks to run on"
    )
    launch.add_argument(
        "--hostfile", type=Path, help="lines of HOST slots=N; default: the allocation, or this host"
    )
    launch.add_argument(
        "--snapshot", type=Path, metavar="FILE", help="run the config and code that submit saved in this file"
    )


def _add_healing_options(command: _Parser) -> None:
    command.add_argument("--min-ranks", type=_at_least(1), default=1, help="the fewest ranks to go on with")
    command.add_argument("--launcher", help='srun, mpirun, or a command such as "ibrun -n {ranks}"')
    command.add_argument(
        "--mpi", metavar="PLUG_IN", help="srun's; default: the one that suits the MPI in use"
    )
    command.add_argument("--site", type=Path, help="default: $HVDTRAIN_SITE or ~/.config/hvdtrain/site.yaml")
    keeping = command.add_mutually_exclusive_group()
    keeping.add_argument(
        "--keep-every-step", action="store_true", help="default: as many as take under 3%% of the time"
    )
    keeping.add_argument(
        "--from-checkpoints", action="store_true", help="heal from checkpoints, and keep no steps in memory"
    )
    command.add_argument(
        "--start-timeout", type=_duration, help="how long ranks may take to start; default 2m"
    )
    command.add_argument(
        "--accept-changes", action="store_true", help="resume although settings or data have changed"
    )


def _add_training(add: _AddCommand) -> None:
    init = add("init", "write a config and a model that train on your files", "folder", overrides=True)
    init.add_argument(
        "--data", nargs="+", default=[], metavar="FILES", help="files, folders or globs; default: an example"
    )
    train = add(
        "train",
        "train or resume a config or a Keras script; the default command; alone, the demo",
        overrides=True,
    )
    train.usage = (
        "%(prog)s [CONFIG.yaml] [KEY=VALUE ...] [--accept-changes]\n"
        "       %(prog)s [KEY=VALUE ...] [--accept-changes] SCRIPT.py [ITS ARGUMENTS]"
    )
    train.add_argument(
        "--accept-changes", action="store_true", help="resume although settings or data have changed"
    )
    check = add("check", "check a config and its data before queueing", "config", overrides=True)
    check.add_argument("--ranks", type=_at_least(1), default=1, help="the number of ranks to plan for")
    check.add_argument("--full", action="store_true", help="read every sample")
    check.add_argument("--picture", metavar="FILE.png", help="draw a few samples as the model will get them")


def _add_uses_of_a_run(add: _AddCommand) -> None:
    evaluate = add("evaluate", "print a checkpoint's loss and metrics", "run_dir", overrides=True)
    predict = add("predict", "write a checkpoint's outputs, in the data's format", "run_dir", overrides=True)
    for command in (evaluate, predict):
        command.add_argument(
            "--data", nargs="+", help="files, folders or globs; default: the run's own --split"
        )
        command.add_argument("--split", choices=("train", "valid", "test"))
        command.add_argument(
            "--steps", type=_at_least(1), metavar="N", help="feed a forecast back in, for N answers"
        )
    evaluate.add_argument(
        "-o", "--output", type=Path, help="a .csv file for the scores by variable, level, lead or case"
    )
    predict.add_argument(
        "-o",
        "--output",
        type=Path,
        help="an .nc, .zarr, .parquet, .csv, .h5 or .npy file, or a folder for one file for each input; "
        "default RUN_DIR/predictions.h5",
    )
    predict.add_argument(
        "--probabilities", action="store_true", help="write a mask's probabilities, not its classes"
    )
    export = add("export", "write the model for use without hvdtrain", "run_dir")
    export.add_argument(
        "-o",
        "--output",
        type=Path,
        help="a .keras file or a SavedModel folder; default: both, in RUN_DIR/export",
    )
    export.add_argument(
        "--format",
        choices=("transformers", "adapter"),
        help="write a folder for Hugging Face's transformers, or one with the LoRA weights alone; "
        "default place: RUN_DIR/export/FORMAT",
    )
    export.add_argument(
        "--bare",
        action="store_true",
        help="the model alone, without the run's transform, its task's predict or its tokenizer",
    )
    sample = add("sample", "generate text from a GPT run", "run_dir")
    sample.add_argument("--prompt", default="")
    sample.add_argument("--count", type=_at_least(1), default=1)
    sample.add_argument("--length", type=_at_least(1), default=500, help="the most tokens to add")
    sample.add_argument("--temperature", type=_at_least(0, float), default=1.0)
    sample.add_argument("--top-k", type=_at_least(1))
    sample.add_argument("--seed", type=_at_least(0), default=0)


def _add_reports(add: _AddCommand) -> None:
    add("status", "say where a run or sweep is, and when it should finish", "run_dir").add_argument(
        "--json", action="store_true"
    )
    report = add("report", "write report.html for a run, several runs or a sweep")
    report.add_argument("folders", nargs="+", type=Path, metavar="RUN_DIR")
    report.add_argument(
        "-o", "--output", type=Path, help="default: in the folder, or for several in the current one"
    )


def _add_tuning(add: _AddCommand) -> None:
    add("sweep", "run or resume a grid, a search or a cross-validation", "config", overrides=True)
    find_rate = add(
        "find-rate",
        "suggest a learning rate for a config or a script (its arguments after --), and draw the test",
        "config",
        overrides=True,
    )
    find_rate.add_argument("-o", "--output", type=Path, default=Path("find-rate.png"), help="the picture")
    find_rate.add_argument("--steps", type=_at_least(20), default=150)
    find_rate.add_argument("--lowest", type=_at_least(0, float), default=1e-6, help="the first rate")
    find_rate.add_argument("--highest", type=_at_least(0, float), default=10.0, help="the last rate")


def _add_jobs(add: _AddCommand) -> None:
    submit = add(
        "submit",
        "send a config, a sweep or a script (its arguments after --) to SLURM or PBS",
        "config",
        overrides=True,
    )
    _add_submit_options(submit)
    supervise = add(
        "supervise", "in a batch job: run the COMMAND after --, and requeue if the run can go on", "run_dir"
    )
    supervise.add_argument("--resubmit", metavar="SCRIPT", help="under PBS: the job's script, for qsub")
    trials = add(
        "run-trials", "in a sweep's batch job: run trials, with launch's options after --", "run_dir"
    )
    trials.add_argument("--within", type=Path, required=True, help="the folder whose trials are to run")
    trials.add_argument("--snapshot", type=Path, required=True, help="the code that submit saved")
    trials.add_argument("--ranks", type=_at_least(1), help="give each trial the whole job, of so many ranks")
    launch = add(
        "launch",
        "start the ranks for a config or a script (its arguments after --), and go on when some are lost",
        "config",
        overrides=True,
    )
    _add_launch_options(launch)
    for command in (submit, launch):
        _add_healing_options(command)
    submit.set_defaults(launcher=Default("srun"))
    for command in (submit, supervise, launch):
        command.add_argument(
            "--retries", type=_at_least(0), default=3, help="losses in a row that may bring no progress"
        )


def _add_set_up(add: _AddCommand) -> None:
    doctor = add("doctor", "check TensorFlow, MPI, Horovod and the devices")
    doctor.add_argument("--gpu", action="store_true", help="check this node's GPUs for correctness and speed")
    install = add("install-horovod", "build Horovod into this environment")
    install.add_argument("--gpu", action="store_true", help="with CUDA and NCCL")
    install.add_argument("--force", action="store_true", help="build again, even if a build is cached")
    install.add_argument("--source", type=Path, help="horovod-0.28.1.tar.gz, for a machine without network")
    add("install-kernels", "build the faster CPU kernels alone; install-horovod builds them too")


def _commands(parser: _Parser) -> dict[str, _Parser]:
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND")

    def add(name: str, summary: str, subject: str | None = None, overrides: bool = False) -> _Parser:
        command = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.set_defaults(command=name, run=getattr(commands, name.replace("-", "_")))
        if subject:
            command.add_argument(subject, type=Path, metavar=subject.upper())
        if overrides:
            command.add_argument(
                "overrides", nargs="*", default=[], metavar="KEY=VALUE", help="such as data.train=PATH"
            )
        if subject == "run_dir" and name not in ("status", "supervise", "run-trials"):
            command.add_argument(
                "--checkpoint", default=Default("last"), help="last (the default), best, or a step"
            )
            command.add_argument(
                "--trust",
                action="store_true",
                help="run the Python of a run that you did not train, where that is needed",
            )
        return command

    _add_training(add)
    _add_uses_of_a_run(add)
    _add_reports(add)
    _add_tuning(add)
    _add_jobs(add)
    _add_set_up(add)
    return dict(subparsers.choices)


def _is_setting(word: str) -> bool:
    """Returns whether a word is KEY=VALUE for a key of a config, and not a path such as year=2020/."""
    from hvdtrain.config.settings import Config

    key, equals, _ = word.partition("=")
    return bool(equals) and key.partition(".")[0] in Config.model_fields and not glob.glob(word)  # noqa: PTH207


def _move_settings_out_of_data(options: argparse.Namespace) -> None:
    """Undoes that --data takes all the words after it, and so also the settings."""
    if given := getattr(options, "data", None):
        settings = list(filter(_is_setting, given))
        if len(settings) == len(given):
            raise InputError(f"--data needs files, but {given[0]} is a setting.")
        options.overrides = [*options.overrides, *settings]
        options.data = [word for word in given if word not in settings]


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = _Parser(prog="hvdtrain", description="Data-parallel Keras training on Horovod and MPI.")
    parser.add_argument("--version", action="version", version=f"hvdtrain {hvdtrain.__version__}")
    known = _commands(parser)
    first = arguments[0] if arguments else ""
    if first in ("-h", "--help", "--version"):
        parser.parse_args(arguments)
    if first not in known:
        if first.replace("-", "").isalpha() and not first.startswith("-") and not Path(first).exists():
            raise InputError(
                f'"{first}" is no command and no file.{did_you_mean(first, known)} See `hvdtrain --help`.'
            )
        arguments = ["train", *arguments]
    command, *words = arguments
    rest: list[str] = []
    script: list[str] = []
    if command in ("supervise", "submit", "launch", "find-rate", "run-trials") and "--" in words:
        end = words.index("--")
        words, rest = words[:end], words[end + 1 :]
    elif command == "train":
        start = next((place for place, word in enumerate(words) if is_script(word)), len(words))
        words, script = words[:start], words[start:]
    options = known[command].parse_intermixed_args(words, argparse.Namespace(rest=rest, script=script))
    _move_settings_out_of_data(options)
    return options
