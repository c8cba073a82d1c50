"""Which parts of a file make a sample, and how they are arranged in a batch.

Inside the data layer a sample is flat: "x", "y" and "weight", or "x#0", "x#1" for a list of inputs and
"x.image" for named ones. `nest` gives the arrangement that tasks and transforms see.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from hvdtrain.config.data import DataConfig
from hvdtrain.errors import InputError


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        if key.startswith(("x#", "y#")):
            nested.setdefault(key[0], []).append(value)
        elif key.startswith(("x.", "y.")):
            nested.setdefault(key[0], {})[key[2:]] = value
        else:
            nested[key] = value
    return nested


def unnest(nested: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for role, value in nested.items():
        if role in ("x", "y") and isinstance(value, Mapping):
            flat |= {f"{role}.{name}": item for name, item in value.items()}
        elif role in ("x", "y") and type(value) in (list, tuple) and hasattr(value[0], "shape"):
            flat |= {f"{role}#{index}": item for index, item in enumerate(value)}
        else:
            flat[role] = value
    return flat


def config_key(key: str) -> str:
    return "data." + key.split("#")[0]


@dataclass(frozen=True)
class Selection:
    config: DataConfig
    targets: bool = True  # False for prediction, where the files need no y.
    # What the training data settled, which other data must follow.
    classes: list[str] = field(default_factory=list)
    columns_in_order: dict[str, Any] = field(default_factory=dict)

    def _roles(self, x: Any, y: Any) -> dict[str, Any]:
        config = self.config
        roles = {"x": config.x or x}
        if self.targets:
            roles |= {"y": config.y or y, "weight": config.weight}
        return {role: names for role, names in roles.items() if names is not None}

    def arrays(self, x: str = "x", y: str = "y") -> dict[str, str]:
        """Key -> name in the file, for formats of arrays. A list of names is several inputs."""
        keys: dict[str, Any] = {}
        for role, names in self._roles(x, y).items():
            if isinstance(names, list):
                several = {f"{role}#{index}": name for index, name in enumerate(names)}
                keys |= several if len(names) > 1 else {role: names[0]}
            else:
                keys |= unnest({role: names})
        for key, name in keys.items():
            if not isinstance(name, str):
                raise InputError(f"{config_key(key)}: {name} groups columns, but these files are not tables.")
        return keys

    def columns(self, available: list[str], path: str) -> dict[str, str | list[str]]:
        """Key -> column, or columns side by side, for tables."""
        config = self.config
        if config.y is None and config.x is None and self.targets and "y" not in available:
            raise InputError(f"data.y: name the column to predict. {path} has: {', '.join(available)}.")
        targets = leaves(config.y or "y") + leaves(config.weight)
        others = [name for name in available if name not in targets]
        keys: dict[str, Any] = {}
        for role, names in self._roles(others, "y").items():
            if isinstance(names, list) and any(isinstance(item, list) for item in names):
                keys |= {f"{role}#{index}": item for index, item in enumerate(names)}
            else:
                keys |= unnest({role: names}) if isinstance(names, dict) else {role: names}
        return keys


def leaves(names: Any) -> list[str]:
    if isinstance(names, dict | list):
        return [
            leaf for item in (names.values() if isinstance(names, dict) else names) for leaf in leaves(item)
        ]
    return [] if names is None else [names]
