"""Lets waiting ranks sleep. The tests run more ranks than there are cores, and MPI waits by spinning."""

import subprocess

# With two jobs at once, spinning made each of them three times as slow.
_SOURCE = """
#include <time.h>
int sched_yield(void) {
  const struct timespec pause = {0, 50000};
  return nanosleep(&pause, 0);
}
"""


def library_to_preload(folder):
    library = folder / "sleeping.so"
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", library]
    subprocess.run(command, input=_SOURCE, text=True, check=True, timeout=60)
    return str(library)
