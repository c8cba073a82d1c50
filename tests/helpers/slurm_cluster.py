"""A real SLURM on this machine, run from a temporary folder."""

import os
import re
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.helpers.jobs import environment, wait_until

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch")
CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={port}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
TmpFS={folder}
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
ReturnToService=2
MailProg=/bin/true
{nodes}
PartitionName=all Nodes=ALL Default=YES
"""


class Slurm:
    def __init__(self, folder):
        self.variables = {"SLURM_CONF": str(folder / "slurm.conf")}

    def __call__(self, *command, cwd=None):
        options = {"env": environment(**self.variables), "capture_output": True, "text": True, "timeout": 60}
        return subprocess.run([str(word) for word in command], cwd=cwd, **options).stdout.strip()

    def facts(self, job):
        return dict(re.findall(r"(\w+)=(\S*)", self("scontrol", "show", "job", job)))

    def wait_until_idle(self, seconds=300):
        wait_until(lambda: not self("squeue", "--noheader"), seconds, lambda: self("squeue"))


def _free_ports(count):
    with ExitStack() as held:
        servers = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in servers]


def _configure(folder, names, has_gpus):
    host = socket.gethostname().split(".")[0]
    port, *ports = _free_ports(1 + len(names))
    gres = " Gres=gpu:2" if has_gpus else ""
    lines = [
        f"NodeName={name} NodeAddr=127.0.0.1 Port={own} CPUs=4{gres}"
        for name, own in zip(names, ports, strict=True)
    ]
    if has_gpus:  # SLURM takes any device for a GPU.
        lines.append("GresTypes=gpu")
        (folder / "gres.conf").write_text("Name=gpu File=/dev/zero\nName=gpu File=/dev/full\n")
    (folder / "hosts").write_text(f"127.0.0.1 localhost {host} {' '.join(f'host-of-{n}' for n in names)}\n")
    text = CONFIG.format(host=host, port=port, folder=folder, nodes="\n".join(lines))
    (folder / "slurm.conf").write_text(text)


@contextmanager
def slurm_cluster(nodes=(), has_gpus=False):
    """Of one node, unless `nodes` names several. Each of those has a host name that is not SLURM's for it."""
    if missing := [name for name in PROGRAMS if not shutil.which(name)]:
        pytest.skip(f"no {', '.join(missing)} on the PATH: apt-get install slurm-wlm munge")
    if os.geteuid():
        pytest.skip("the test cluster's daemons need root")
    with ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        slurm, log = Slurm(folder), cleanup.enter_context((folder / "log").open("w"))

        def daemon(*command):
            process = subprocess.Popen(command, env=environment(**slurm.variables), stdout=log, stderr=log)
            cleanup.callback(process.wait, 60)
            cleanup.callback(process.terminate)

        _configure(folder, nodes or [socket.gethostname().split(".")[0]], has_gpus)
        (folder / "munge.key").write_bytes(os.urandom(64))
        (folder / "munge.key").chmod(0o600)
        files = (f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed"))
        daemon("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        wait_until((folder / "munge.socket").exists, 30, (folder / "log").read_text)
        daemon("slurmctld", "-D", "-c")
        for node in nodes:
            named = f"mount --bind {folder}/hosts /etc/hosts && hostname host-of-{node}"
            daemon("unshare", "--uts", "--mount", "sh", "-c", f"{named} && exec slurmd -D -N {node}")
        if not nodes:
            daemon("slurmd", "-D")
        wait_until(lambda: slurm("sinfo", "-h", "-o", "%T") == "idle", 60, (folder / "log").read_text)
        cleanup.callback(slurm.wait_until_idle, 90)
        cleanup.callback(slurm, "scancel", "--partition=all")
        yield slurm
