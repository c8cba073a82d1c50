"""Batch scripts for SLURM."""

import math
import re
import shlex
import subprocess
import sys
from pathlib import Path

from hvdtrain.config.units import parse_duration
from hvdtrain.errors import InputError
from hvdtrain.launch.schedulers.batch_job import Resources, supervised

SUBMIT = ["sbatch", "--parsable"]


def parse_time_limit(text: str, option: str = "--time") -> int:
    """Returns the seconds of a limit in SLURM's notations (minutes, MM:SS, D-HH, D-HH:MM) or ours."""
    if text.isdigit():
        text += "m"
    elif re.fullmatch(r"\d+:\d\d", text):
        text = text.replace(":", "m") + "s"
    elif found := re.fullmatch(r"(\d+)-(\d+)(?::(\d\d))?", text):
        text = f"{found[1]}d{found[2]}h{found[3] or 0}m"
    try:
        seconds = math.ceil(parse_duration(text))
    except ValueError as error:
        raise InputError(f"{option}: {error}.") from None
    if seconds <= 0:
        raise InputError(f"{option} must be above zero.")
    return seconds


def may_hand_out_gpus(directives: list[str]) -> bool:
    """Returns False only if SLURM says that it counts no GPU on any node.

    It asks about all partitions, so that sbatch still refuses at once a job that names one without GPUs.
    """
    if any(re.match(r"--clusters?\b(?!-)|-M", option) for option in directives):  # The job goes elsewhere.
        return True
    try:
        command = ["sinfo", "--all", "--noheader", "--format=%G"]
        answer = subprocess.run(command, capture_output=True, text=True, check=True, timeout=30).stdout
    except (OSError, subprocess.SubprocessError):
        return True
    return not answer.strip() or bool(re.search(r"\bgpu\b", answer))


def _directive(option: str, value: object = None) -> str:
    if re.search(r'["\x00-\x1f\\]', f"{option}{value}"):
        raise InputError(f"sbatch cannot take quotes, backslashes or line breaks, as in {option}={value!r}.")
    if value is None:
        return f"#SBATCH {option}"
    if re.fullmatch(r"[\w@%+=:,./-]+", str(value)):
        return f"#SBATCH {option}={value}"
    return f'#SBATCH {option}="{value}"'


def _header(resources: Resources, folder: Path, log_name: str, array: str | None = None) -> list[str]:
    options = {
        "--job-name": re.sub(r"[^\w.-]+", "-", folder.name),
        "--nodes": resources.nodes + resources.spare_nodes,
        "--ntasks-per-node": resources.ranks_per_node,
        "--cpus-per-task": resources.cpus_per_rank,
        "--gres": resources.gpus_to_ask_for and f"gpu:{resources.gpus_to_ask_for}",
        "--mem": resources.memory,
        "--partition": resources.partition,
        "--account": resources.account,
        "--time": resources.clock_time,
        "--array": array,
        "--signal": f"B:USR1@{resources.margin_seconds}",
        "--output": f"{str(folder).replace('%', '%%')}/{log_name}",
        "--open-mode": "append",
    }
    lines = ["#!/bin/bash"]
    lines += [_directive(name, value) for name, value in options.items() if value is not None]
    lines += [_directive("--requeue"), _directive("--no-kill")]  # The job outlives a node.
    for extra in resources.directives:
        name, _, text = extra.partition("=")
        if not name.startswith("-"):
            raise InputError(
                f"--sbatch: {extra} is no option. Write it as sbatch takes it, as in --qos=long."
            )
        lines.append(_directive(name, text or None))
    return [*lines, *resources.opening_lines]


def run_script(resources: Resources, run_dir: Path, arguments: list[str]) -> str:
    body = supervised(resources, shlex.quote(str(run_dir)), shlex.join(arguments))
    return "\n".join([*_header(resources, run_dir, "slurm-%j.log"), body]) + "\n"


def _sweep_supervised(resources: Resources, sweep_dir: Path, scope: str, options: list[str]) -> str:
    """Returns the script's lines that run a sweep's trials under the supervisor.

    `scope` is shell text for the folder whose trials are to run.
    """
    python, retries = shlex.quote(sys.executable), f"--retries={resources.retries}"
    words = shlex.join([*options, "--", retries, *resources.healing])
    return (
        f"exec {python} -m hvdtrain supervise {retries} {scope} -- \\\n"
        f"  {python} -m hvdtrain run-trials {shlex.quote(str(sweep_dir))} --within {scope} {words}"
    )


def sweep_script(resources: Resources, sweep_dir: Path, snapshot_file: Path) -> str:
    """Returns the batch script of a single job, whose allocation the trials fill."""
    scope = shlex.quote(str(sweep_dir))
    body = _sweep_supervised(resources, sweep_dir, scope, [f"--snapshot={snapshot_file}"])
    return "\n".join([*_header(resources, sweep_dir, "slurm-%j.log"), body]) + "\n"


def array_script(
    resources: Resources, sweep_dir: Path, snapshot_file: Path, folders: list[Path], at_once: int | None
) -> str:
    """Returns the batch script of a job array. Each task runs one folder's trials, on all of its ranks."""
    lines = [
        "folders=(",
        *(f"  {shlex.quote(str(folder))}" for folder in folders),
        ")",
        'folder="${folders[$SLURM_ARRAY_TASK_ID]}"',
    ]
    options = [f"--snapshot={snapshot_file}", f"--ranks={resources.nodes * resources.ranks_per_node}"]
    body = _sweep_supervised(resources, sweep_dir, '"$folder"', options)
    array = f"0-{len(folders) - 1}" + (f"%{at_once}" if at_once else "")
    return "\n".join([*_header(resources, sweep_dir, "slurm-%A_%a.log", array), *lines, body]) + "\n"
