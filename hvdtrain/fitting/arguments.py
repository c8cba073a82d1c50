"""The arguments of a call of `Model.fit`."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hvdtrain.errors import InputError

_COUNTS = ("batch_size", "steps_per_epoch", "validation_steps", "validation_batch_size")


@dataclass
class FitArguments:
    x: Any = None
    y: Any = None
    batch_size: int | None = None
    epochs: int = 1
    verbose: int | str = "auto"
    callbacks: Any = None
    validation_split: float = 0.0
    validation_data: Any = None
    shuffle: bool | str = True
    class_weight: Mapping[Any, float] | None = None
    sample_weight: Any = None
    initial_epoch: int = 0
    steps_per_epoch: int | None = None
    validation_steps: int | None = None
    validation_batch_size: int | None = None
    validation_freq: int | list[int] = 1

    def __post_init__(self) -> None:
        for name in _COUNTS:
            value = getattr(self, name)
            if value and (value < 0 or value != int(value)):
                raise InputError(f"{name}: expected a positive whole number, but got {value!r}.")
            setattr(self, name, int(value) if value else None)
        frequency = self.validation_freq
        if not (isinstance(frequency, list) or (isinstance(frequency, int) and frequency > 0)):
            raise InputError(
                f"validation_freq: expected a number or a list of epochs, but got {frequency!r}."
            )

    def given(self) -> dict[str, Any]:
        """Returns the arguments that are not left at their defaults."""
        values = {
            field.name: (getattr(self, field.name), field.default) for field in dataclasses.fields(self)
        }
        return {
            name: value
            for name, (value, default) in values.items()
            if type(value) is not type(default) or value != default
        }

    def validates_after(self, epoch_number: int) -> bool:
        if isinstance(self.validation_freq, list):
            return epoch_number in self.validation_freq
        return epoch_number % self.validation_freq == 0
