"""The config or script that `launch` runs."""

from dataclasses import dataclass

from hvdtrain.config.snapshot import Snapshot


@dataclass(frozen=True)
class Subject:
    words: list[str]  # They follow `hvdtrain train`.
    is_script: bool
    snapshot: Snapshot  # Every start of the ranks runs this.
