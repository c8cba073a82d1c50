"""What a batch job has under any scheduler: its resources, its command, and its submission."""

import math
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from hvdtrain.errors import InputError
from hvdtrain.files import write_private
from hvdtrain.launch.schedulers.queued_jobs import SCRIPT_NAME
from hvdtrain.runs.ownership.folders import writing_in
from hvdtrain.runs.ownership.names import free_name
from hvdtrain.runs.ownership.written import note_content


@dataclass
class Resources:
    seconds: int
    nodes: int = 1
    ranks_per_node: int = 1
    cpus_per_rank: int | None = None
    gpus_per_node: int | None = None
    has_gres: bool = True  # Whether the scheduler hands out GPUs. If not, they come with the nodes.
    partition: str | None = None
    account: str | None = None
    memory: str | None = None
    margin: float | None = None  # Seconds before the limit at which to save.
    retries: int = 3
    spare_nodes: int = 0
    healing: list[str] = field(default_factory=list)  # Options of `hvdtrain launch`.
    setup: list[str] = field(default_factory=list)  # Shell lines, such as `module load`.
    directives: list[str] = field(default_factory=list)  # Further options for the scheduler.

    @property
    def margin_seconds(self) -> int:
        margin = math.ceil(min(300, self.seconds / 4) if self.margin is None else self.margin)
        if not 0 < margin < self.seconds:
            raise InputError("--margin must be above zero and less than --time.")
        return margin

    @property
    def clock_time(self) -> str:
        minutes, seconds = divmod(self.seconds, 60)
        return f"{minutes // 60:02}:{minutes % 60:02}:{seconds:02}"

    @property
    def opening_lines(self) -> list[str]:
        lines = ["", *self.setup, "set -eu", f"cd {shlex.quote(str(Path.cwd()))}"]
        if self.gpus_per_node:  # Ranks that find no GPU are then refused, also if the scheduler granted none.
            lines.append(f"export HVDTRAIN_GPUS_PER_NODE={self.gpus_per_node}")
        return lines

    @property
    def gpus_to_ask_for(self) -> int | None:
        return self.gpus_per_node if self.has_gres else None


def supervised(resources: Resources, run_dir: str, arguments: str, options: str = "") -> str:
    """Returns the script's lines that run `launch` under the supervisor.

    `run_dir`, the `arguments` of launch and the supervisor's `options` are shell text.
    """
    python = shlex.quote(sys.executable)
    ranks = resources.nodes * resources.ranks_per_node
    healing = shlex.join(["-np", str(ranks), "--retries", str(resources.retries), *resources.healing])
    return (
        "# launch goes on when ranks are lost. The supervisor requeues the job if that is not enough.\n"
        f"exec {python} -m hvdtrain supervise --retries {resources.retries} {options}{run_dir} -- \\\n"
        f"  {python} -m hvdtrain launch {healing} {arguments}"
    )


def require_program(command: list[str]) -> None:
    if not shutil.which(command[0]):
        raise InputError(f"There is no {command[0]} on the PATH. Submit from a login node, or use --dry-run.")


def send_script(script: str, folder: Path, command: list[str]) -> str:
    """Writes and submits the script, and returns the job's id.

    Only its owner may read the script, since the arguments in it may be secret.
    """
    with writing_in(folder):
        script_file = free_name(folder.resolve() / SCRIPT_NAME)
        note_content(script_file, script.encode())
        write_private(script_file, script)
    answer = subprocess.run([*command, str(script_file)], capture_output=True, text=True)
    if answer.returncode:
        raise InputError(f"{command[0]} refused {script_file}: {answer.stderr.strip()}")
    return answer.stdout.strip().split(";")[0]
