"""Launchers, MPI libraries and compilers of other sites. launch/mpi_matrix.sh runs a part on each MPI."""

import os
import shutil
import subprocess
import sys

import pytest

from hvdtrain.cluster import mpi_libraries
from hvdtrain.cluster.placement import UNKNOWN_SIZE, Launch, child_environment, detect_launch
from hvdtrain.errors import InputError
from hvdtrain.upstream.install.compilers import find_mpi_compiler
from tests.helpers.jobs import Job, launcher, run

SRUN = "SLURM_PROCID=1 SLURM_LOCALID=0 SLURM_STEP_NUM_TASKS=2"
PALS = "PALS_APID=a PALS_RANKID=5 PALS_LOCAL_RANKID=1 PALS_LOCAL_SIZE=4"
HYDRA = "MPI_LOCALRANKID=1 MPI_LOCALNRANKS=4"


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (f"{PALS} PMI_RANK=5 PMI_SIZE=8", Launch("pals", 5, 8, 1, 4)),
        (f"{PALS} PMIX_RANK=5", Launch("pals", 5, UNKNOWN_SIZE, 1, 4)),
        ("PMIX_RANK=5 PMIX_NAMESPACE=prte-node@2", Launch("pmix", 5, UNKNOWN_SIZE)),
        (f"{SRUN} PMIX_RANK=5 PMIX_NAMESPACE=prte-node@2", Launch("pmix", 5, UNKNOWN_SIZE)),
        (f"{SRUN} PMIX_RANK=1 PMIX_NAMESPACE=slurm.pmix.7.0", Launch("srun", 1, 2)),
        (f"{SRUN} PALS_APID=7.0 PALS_RANKID=1", Launch("srun", 1, 2)),
        (f"{SRUN} PMI_RANK=1 PMI_SIZE=2", Launch("srun", 1, 2)),
        (f"{SRUN} {HYDRA} PMI_RANK=5 PMI_SIZE=8", Launch("mpirun", 5, 8, 1, 4)),
        (f"{SRUN} {HYDRA} PMI_ID=5 PMI_PORT=node:1", Launch("mpirun", 5, UNKNOWN_SIZE, 1, 4)),
        ("SLURM_STEP_NUM_TASKS=1 PMIX_RANK=0 PMIX_NAMESPACE=slurm.pmix.7.0", Launch()),
    ],
)
def test_a_launcher_is_recognised_and_a_child_is_no_rank(variables, expected, monkeypatch):
    for pair in [*variables.split(), "PALS_TRANSFER=0"]:
        monkeypatch.setenv(*pair.split("="))
    assert detect_launch() == expected
    assert detect_launch(child_environment()) == Launch() and "PALS_TRANSFER" in child_environment()


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["mpi", "horovod"])
def test_large_messages_travel_in_pieces(backend):
    """Also with a variable that one site sets for everybody."""
    command = [*launcher(3), sys.executable, "-m", "tests.cluster.large_messages", backend]
    output = Job(command, HOROVOD_MPI_THREADS_DISABLE="1").wait(0).output
    assert output.count(f"{backend} passed") == 3


JOINS = """
import os
for name in ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE"):
    os.environ.pop(name, None)
from hvdtrain.cluster.startup import join
from hvdtrain.cluster.placement import detect_launch
print(f"{detect_launch().launcher} joined {join().size}")
"""


@pytest.mark.slow
def test_ranks_join_when_only_mpi_knows_their_number():
    assert Job([*launcher(2), sys.executable, "-c", JOINS]).wait(0).output.count("pmix joined 2") == 2


@pytest.mark.slow
def test_a_rank_that_mpi_leaves_alone_is_refused_without_a_size(project):
    output = run(project, status=2, PALS_RANKID="0", PALS_LOCAL_SIZE="4")
    assert "at least 4 ranks, but the communicator has 1" in output


@pytest.mark.slow
def test_an_mpi_that_started_for_one_thread_is_refused():
    code = "from mpi4py import MPI; from hvdtrain.cluster.startup import join; join()"
    variables = {"MPI4PY_RC_THREAD_LEVEL": "single", "HOROVOD_MPI_THREADS_DISABLE": "1"}
    output = Job([*launcher(2), sys.executable, "-c", code], **variables).wait(1).output
    assert "unset HOROVOD_MPI_THREADS_DISABLE" in output


def compiled(path, code, *flags):
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-x", "none", "-o", path, *flags]
    subprocess.run(command, input=code, text=True, check=True, timeout=60)
    return str(path)


def test_extensions_on_two_mpi_libraries_are_refused(tmp_path):
    one, other = (compiled(tmp_path / f"{name}.so", "void PMPI_Init() {}") for name in ("one", "other"))
    first, second, third = (
        compiled(tmp_path / f"{number}.so", "void PMPI_Init(); void start() { PMPI_Init(); }", library)
        for number, library in enumerate((one, one, other))
    )
    mpi_libraries.require_one_mpi(first, second)
    with pytest.raises(InputError, match=r"one\.so, but Horovod was built for .*other\.so.*install-horovod"):
        mpi_libraries.require_one_mpi(first, third)


@pytest.fixture
def cray(tmp_path, monkeypatch):
    """A PATH with a wrapper that brings an MPI along, and neither mpirun nor mpicxx."""
    (tmp_path / "mpi.h").write_text(
        "#define MPI_VERSION 3\ninline int MPI_Init(int*, char***) { return 0; }\n"
    )
    compiler = f'PATH="{os.environ["PATH"]}" exec {shutil.which("c++")}'
    (tmp_path / "CC").write_text(f'#!/bin/sh\n{compiler} -I{tmp_path} "$@"\n')
    (tmp_path / "CC").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    return tmp_path


def test_crays_wrappers_are_used_and_another_mpi_behind_them_is_noticed(cray):
    found = find_mpi_compiler()
    assert (found.environment["CC"], found.environment["CXX"]) == ("cc", "CC")
    (cray / "mpi.h").write_text((cray / "mpi.h").read_text().replace("3", "4"))
    assert find_mpi_compiler().version != found.version


def test_a_wrapper_without_mpi_is_refused(cray):
    (cray / "mpi.h").write_text("#error no MPI is loaded\n")
    with pytest.raises(InputError, match=r"needs mpicxx.*cray-mpich"):
        find_mpi_compiler()
