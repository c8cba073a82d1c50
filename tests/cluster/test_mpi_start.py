"""Cray's check at the start of MPI, played by a library that is loaded in front of the real MPI."""

import os
import sys

import pytest

from hvdtrain.cluster.placement import mpirun_command
from tests.cluster.test_stacks import compiled
from tests.helpers.jobs import Job

pytestmark = pytest.mark.slow
CRAYS_CHECK = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

int MPI_Init_thread(int* count, char*** words, int wanted, int* granted) {
  const char* setting = getenv("MPICH_GPU_SUPPORT_ENABLED");
  if (atoi(setting) && !dlsym(RTLD_DEFAULT, "gtl_is_linked")) {
    fputs("MPIDI_CRAY_init: GPU_SUPPORT_ENABLED is requested, but GTL library is not linked\n", stderr);
    exit(9);
  }
  fprintf(stderr, "MPI starts with %s.\n", setting);
  void* mpi = dlopen("libmpi.so.40", RTLD_LAZY | RTLD_GLOBAL);
  return ((int (*)(int*, char***, int, int*))dlsym(mpi, "PMPI_Init_thread"))(count, words, wanted, granted);
}
"""
OURS = "from hvdtrain.cluster.startup import join; join()"
PLAIN = "import horovod.tensorflow.keras as hvd; hvd.init()"


@pytest.mark.parametrize(("code", "has_gtl"), [(OURS, False), (OURS, True), (PLAIN, False)])
def test_gpu_support_stays_on_only_where_its_library_is_loaded(tmp_path, code, has_gtl):
    libraries = [os.environ["LD_PRELOAD"], compiled(tmp_path / "check.so", CRAYS_CHECK)]
    if has_gtl:
        libraries.append(compiled(tmp_path / "libmpi_gtl_cuda.so.0", "void gtl_is_linked() {}"))
    code += "; import os; print('Afterwards', os.environ['MPICH_GPU_SUPPORT_ENABLED'])"
    words = [*mpirun_command(1), "env", f"LD_PRELOAD={':'.join(libraries)}", sys.executable, "-c", code]
    output = Job(words, MPICH_GPU_SUPPORT_ENABLED="1").wait(0, 120).output
    assert f"MPI starts with {int(has_gtl)}." in output and "Afterwards 1" in output
