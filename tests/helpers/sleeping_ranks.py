"""Lets waiting ranks sleep. The tests run more ranks than there are cores, and MPI waits by spinning."""

import subprocess

# With two jobs at once, spinning made each of them three times as slow. Even naps of 50 microseconds take 7%
# of a core, so they grow to a sixteenth of the wait so far, and at most to 2 milliseconds.
_SOURCE = """
#include <time.h>

enum { kShortestNap = 50000, kLongestNap = 2000000 };

static long nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000L + now.tv_nsec;
}

int sched_yield(void) {
  static __thread long wait_began, last_woke;
  const long now = nanoseconds();
  if (now - last_woke > kShortestNap) wait_began = now;  // It has done some work since its last nap.
  long nap = (now - wait_began) / 16;
  if (nap < kShortestNap) nap = kShortestNap;
  if (nap > kLongestNap) nap = kLongestNap;
  const struct timespec pause = {0, nap};
  const int result = nanosleep(&pause, 0);
  last_woke = nanoseconds();
  return result;
}
"""


def library_to_preload(folder):
    library = folder / "sleeping.so"
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", library]
    subprocess.run(command, input=_SOURCE, text=True, check=True, timeout=60)
    return str(library)
