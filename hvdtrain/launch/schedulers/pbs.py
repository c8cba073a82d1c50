"""A batch script for PBS Professional and OpenPBS."""

import re
import shlex
from pathlib import Path

from hvdtrain.errors import InputError
from hvdtrain.launch.schedulers.batch_job import Resources, supervised

SUBMIT = ["qsub"]


def _chunks(resources: Resources) -> str:
    memory = resources.memory
    if memory and memory[-1].upper() in "KMGT":  # SLURM's way to write it.
        memory = f"{memory.lower()}b"
    elif memory and memory.isdigit():  # PBS would take it for bytes.
        memory += "mb"
    each = {
        "mpiprocs": resources.ranks_per_node,
        "ncpus": resources.ranks_per_node * (resources.cpus_per_rank or 1),
        "ngpus": resources.gpus_to_ask_for,
        "mem": memory,
    }
    listed = (f"{name}={value}" for name, value in each.items() if value)
    return ":".join([str(resources.nodes + resources.spare_nodes), *listed])


def run_script(resources: Resources, run_dir: Path, arguments: list[str]) -> str:
    options = [
        f"-N {re.sub(r'[^A-Za-z0-9_.-]+', '-', f'hvdtrain-{run_dir.name}')}",
        f"-l select={_chunks(resources)}",
        "-l place=scatter",
        f"-l walltime={resources.clock_time}",
        resources.partition and f"-q {resources.partition}",
        resources.account and f"-A {resources.account}",
        "-j oe",
        "-r y",
        # PBS otherwise ends a job that loses a node. With it, a job may also start on nodes that have failed.
        "-W tolerate_node_failures=all" if resources.spare_nodes else None,
        *resources.directives,
    ]
    directives = [f"#PBS {option}" for option in options if option]
    if odd := [line for line in directives if re.search(r"[\x00-\x1f]", line)]:
        raise InputError(f"qsub cannot take line breaks, as in {odd[0]!r}.")
    folder = shlex.quote(str(run_dir))
    # PBS would hand over its own log only when the job has ended.
    log = f'exec >>{folder}/"pbs-$PBS_JOBID.log" 2>&1'
    body = supervised(resources, folder, shlex.join(arguments), '--resubmit "$0" ')
    return "\n".join(["#!/bin/bash", *directives, "", log, *resources.opening_lines, body]) + "\n"
