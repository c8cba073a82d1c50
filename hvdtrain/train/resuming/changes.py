"""The differences between a checkpoint's run and this one, and what follows from them."""

import difflib
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import keras

from hvdtrain.config.references import is_code_key, is_reference
from hvdtrain.config.settings import flatten
from hvdtrain.errors import ChangedError
from hvdtrain.runs.checkpoints.manifest import Identity
from hvdtrain.runs.migrations.format_1_layers import UNSTABLE_SETTINGS, describe_layers
from hvdtrain.train.resuming.code.describe import BYTECODE, SOURCE
from hvdtrain.train.resuming.identity import WHOLE_MODEL

Lines = dict[str, str]  # Under each changed key, a line that shows the change.

_CHANGE_ORDER = (
    "seed",
    "batch_size",
    "data.shuffle",
    "data.window",
    "data.train",
    "data.mix",
    "data.group_by_length",
)
_CHANGE_SCORES = (
    "loss",
    "task",
    "data.transform",
    "data.x",
    "data.y",
    "data.weight",
    "data.classes",
    "data.valid",
    *(
        "data.split_by",
        "data.time",
        "data.patch",
        "data.missing",
        "data.categorical",
        "data.text",
        "data.tokens",
    ),
    *("data.normalize", "data.channels", "data.pad"),
)
_NEVER_ACCEPTED = ("weights.", "optimizer_state")
# The first gave values that the checkpoint replaces, and Keras may draw the second anew in each process.
_ONLY_REMARKED = re.compile(r"initializer|\.seed$")
_MOST_SHOWN = 12
_MOST_CHARACTERS_SHOWN = 160


def renumbered(saved: Collection[str], now: Collection[str]) -> dict[str, str]:
    """The new name of each, if they differ only as `forward_lstm` and `forward_lstm_3` do."""

    def stems(names: Collection[str]) -> list[str]:
        return [re.sub(r"_\d+", "", name) for name in names]

    is_renumbered = stems(saved) == stems(now) and set(saved) != set(now)
    return dict(zip(saved, now, strict=True)) if is_renumbered else {}


def _with_names_of(saved: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    new_names = renumbered(saved, now)
    return {new_names.get(name, name): value for name, value in saved.items()}


def _cut(text: str) -> str:
    return text if len(text) <= _MOST_CHARACTERS_SHOWN else f"{text[:_MOST_CHARACTERS_SHOWN]}..."


def _code_change(before: list[str], after: list[str]) -> str:
    """The first lines that differ."""
    for tag, start, stop, new_start, new_stop in difflib.SequenceMatcher(None, before, after).get_opcodes():
        if tag != "equal":
            old, new = "; ".join(before[start:stop]), "; ".join(after[new_start:new_stop])
            return f"`{_cut(old)}` -> `{_cut(new)}`"
    return "other code"


def _difference(before: Any, after: Any) -> str | None:
    if isinstance(before, str) and isinstance(after, str):
        are_code = before.startswith((SOURCE, "compiled for ")) and after.startswith(
            (SOURCE, "compiled for ")
        )
        if are_code and before.startswith(SOURCE) and after.startswith(SOURCE):
            old, new = before.splitlines(), after.splitlines()
            return None if old[0] == new[0] else _code_change(old[1:], new[1:])
        if are_code and not (before.startswith(BYTECODE) and after.startswith(BYTECODE)):
            return None  # They cannot be compared.
    if before == after:
        return None
    return " -> ".join(_cut(str(value).partition("\n")[0]) for value in (before, after))


def _among_known(before: Mapping[str, Any], after: Mapping[str, Any], prefix: str = "") -> Lines:
    found = {prefix + key: _difference(before[key], after[key]) for key in before if key in after}
    return {key: f"{key}: {text}" for key, text in found.items() if text}


def _among_all(before: Mapping[str, Any], after: Mapping[str, Any], prefix: str = "") -> Lines:
    keys = [key for key in {**before, **after} if before.get(key) != after.get(key)]
    return {
        prefix + key: f"{prefix}{key}: {before.get(key, 'none')} -> {after.get(key, 'none')}" for key in keys
    }


def _wherever(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Code keeps its identity when the project moves, and whether it is named as a file or as a module."""

    def short(reference: str) -> str:
        where, _, name = reference.rpartition(":")
        file = PurePath(where if where.endswith(".py") else where.replace(".", "/") + ".py")
        return f"{file.parent.name if file.stem == '__init__' else file.stem}.py:{name}"

    return {
        key: short(value) if is_code_key(key) and is_reference(value) else value
        for key, value in settings.items()
    }


def model_changes(before: Mapping[str, dict[str, str]], after: Mapping[str, dict[str, str]]) -> Lines:
    before = _with_names_of(before, after)
    changes: Lines = {}
    # The layers first, since a new one also shows in the whole model's wiring.
    for name in sorted({**before, **after}, key=lambda name: name == WHOLE_MODEL):
        prefix = "model" if name == WHOLE_MODEL else f"layers.{name}"
        changes |= _among_known(before.get(name, {"": "none"}), after.get(name, {"": "none"}), prefix)
    return changes


def _format_1_layer_changes(saved: Mapping[str, Any], model: keras.Model) -> Lines:
    now = describe_layers(model)
    changes = _among_all(flatten(_with_names_of(saved, now)), flatten(now), "layers.")
    return {key: line for key, line in changes.items() if not key.endswith(UNSTABLE_SETTINGS)}


def _without_echoes(changes: Lines) -> list[str]:
    """One change may show under two keys, as in a setting and in the object that it made."""
    by_text: dict[tuple[str, str], str] = {}
    for key, line in changes.items():
        owner = key.removeprefix("layers.").partition(".")[0]
        by_text.setdefault((owner, line.removeprefix(key)), line)
    lines = list(by_text.values())
    more = [f"and {len(lines) - _MOST_SHOWN} more"] if len(lines) > _MOST_SHOWN else []
    return lines[:_MOST_SHOWN] + more


@dataclass(frozen=True)
class Changes:
    refused: Lines  # Unless the user accepts them.
    remarked: Lines
    affect_scores: bool

    @property
    def affect_order(self) -> bool:
        return any(key in self.refused for key in _CHANGE_ORDER)

    def require_acceptable(self, accept: bool, run_dir: str) -> None:
        if any(key.startswith(_NEVER_ACCEPTED) for key in self.refused):
            remedy = (
                "The saved state does not fit. Use a new run_dir, with init_from to keep the weights that do."
            )
        elif self.refused and not accept:
            remedy = "Undo that, use a new run_dir, or pass --accept-changes to go on with the change."
        else:
            return
        lines = "\n  ".join(_without_echoes(self.refused))
        raise ChangedError(f"{run_dir} holds a run with other settings:\n  {lines}\n{remedy}")

    def warning(self) -> str | None:
        if not (self.refused or self.remarked):
            return None
        text = f"Going on with changed settings: {'; '.join(_without_echoes(self.refused | self.remarked))}."
        return f"{text} The epoch under way starts again." if self.affect_order else text


def _affects_score(key: str, watched: str) -> bool:
    if key.startswith("metrics."):
        return key.split(".")[1].lower() in watched.lower() or key.startswith("metrics.outputs")
    if key == "data.weighted_metrics":
        return not watched.endswith("loss")
    return key.startswith(_CHANGE_SCORES)


def changes_between(saved: Identity, now: Identity, model: keras.Model, watched_metric: str) -> Changes:
    found = _among_all(_wherever(saved.settings), _wherever(now.settings))
    found |= _among_all(saved.data, now.data, "data.")
    found |= _among_all(_with_names_of(saved.weights, now.weights), now.weights, "weights.")
    found |= _among_known(
        {"optimizer_state": saved.optimizer_state}, {"optimizer_state": now.optimizer_state}
    )
    in_objects = _among_known(saved.objects, now.objects)
    if saved.model and now.model:
        in_objects |= model_changes(saved.model, now.model)
    if saved.layers:
        found |= _format_1_layer_changes(saved.layers, model)
    remarked = {
        key: line
        for key, line in in_objects.items()
        if _ONLY_REMARKED.search(key) and key.startswith(("layers.", "model"))
    }
    refused = found | {
        key: line for key, line in in_objects.items() if key not in remarked and key not in found
    }
    remarked |= _among_known(saved.scoring, now.scoring) | _among_known(saved.remarks, now.remarks)
    return Changes(refused, remarked, any(_affects_score(key, watched_metric) for key in refused | remarked))
