"""Code that runs on every rank between steps."""

from functools import cached_property
from typing import Any

from hvdtrain.train.run import Run


class Hook:
    """Override what you need. Every rank calls it at the same steps, so it may use `run.cluster`."""

    @cached_property
    def state(self) -> dict[str, Any]:
        """JSON values that are saved with each checkpoint, from rank 0, and restored before `start`."""
        return {}

    def start(self, run: Run) -> None:
        """Before the first step of each attempt."""

    def before_step(self, run: Run) -> None:
        """Before each step reads its batch."""

    def gradients(self, gradients: list[Any], weights: list[Any]) -> list[Any]:
        """Change the global mean gradients before clipping. It is traced once, into the update."""
        return gradients

    def after_step(self, run: Run) -> None:
        """After each step, and after the validation that was due at it."""

    def before_save(self) -> None:
        """On rank 0 alone: the last chance to bring `state` up to date."""

    def at_end(self, run: Run) -> None:
        """After the last step of a run that finishes, as opposed to one that stops to be resumed."""
