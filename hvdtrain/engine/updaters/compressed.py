"""`compression: bfloat16`."""

from typing import Any

import numpy as np

from hvdtrain.cluster.sums import bfloat16_sum
from hvdtrain.engine.updaters.plain import Updater, on_host


class CompressedUpdater(Updater):
    """The gradients travel at half their width. Statistics and losses keep theirs."""

    def add_ranks(self, own: Any, stop: bool, samples: int) -> Any:
        backend = self.cluster.backend
        gradients, rest = np.split(on_host(own), [self.layout.gradient_size])
        return np.concatenate([bfloat16_sum(backend, gradients), backend.sum(rest)])
