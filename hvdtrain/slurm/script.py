"""Writing and submitting a batch script."""

import math
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from hvdtrain.config.units import parse_duration
from hvdtrain.errors import InputError
from hvdtrain.runs.authorship import is_job_script
from hvdtrain.runs.ownership import free_name, writing_in
from hvdtrain.system.files import write_text


def parse_time_limit(text: str) -> int:
    """Seconds, in SLURM's own notations (minutes, MM:SS, D-HH, D-HH:MM) or ours."""
    if text.isdigit():
        text += "m"
    elif re.fullmatch(r"\d+:\d\d", text):
        text = text.replace(":", "m") + "s"
    elif found := re.fullmatch(r"(\d+)-(\d+)(?::(\d\d))?", text):
        text = f"{found[1]}d{found[2]}h{found[3] or 0}m"
    try:
        return math.ceil(parse_duration(text))
    except ValueError as error:
        raise InputError(f"--time: {error}.") from None


@dataclass
class Resources:
    seconds: int
    nodes: int = 1
    ranks_per_node: int = 1
    cpus_per_rank: int | None = None
    gpus_per_node: int | None = None
    partition: str | None = None
    account: str | None = None
    memory: str | None = None
    margin: float | None = None  # Seconds before the limit at which to save.
    retries: int = 3
    launcher: str = "srun"
    setup: list[str] = field(default_factory=list)  # Shell lines, such as `module load`.
    sbatch: list[str] = field(default_factory=list)  # Further options.


def _directive(option: str, value: object = None) -> str:
    if re.search(r'["\x00-\x1f\\]', f"{option}{value}"):
        raise InputError(f"sbatch cannot take quotes, backslashes or line breaks, as in {option}={value!r}.")
    if value is None:
        return f"#SBATCH {option}"
    if re.fullmatch(r"[\w@%+=:,./-]+", str(value)):
        return f"#SBATCH {option}={value}"
    return f'#SBATCH {option}="{value}"'


def _header(resources: Resources, folder: Path, log_name: str, array: int) -> list[str]:
    margin = math.ceil(min(300, resources.seconds / 4) if resources.margin is None else resources.margin)
    if not 0 < margin < resources.seconds:
        raise InputError("--margin must be above zero and less than --time.")
    minutes, seconds = divmod(resources.seconds, 60)
    options = {
        "--job-name": re.sub(r"[^\w.-]+", "-", folder.name),
        "--nodes": resources.nodes,
        "--ntasks-per-node": resources.ranks_per_node,
        "--cpus-per-task": resources.cpus_per_rank,
        "--gres": resources.gpus_per_node and f"gpu:{resources.gpus_per_node}",
        "--mem": resources.memory,
        "--partition": resources.partition,
        "--account": resources.account,
        "--time": f"{minutes // 60:02}:{minutes % 60:02}:{seconds:02}",
        "--array": f"0-{array - 1}" if array else None,
        "--signal": f"B:USR1@{margin}",
        "--output": f"{str(folder).replace('%', '%%')}/{log_name}",
        "--open-mode": "append",
    }
    lines = ["#!/bin/bash"]
    lines += [_directive(name, value) for name, value in options.items() if value is not None]
    lines.append(_directive("--requeue"))
    for extra in resources.sbatch:
        name, _, text = extra.partition("=")
        lines.append(_directive(name, text or None))
    return [*lines, "", *resources.setup, "set -eu", f"cd {shlex.quote(str(Path.cwd()))}"]


def _supervised(resources: Resources, run_dir: str, arguments: str) -> str:
    """`run_dir` and `arguments` are shell text."""
    python = shlex.quote(sys.executable)
    cpus = f" --cpus-per-task={resources.cpus_per_rank}" if resources.cpus_per_rank else ""
    launcher = "mpirun --bind-to none"
    if resources.launcher == "srun":
        launcher = f"srun --mpi=pmix --kill-on-bad-exit{cpus}"
    return (
        "# The supervisor passes on the signal before the time limit, and requeues the job if it can go on.\n"
        f"exec {python} -m hvdtrain supervise --retries {resources.retries} {run_dir} -- \\\n"
        f"  {launcher} {python} -m hvdtrain train {arguments}"
    )


def run_script(resources: Resources, run_dir: Path, arguments: list[str]) -> str:
    body = _supervised(resources, shlex.quote(str(run_dir)), shlex.join(arguments))
    return "\n".join([*_header(resources, run_dir, "slurm-%j.log", 0), body]) + "\n"


def array_script(resources: Resources, sweep_dir: Path, trials: list[Path]) -> str:
    lines = [
        "trials=(",
        *(f"  {shlex.quote(str(trial))}" for trial in trials),
        ")",
        'trial="${trials[$SLURM_ARRAY_TASK_ID]}"',
    ]
    body = _supervised(
        resources, '"$trial"', '"$trial/trial.yaml" >>"$trial/stdout.log" 2>>"$trial/stderr.log"'
    )
    return "\n".join([*_header(resources, sweep_dir, "slurm-%A_%a.log", len(trials)), *lines, body]) + "\n"


def require_sbatch() -> None:
    if not shutil.which("sbatch"):
        raise InputError("There is no sbatch on the PATH. Submit from a login node, or use --dry-run.")


def submit(script: str, folder: Path) -> str:
    """Returns the job id."""
    with writing_in(folder):
        script_file = free_name(folder / "job.sh", is_job_script)
        write_text(script_file, script)
    answer = subprocess.run(["sbatch", "--parsable", str(script_file)], capture_output=True, text=True)
    if answer.returncode:
        raise InputError(f"sbatch refused {script_file}: {answer.stderr.strip()}")
    return answer.stdout.strip().split(";")[0]
