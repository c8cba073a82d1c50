"""Intel's real mpirun and library. `launch/mpi_matrix.sh --mpis intel` runs these; elsewhere they skip."""

import ctypes.util
import re
import signal
import subprocess
import sys

import pytest

from hvdtrain.runs.folder import RunFolder
from tests.helpers.jobs import HVDTRAIN, ROOT, Job, result, start, wait_until
from tests.helpers.toy import slowly
from tests.launch import test_healing, test_slurm
from tests.launch.test_slurm import logs, wait_for_steps

pytestmark = pytest.mark.slow
slurm, matrix_backend = test_slurm.slurm, test_healing.matrix_backend


@pytest.fixture(scope="module", autouse=True)
def _intel():
    if "Intel" not in subprocess.run(["mpirun", "--version"], capture_output=True, text=True).stdout:
        pytest.skip("mpirun is not Intel's: launch/mpi_matrix.sh --mpis intel")


@pytest.fixture
def endless(project, matrix_backend):
    return [project, "steps=100000", slowly(project, 0.1), f"backend={matrix_backend}"]


SHOWS_PMI = """
import os
from hvdtrain.cluster.startup import join

size = join().size
print(f"{size} joined, by PMI-2: {'libpmi2' in open('/proc/self/maps').read()}.")
assert "I_MPI_PMI_LIBRARY" not in os.environ
"""


@pytest.mark.parametrize(("launcher", "is_pmi2"), [("srun --mpi=pmi2", True), ("salloc -n2 mpirun", False)])
def test_under_srun_the_ranks_get_slurms_pmi_library(slurm, matrix_backend, launcher, is_pmi2):
    if not ctypes.util.find_library("pmi2"):
        pytest.skip("SLURM's PMI-2 library is missing: apt-get install libpmi2-0")
    job = Job([*launcher.split(), "-n", "2", sys.executable, "-c", SHOWS_PMI], **slurm.variables)
    assert job.wait(0, 60).output.count(f"2 joined, by PMI-2: {is_pmi2}.") == 2, job.output


def test_launch_takes_the_plug_in_for_the_pmi_library_that_the_site_has_set(slurm, project, matrix_backend):
    words = ["salloc", "-n2", *HVDTRAIN, "launch", project, "-np=2", "steps=2", f"backend={matrix_backend}"]
    Job(words, I_MPI_PMI_LIBRARY="libpmix.so.2", **slurm.variables).wait(0, 120)
    assert RunFolder(project.with_name("run")).attempts()[0]["world_size"] == 2


def test_the_batch_script_for_mpirun_saves_and_requeues(slurm, endless, tmp_path):
    folder = tmp_path / "run"
    script = ["--nodes=1", "--ntasks-per-node=2", ROOT / "launch/slurm_mpirun.sbatch"]
    job = slurm("sbatch", "--parsable", *script, folder, *endless, cwd=tmp_path)
    wait_for_steps(folder, 2)
    slurm("scancel", "--batch", "--signal=USR1", job)
    wait_until(lambda: "equeueing" in logs(tmp_path), 60, lambda: logs(tmp_path))
    slurm("scancel", job)
    assert re.search(r"by SIGUSR1.*Requeueing: the run stopped", logs(tmp_path), re.DOTALL), logs(tmp_path)
    assert RunFolder(folder).checkpoint_steps()[-1] == result(folder)["step"]


@pytest.mark.parametrize(("kind", "reason"), [("launch", "SIGUSR1"), ("mpirun", "mpirun was killed")])
def test_usr1_to_what_the_user_started_saves_and_stops(endless, tmp_path, kind, reason):
    job = start("launch", *endless, "-np=2") if kind == "launch" else start(*endless, ranks=2)
    job.wait_for_step(tmp_path / "run", 2)
    job.process.send_signal(signal.SIGUSR1)
    wait_until(lambda: not job.family(), 30, lambda: job.output)
    assert result(tmp_path / "run")["reason"] == reason


def test_a_sweep_waits_until_its_trial_has_saved(project, matrix_backend, tmp_path):
    project.write_text(f"{project.read_text()}\nbackend: {matrix_backend}\n")
    (tmp_path / "sweep.yaml").write_text(
        "base: config.yaml\nrun_dir: study\nranks: 2\ngrid: {steps: [100000]}\n"
    )
    job = start("sweep", tmp_path / "sweep.yaml")
    trial = wait_until(lambda: next(tmp_path.glob("study/*/*/metrics.jsonl"), None), 120, lambda: job.output)
    job.wait_for_step(trial.parent, 2)
    job.process.send_signal(signal.SIGINT)
    assert not job.wait(75, 60).family() and result(trial.parent)["reason"] == "SIGUSR1"
