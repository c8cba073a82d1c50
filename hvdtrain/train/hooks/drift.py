"""A check that all ranks still hold the same weights."""

from collections import Counter

from hvdtrain.errors import RunError
from hvdtrain.runs.checkpoints.variables import Variables, checksum_of
from hvdtrain.train.hook import Hook
from hvdtrain.train.run import Run
from hvdtrain.train.step.copies import Copies


class DriftCheck(Hook):
    def __init__(self, variables: Variables, every: int) -> None:
        self._variables = variables
        self._every = every

    def after_step(self, run: Run) -> None:
        if run.progress.step % self._every == 0 or run.stopped_because:
            self.at_end(run)

    def at_end(self, run: Run) -> None:
        copies = run.step.copies
        copies.on_all_ranks(_require_no_drift, copies, run.progress.step, variables=self._variables)


def _require_no_drift(copies: Copies, step: int, variables: Variables | None = None) -> None:
    cluster = copies.cluster
    checksum = checksum_of(copies.variables(lambda: variables.weights.values() if variables else ()))
    highest, lowest = cluster.max([checksum, -checksum])
    if highest != -lowest:
        checksums = cluster.gather(checksum)
        usual = Counter(checksums).most_common(1)[0][0]
        odd = [f"rank {rank} on {cluster.hosts[rank]}" for rank, own in enumerate(checksums) if own != usual]
        raise RunError(
            f"at step {step} the weights of {', '.join(odd[:5])} have drifted from the others'. Look for a "
            "hook that changes weights on some ranks only, unlike processors or faulty memory. Running "
            "again resumes from rank 0's last checkpoint."
        )
