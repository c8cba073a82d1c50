"""What the training data decides, and all other data of the run must follow."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

Columns = dict[str, str | list[str]]  # A sample's key -> a table's column, or columns side by side.

# Rules 1 sort inputs by name, cut colour to 8 bits, reverse MATLAB's axes, feed pandas' named index to the
# model, keep two spellings of an accent apart, and pass over a class named "license". A model that was
# trained under them must go on getting its data that way.
FIRST_RULES, CURRENT_RULES = 1, 2


@dataclass(frozen=True)
class Schema:
    classes: list[str] = field(default_factory=list)
    columns: Columns = field(default_factory=dict)
    rules: int = CURRENT_RULES
    preparation: dict[str, Any] | None = None  # See `Preparation`.
    time_step: float | None = None  # Between the rows of a window.

    def to_json(self) -> dict[str, Any]:
        saved = {"classes": self.classes, "columns": self.columns, "rules": self.rules}
        where_known = {"preparation": self.preparation, "time_step": self.time_step}
        return saved | {key: value for key, value in where_known.items() if value}

    @classmethod
    def from_json(cls, saved: Mapping[str, Any] | None) -> Self:
        if not saved:
            return cls()
        rules = saved.get("rules", FIRST_RULES)
        return cls(
            saved.get("classes", []),
            saved.get("columns", {}),
            rules,
            saved.get("preparation"),
            saved.get("time_step"),
        )
