"""What every checkpoint of an attempt records alike."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import keras

from hvdtrain.config.settings import Config
from hvdtrain.formats.storage.contents import FileContents
from hvdtrain.runs.checkpoints.manifest import Definition, Facts, Identity
from hvdtrain.runs.folder import RunFolder
from hvdtrain.train.callbacks.from_settings import settings_of
from hvdtrain.train.step.batchnorm import has_batchnorm


class Recorded(NamedTuple):
    """What checkpoints record of a run: its definition and its code.

    Only rank 0, which compares and saves, has the bytes and the whole identity.
    """

    definition: Definition
    code: bytes = b""  # The computation, which goes into each checkpoint.
    python: bytes = b""  # The copy of the user's code, which stays in the run folder.
    has_ended: bool = True  # Whether the program that made the folder's checkpoint ran to its end.


def remarks_on(config: Config) -> dict[str, str]:
    """Returns the values whose change earns a warning but no refusal.

    Raising the length continues a run, though it stretches a cosine that has no `end`.
    """
    if config.schedule.name == "cosine" and config.schedule.end is None:
        length = f"{config.epochs} epochs" if config.epochs else f"{config.steps} steps"
        return {"the cosine's length, since schedule.end is not given": length}
    return {}


def settings_of_the_result(config: Config, model: keras.Model) -> dict[str, str]:
    """Returns the settings that a run under way may change, but that still shape its result.

    A finished run must not pass for the result of other values of them.
    """
    keys = ["early_stopping", *(["validation"] if config.early_stopping else [])]
    if has_batchnorm(model):
        keys += ["micro_batch_size", "sync_batchnorm"]
    return {key: str(value) for key, value in config.plain().items() if key in keys}


def describe_donor(config: Config, contents: FileContents) -> Facts:
    """Returns the facts of `init_from`: its name, its options and, if it can be found, its weights' digest.

    A resume does not load `init_from` again, and so does not mind if that is gone or has trained on.
    """
    if (init_from := config.init_from) is None:
        return Facts()
    path, facts = Path(init_from.path), Facts()
    facts.firm["init_from"] = (
        f"{path.name} {init_from.model_dump(exclude={'path'}, exclude_defaults=True) or ''}".strip()
    )
    if path.is_file():
        facts.loose["init_from's weights"] = contents.of([str(path)])
    elif result := RunFolder(path).fits()[-1].last_result():
        facts.loose["init_from's weights"] = str(result.weights_sha256)[:12]
    return facts


def ending_of(config: Config, callbacks: Sequence[keras.callbacks.Callback]) -> list[Any]:
    """Returns the settings by which a run may end early."""
    early_stopping = config.early_stopping.model_dump() if config.early_stopping else None
    stoppers = [settings_of(own) for own in callbacks if type(own).__name__.startswith("EarlyStopping")]
    return [early_stopping, config.best.model_dump(), *stoppers]


LiveFacts = dict[str, Facts]  # The keys are the names of an Identity's members.

# For each run folder: the facts with which this process began there, and those that its last attempt left.
_attempts: dict[str, tuple[LiveFacts, LiveFacts]] = {}


def _as_at_first(now: Facts, first: Facts, left: Facts) -> Facts:
    def undone(kind: str) -> dict[str, Any]:
        own, at_first, as_left = (getattr(facts, kind) for facts in (now, first, left))
        changed = {key for key in {*at_first, *as_left} if own.get(key) == as_left.get(key)}
        merged = {key: at_first.get(key) if key in changed else own.get(key) for key in own | at_first}
        return {key: value for key, value in merged.items() if value is not None}

    unknown = [own for own in now.unknown if own in first.unknown or own not in left.unknown]
    return Facts(firm=undone("firm"), loose=undone("loose"), sketches=undone("sketches"), unknown=unknown)


def add_live_facts(
    known: Identity,
    describe: Callable[[], LiveFacts],
    run_dir: str,
    is_resumed: bool,
    cleanup: ExitStack | None,
) -> None:
    """Adds the facts from `describe` to `known`, without what this process's training has changed.

    A notebook or a rollback comes again with the objects that training has changed, which is no edit.
    So the objects are described once more when `cleanup` closes. A fact that is still as that attempt left
    it counts as it was at first.
    """
    facts = describe()
    if is_resumed and run_dir in _attempts:
        first, left = _attempts[run_dir]
        facts = {name: _as_at_first(own, first[name], left[name]) for name, own in facts.items()}
    for name, own in facts.items():
        setattr(known, name, getattr(known, name) + own)
    if cleanup:
        cleanup.callback(lambda: _attempts.update({run_dir: (facts, describe())}))
