"""The keys of a sweep file."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from hvdtrain.config import text_keys
from hvdtrain.config.limits import MOST_FOLDS, MOST_RANKS_PER_TRIAL, MOST_TRIALS
from hvdtrain.config.search_settings import Range, SearchConfig, Space
from hvdtrain.config.section import AsList, Count, Section
from hvdtrain.config.settings import Location
from hvdtrain.config.yaml_file import ITEM, KEY, NULL, KeyPath

Device = int | Literal["cpu"]


class SweepConfig(Section):
    base: Location
    run_dir: Location
    arguments: Annotated[list[str], AsList] = Field(default_factory=list)  # A script's, for every trial.
    settings: dict[str, Any] = Field(default_factory=dict)  # Overrides for every trial.
    grid: dict[str, Annotated[list[Any], AsList, Field(min_length=1)]] = Field(default_factory=dict)
    tasks: list[dict[str, Any]] = Field(default_factory=list)
    search: SearchConfig | None = None
    folds: Annotated[Count, Field(ge=2, le=MOST_FOLDS)] | None = None
    repeat: Annotated[Count, Field(le=MOST_TRIALS)] = 1
    devices: Annotated[list[Device], AsList] = Field(default_factory=list)
    ranks: Annotated[Count, Field(le=MOST_RANKS_PER_TRIAL)] = 1

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.devices and len(self.devices) % self.ranks and self.ranks % len(self.devices):
            raise ValueError(f"{len(self.devices)} devices cannot be dealt out {self.ranks} to a trial")
        if self.search and (self.grid or self.tasks):
            raise ValueError(
                "a search cannot go with grid or tasks. Put what all trials share under settings"
            )
        if self.arguments and not self.is_of_script:
            raise ValueError("arguments are for a script, and base is a config. Use settings")
        points = self.search.trials if self.search else math.prod(map(len, self.grid.values()))
        if points * max(1, len(self.tasks)) * self.repeat * (self.folds or 1) > MOST_TRIALS:
            raise ValueError(
                f"grid, tasks, folds and repeat make more than {MOST_TRIALS:,} trials, which is the limit. "
                "Vary fewer keys at once"
            )
        return self

    @property
    def is_of_script(self) -> bool:
        return self.base.endswith(".py")

    @property
    def space(self) -> Space:
        if self.search:
            return self.search.space
        return {key: Range.model_construct(choices=values) for key, values in self.grid.items()}


def takes_text(path: KeyPath, word: str) -> bool:
    """Returns whether a word in a sweep file or its overrides stays text. A run's keys are dotted there."""
    match path:
        case ("base",) | ("run_dir",) | ("tasks", _, "name"):
            return not NULL.match(word)
        case ("arguments", _):
            return True
        case (
            ("grid", key, *inside)
            | ("search", "space", key, "choices", *inside)
            | ("search", "space", key, *inside)
        ) if key != KEY:
            if inside[:1] == [ITEM]:  # One of the values to try.
                inside = inside[1:]
            return text_keys.takes_text((*key.split("."), *inside), word)
        case ("tasks", _, key, *inside) | ("settings", key, *inside):
            return text_keys.takes_text((*key.split("."), *inside), word)
    return text_keys.takes_text(path, word)
