"""The keys of a sweep file."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from hvdtrain.config import text_keys
from hvdtrain.config.limits import MOST_RANKS_PER_TRIAL, MOST_TRIALS
from hvdtrain.config.section import AsList, Count, Section
from hvdtrain.config.settings import Location
from hvdtrain.config.yaml_file import ITEM, KEY, NULL, KeyPath

Device = int | Literal["cpu"]
Slot = list[Device | None]  # The devices of one trial. None stands for whatever the machine has.


class SweepConfig(Section):
    base: Location
    run_dir: Location
    grid: dict[str, Annotated[list[Any], AsList, Field(min_length=1)]] = Field(default_factory=dict)
    tasks: list[dict[str, Any]] = Field(default_factory=list)
    repeat: Annotated[Count, Field(le=MOST_TRIALS)] = 1
    devices: Annotated[list[Device], AsList] = Field(default_factory=list)
    ranks: Annotated[Count, Field(le=MOST_RANKS_PER_TRIAL)] = 1

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if len(self.devices) % self.ranks:
            raise ValueError(f"{len(self.devices)} devices cannot be dealt out {self.ranks} to a trial")
        points = math.prod(len(values) for values in self.grid.values())
        if points * max(1, len(self.tasks)) * self.repeat > MOST_TRIALS:
            raise ValueError(
                f"grid, tasks and repeat make more than {MOST_TRIALS:,} trials, which is the limit. Vary "
                "fewer keys at once"
            )
        return self

    @property
    def slots(self) -> list[Slot]:
        """One for each trial that runs at one time."""
        if not self.devices:
            return [[None] * self.ranks]
        starts = range(0, len(self.devices), self.ranks)
        return [list(self.devices[start : start + self.ranks]) for start in starts]


def takes_text(path: KeyPath, word: str) -> bool:
    """For a sweep file or its overrides, in which a run's keys are dotted."""
    match path:
        case ("base",) | ("run_dir",) | ("tasks", _, "name"):
            return not NULL.match(word)
        case ("grid", key, *inside) if key != KEY:
            if inside[:1] == [ITEM]:  # One of the values to try.
                inside = inside[1:]
            return text_keys.takes_text((*key.split("."), *inside), word)
        case ("tasks", _, key, *inside):
            return text_keys.takes_text((*key.split("."), *inside), word)
    return text_keys.takes_text(path, word)
