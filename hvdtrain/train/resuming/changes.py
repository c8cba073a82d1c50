"""The differences between a checkpoint's run and this one, and what follows from them."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

import keras

from hvdtrain.config.references import is_code_key, is_reference
from hvdtrain.config.settings import Config, flatten
from hvdtrain.errors import ChangedError
from hvdtrain.redaction import redacted
from hvdtrain.runs.checkpoints.manifest import Facts, Identity, Manifest, Sketch
from hvdtrain.runs.migrations.format_1_layers import UNSTABLE_SETTINGS, describe_layers
from hvdtrain.runs.migrations.format_2_code.kept import kept_sources
from hvdtrain.train.resuming.definition import Recorded
from hvdtrain.train.resuming.describing.starting_values import SEED_OF_A_LAYER, keys_of_drawn
from hvdtrain.train.resuming.describing.users_code import CODE
from hvdtrain.train.resuming.sources import digests_of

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
    *("loss", "task", "data.transform", "data.x", "data.y", "data.weight", "data.classes", "data.valid"),
    *("data.split_by", "data.time", "data.patch", "data.missing", "data.categorical", "data.text"),
    *("data.tokens", "data.normalize", "data.channels", "data.pad"),
)
# A key of these that one side lacks was found without being named.
_FOUND_IF_UNNAMED = ("data.x", "data.y", "data.weight", "data.classes", "init_from's weights")
_NEVER_ACCEPTED = ("weights.", "optimizer_state")
_ROUNDING = 1e-5  # Of an array's norm. Other processors and numbers of threads stay within it.
_MOST_SHOWN = 12
_MOST_CHARACTERS_SHOWN = 160


def renumbered(saved: Collection[str], now: Collection[str]) -> dict[str, str]:
    """Returns the new name of each, if they differ only as `forward_lstm` and `forward_lstm_3` do."""

    def stems(names: Collection[str]) -> list[str]:
        return [re.sub(r"_\d+", "", name) for name in names]

    is_renumbered = stems(saved) == stems(now) and set(saved) != set(now)
    return dict(zip(saved, now, strict=True)) if is_renumbered else {}


def _with_names_of(saved: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    new_names = renumbered(saved, now)
    return {new_names.get(name, name): value for name, value in saved.items()}


def _line(key: str, before: Any, after: Any) -> str:
    if str(before).startswith(CODE) and str(after).startswith(CODE):
        return f"{key}: other code"
    return f"{key}: {str(before)[:_MOST_CHARACTERS_SHOWN]} -> {str(after)[:_MOST_CHARACTERS_SHOWN]}"


def _among_known(before: Mapping[str, Any], after: Mapping[str, Any]) -> Lines:
    return {key: _line(key, own, after[key]) for key, own in before.items() if after.get(key, own) != own}


def _among_all(before: Mapping[str, Any], after: Mapping[str, Any], prefix: str = "") -> Lines:
    """Of an object that one side lacks, the members are not listed."""
    both, either = before.keys() & after, {**before, **after}
    keys = [
        key
        for key in either
        if key in both or (owner := key.rpartition(".")[0]) in both or owner not in either
    ]
    return {
        prefix + key: _line(prefix + key, before.get(key, "none"), after.get(key, "none"))
        for key in keys
        if before.get(key) != after.get(key) and (prefix or key not in _FOUND_IF_UNNAMED or key in both)
    }


def _are_close(one: Sketch | None, other: Sketch | None) -> bool:
    if one is None or other is None:
        return False
    return all(
        abs(own - theirs) <= _ROUNDING * max(one[1], other[1]) for own, theirs in zip(one, other, strict=True)
    )


def firm_changes(before: Facts, after: Facts) -> Lines:
    sketches = _with_names_of(before.sketches, after.sketches)
    moved = [
        key for key in sketches | after.sketches if not _are_close(sketches.get(key), after.sketches.get(key))
    ]
    return _among_all(_with_names_of(before.firm, after.firm), after.firm) | {
        key: f"{key}: other values" for key in moved
    }


def loose_changes(before: Facts, after: Facts) -> Lines:
    return _among_all(_with_names_of(before.loose, after.loose), after.loose)


def _wherever(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Code keeps its identity when the project moves, and whether it is named as a file or as a module."""

    def short(reference: str) -> str:
        where, _, name = reference.rpartition(":")
        file = PurePath(where if where.endswith(".py") else where.replace(".", "/") + ".py")
        return f"{file.parent.name if file.stem == '__init__' else file.stem}.py:{name}"

    return {
        key: short(value) if is_code_key(key) and is_reference(value) else value
        for key, value in redacted(settings).items()
    }


def shown(changes: Lines) -> list[str]:
    """One change may show under several keys, as in a setting and in the object that it made."""
    by_text: dict[tuple[str, str], str] = {}
    for key, line in changes.items():
        owner = (
            "the starting"
            if key.startswith("the starting")
            else key.removeprefix("layers.").partition(".")[0]
        )
        by_text.setdefault((owner, line.removeprefix(key)), line)
    lines = list(by_text.values())
    more = [f"and {len(lines) - _MOST_SHOWN} more"] if len(lines) > _MOST_SHOWN else []
    return lines[:_MOST_SHOWN] + more


@dataclass(frozen=True)
class Changes:
    certain: Lines
    doubts: Lines  # What may or may not be a change. Accepting the changes settles that it is none.
    has_passed_doubts: bool  # They did not count, since the same program goes on where it was stopped.
    remarked: Lines
    affect_scores: bool
    is_edited: bool  # Whether the user's files or the script's arguments differ.
    is_complete: bool  # Whether the stored run has nothing left to train.

    @property
    def affect_order(self) -> bool:
        return any(key in self.certain for key in _CHANGE_ORDER)

    @property
    def affect_scoring(self) -> bool:
        return any(key.startswith(("metrics", "data.", "tester")) for key in self.remarked)

    @property
    def is_hopeless(self) -> bool:
        """Returns whether accepting the changes cannot make the stored run go on."""
        return "the length" in self.certain or any(key.startswith(_NEVER_ACCEPTED) for key in self.certain)

    def remedy(self, accept: bool) -> str | None:
        """Returns None if the stored run may go on."""
        if "the length" in self.certain:
            return "It has come further than that. Use a new run_dir, or evaluate an earlier checkpoint."
        if self.is_hopeless:
            return (
                "The saved state does not fit. Use a new run_dir, with init_from to keep the weights that do."
            )
        if self.certain and self.is_complete:
            return (
                "It has finished without that change. Undo it, use a new run_dir, or raise the length and "
                "pass --accept-changes to train on with it."
            )
        if (self.certain or self.doubts) and not accept:
            return "Undo that, use a new run_dir, or pass --accept-changes to go on with the change."
        return None

    def listed(self) -> str:
        return "".join(f"\n  {line}" for line in shown(self.certain or self.doubts))

    def require_acceptable(self, accept: bool, run_dir: str) -> None:
        if remedy := self.remedy(accept):
            raise ChangedError(f"{run_dir} holds a run with other settings:{self.listed()}\n{remedy}")

    def warning(self) -> str | None:
        if not (self.certain or self.remarked):
            return None
        text = f"Going on with changed settings: {'; '.join(shown(self.certain | self.remarked))}."
        return f"{text} The epoch under way starts again." if self.affect_order else text


def _affects_score(key: str, watched: str) -> bool:
    if key.startswith("metrics."):
        return key.split(".")[1].lower() in watched.lower() or key.startswith("metrics.outputs")
    if key == "data.weighted_metrics":
        return not watched.endswith("loss")
    return key.startswith(_CHANGE_SCORES)


def _length_change(saved: Manifest, config: Config) -> tuple[Lines, bool]:
    """Also returns whether the stored run has nothing left to train."""
    progress = saved.state.progress
    if config.epochs is None:
        done, length, unit = float(progress.step), config.steps or 0, "steps"
    else:
        done, length, unit = progress.epoch + 0.5 * bool(progress.epoch_step), config.epochs, "epochs"
    lines = {"the length": f"the length: {length:,} {unit}, but the run is at step {progress.step:,}"}
    return lines if done > length else {}, done >= length or saved.state.finished_because is not None


def _facts_that_count(saved: Identity, now: Identity) -> tuple[Facts, Facts, Lines]:
    """Where the two traces are the same, it does not matter what Python has made them."""
    before, after = saved.rest + saved.start, now.rest + now.start
    then, traces = saved.traces, now.traces
    if then and traces and then == traces:
        return before, after, {}
    differs = then and traces and then.conditions == traces.conditions and then.training != traces.training
    unexplained = differs and not firm_changes(saved.step, now.step)
    lines = {"the step": "the step: it computes something else"} if unexplained else {}
    return saved.step + before, now.step + after, lines


def _of_earlier_training(found: Lines, before: Facts, after: Facts) -> Lines:
    """A script that loads the weights of a stage which it has cached lacks all else that the stage left."""
    if not any(key.startswith("the earlier steps") for key in before.firm.keys() - after.firm):
        return {}
    prefixes = ("the earlier steps", "the state of optimizer", "the step's further variable", SEED_OF_A_LAYER)
    return {
        key: line for key, line in found.items() if key.startswith(prefixes) or key.endswith(".learning_rate")
    }


def _of_other_draws(found: Lines, then: Identity, now: Identity, model: keras.Model) -> Lines:
    """A script draws other weights from the same seed if it skips work, or a library draws only at first."""
    starting = [key for key in found if key.startswith("the starting")]
    if not starting or not now.occasion or then.occasion != now.occasion or firm_changes(then.step, now.step):
        return {}
    drawn = keys_of_drawn(model)
    return {key: found[key] for key in starting if key in drawn or key.startswith(SEED_OF_A_LAYER)}


def _changes_since_earlier_format(
    earlier: Mapping[str, Any], now: Identity, model: keras.Model, folder: Path | None
) -> tuple[Lines, Lines]:
    """Returns the changes of its settings, and those of its files. It has no facts to compare."""
    found = _among_known(earlier.get("numbers", {}), now.step.firm | now.rest.firm)
    if layers := earlier.get("layers"):
        own = describe_layers(model)
        changes = _among_all(flatten(_with_names_of(layers, own)), flatten(own), "layers.")
        found |= {key: line for key, line in changes.items() if not key.endswith(UNSTABLE_SETTINGS)}
    arguments = earlier.get("arguments")
    sources = digests_of(
        kept_sources(folder) if folder else {}, arguments and arguments.replace("none", "").split()
    )
    return found, {key: f"{key}: edited" for key in _among_known(sources, now.sources)}


def changes_between(
    saved: Manifest, folder: Path | None, recorded: Recorded, model: keras.Model, config: Config
) -> Changes:
    """`folder` is the checkpoint's."""
    then, now = saved.definition.identity, recorded.definition.identity
    is_fit = recorded.definition.fit is not None
    length, is_complete = _length_change(saved, config)
    is_complete &= (
        saved.state.finished_because is None or saved.definition.ending == recorded.definition.ending
    )
    is_over = recorded.has_ended and is_complete
    compare = _among_all if then.earlier is None else _among_known
    certain = compare(_wherever(then.settings), _wherever(now.settings)) | _among_all(
        then.data, now.data, "data."
    )
    certain |= _among_all(_with_names_of(then.weights, now.weights), now.weights, "weights.")
    certain |= _among_known(
        {"optimizer_state": then.optimizer_state}, {"optimizer_state": now.optimizer_state}
    )
    remarked = _among_known(then.remarks, now.remarks)
    if then.earlier is None:
        edits = {key: f"{key}: edited" for key in _among_known(then.sources, now.sources)}
        before, after, of_step = _facts_that_count(then, now)
        found = firm_changes(before, after)
        if then.python != now.python and not edits:
            found = {key: line for key, line in found.items() if not line.endswith("other code")}
        goes_on = is_fit and not edits and not recorded.has_ended
        carried = _of_earlier_training(found, before, after) if goes_on and not is_complete else {}
        carried |= _of_other_draws(found, then, now, model) if goes_on else {}
        certain = certain | {
            key: own for key, own in (of_step | found).items() if key not in certain | carried
        }
        loose, unknown = (
            loose_changes(before, after) | carried,
            list(dict.fromkeys([*after.unknown, *before.unknown])),
        )
        unknown += saved.hooks.get("Callbacks", {}).get("unsaved", []) if is_complete else []
        remarked |= _among_known(then.scoring.firm, now.scoring.firm)
    else:
        found, edits = _changes_since_earlier_format(then.earlier, now, model, folder)
        certain |= found
        loose, unknown = {}, ["the run (an earlier release recorded less of it)"]
    # Weights that are drawn anew in each process are no reason not to train on.
    drawn = {key: line for key, line in loose.items() if key.startswith("the starting")}
    doubts = {key: line for key, line in loose.items() if key not in drawn} if edits or is_over else {}
    if is_over:
        doubts |= {key: line for key, line in drawn.items() if is_fit or not key.endswith("as drawn")}
    if unknown and (edits or (is_over and is_fit)):
        doubts |= edits | {own: f"{own} cannot be compared" for own in unknown}
    is_scored_anew = any(_affects_score(key, config.best.metric) for key in certain | remarked)
    return Changes(
        certain | length,
        doubts,
        bool(loose or unknown) and not doubts,
        remarked,
        is_scored_anew,
        bool(edits),
        is_complete,
    )
