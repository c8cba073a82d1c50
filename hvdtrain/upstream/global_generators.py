"""Python's and NumPy's global generators, which users' readers and callbacks share across threads."""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

# Held by whoever draws, since a reader on another thread seeds them for each item.
GLOBAL_GENERATORS = threading.RLock()


def seed_globally(key: int) -> None:
    random.seed(key)
    np.random.seed(key % 2**32)


@contextmanager
def global_generators_borrowed() -> Iterator[None]:
    """Nobody else draws meanwhile, and afterwards they are as before."""
    with GLOBAL_GENERATORS:
        python, numpy = random.getstate(), np.random.get_state()
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)
