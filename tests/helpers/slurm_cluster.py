"""A real one-node SLURM, run from a temporary folder."""

import os
import re
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.helpers.jobs import environment, wait_until

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch")
CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
TmpFS={folder}
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
ReturnToService=2
MailProg=/bin/true
NodeName={host} NodeAddr=127.0.0.1 CPUs=4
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


def _free_ports():
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        return one.getsockname()[1], other.getsockname()[1]


@contextmanager
def slurm_cluster():
    with ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        slurm, log = Slurm(folder), cleanup.enter_context((folder / "log").open("w"))

        def daemon(*command):
            process = subprocess.Popen(command, env=environment(**slurm.variables), stdout=log, stderr=log)
            cleanup.callback(process.wait, 60)
            cleanup.callback(process.terminate)

        host = socket.gethostname().split(".")[0]
        (folder / "slurm.conf").write_text(CONFIG.format(host=host, ports=_free_ports(), folder=folder))
        (folder / "munge.key").write_bytes(os.urandom(64))
        (folder / "munge.key").chmod(0o600)
        files = (f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed"))
        daemon("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        wait_until((folder / "munge.socket").exists, 30, (folder / "log").read_text)
        daemon("slurmctld", "-D", "-c")
        daemon("slurmd", "-D")
        wait_until(lambda: slurm("sinfo", "-h", "-o", "%T") == "idle", 60, (folder / "log").read_text)
        cleanup.callback(slurm.wait_until_idle, 90)
        cleanup.callback(slurm, "scancel", "--partition=all")
        yield slurm
