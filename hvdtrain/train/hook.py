"""Code that runs between steps."""

from functools import cached_property
from typing import Any

from hvdtrain.train.run import Run


class Hook:
    """The base class of code that runs between steps. Override the methods that you need.

    Every rank of `run.cluster` calls a hook at the same steps, so it may use that cluster. In a script that
    runs once, the cluster is rank 0 alone.
    """

    @cached_property
    def state(self) -> dict[str, Any]:
        """Holds JSON values that are saved with each checkpoint, from rank 0, and restored before `start`."""
        return {}

    def start(self, run: Run) -> None:
        """Runs before the first step of each attempt."""

    def before_step(self, run: Run) -> None:
        """Runs before each step reads its batch."""

    def gradients(self, gradients: list[Any], weights: list[Any]) -> list[Any]:
        """Returns the gradients to use in place of the global mean gradients, before clipping.

        It is traced once, into the update.
        """
        return gradients

    def after_step(self, run: Run) -> None:
        """Runs after each step, and after the validation that was due at that step."""

    def before_save(self) -> None:
        """Runs on rank 0 alone before a save, as the last chance to bring `state` up to date."""

    def at_end(self, run: Run) -> None:
        """Runs after the last step of a run that finishes, but not when a run stops to be resumed."""
