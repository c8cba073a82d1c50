"""What defines a run, so that a resume cannot quietly turn it into another."""

from pathlib import Path
from typing import Any

import keras

from hvdtrain.checkpoint.manifest import Identity
from hvdtrain.config.loading import CODE_KEYS
from hvdtrain.config.references import split_file_reference
from hvdtrain.config.settings import Config, flatten
from hvdtrain.data.from_files import describe
from hvdtrain.engine.naming import describe_layers, named_weights
from hvdtrain.errors import InputError

_DEFINING = (
    "seed",
    "model_args",
    "loss",
    "batch_size",
    "optimizer",
    "schedule",
    "clip_norm",
    "precision",
    "exact",
    "sync_batchnorm",
    "compression",
)
_DEFINING_DATA = ("shuffle", "window", "transform")
_CHANGES_ORDER = ("seed", "batch_size", "data.shuffle", "data.window", "data.train")
_NEVER_ACCEPTED = ("weights.", "optimizer_state")
_MOST_SHOWN = 12


def _wherever(key: str, value: Any) -> Any:
    """Code keeps its identity when the project moves."""
    reference = split_file_reference(value) if key in CODE_KEYS and isinstance(value, str) else None
    return f"{Path(reference[0]).name}:{reference[1]}" if reference else value


def identity_of(
    config: Config, model: keras.Model, optimizer: keras.Optimizer, data: dict[str, Any]
) -> Identity:
    plain = config.plain()
    settings = {key: plain[key] for key in _DEFINING} | {
        "data": {key: plain["data"][key] for key in _DEFINING_DATA}
    }
    if config.exact:
        settings |= {"micro_batch_size": config.micro_batch_size, "threads": config.thread_count}
    return Identity(
        settings={key: _wherever(key, value) for key, value in flatten(settings).items()},
        data=data,
        layers=describe_layers(model),
        weights={
            name: f"{tuple(weight.shape)} {weight.dtype}" for name, weight in named_weights(model).items()
        },
        optimizer_state=f"{type(optimizer).__name__} with {len(optimizer.variables)} variables",
    )


def describe_data(dataset: Any) -> str:
    return f"{len(dataset):,} samples of {describe(dataset.fields)}, fingerprint {dataset.fingerprint()}"


def _flat(identity: Identity) -> dict[str, Any]:
    return identity.settings | flatten(identity.model_dump(exclude={"settings"}))


def differences(saved: Identity, now: Identity) -> dict[str, str]:
    before, after = _flat(saved), _flat(now)
    keys = [key for key in before | after if before.get(key) != after.get(key)]
    return {key: f"{key}: {before.get(key, 'none')} -> {after.get(key, 'none')}" for key in keys}


def changes_order(changed: dict[str, str]) -> bool:
    return any(key in changed for key in _CHANGES_ORDER)


def require_acceptable(changed: dict[str, str], accept: bool, run_dir: str) -> None:
    cannot_fit = any(key.startswith(_NEVER_ACCEPTED) for key in changed)
    if cannot_fit or (changed and not accept):
        lines = list(changed.values())[:_MOST_SHOWN]
        if len(changed) > _MOST_SHOWN:
            lines.append(f"and {len(changed) - _MOST_SHOWN} more")
        remedy = (
            "The saved state does not fit. Use a new run_dir, with init_from to keep the weights that do."
            if cannot_fit
            else "Undo that, use a new run_dir, or pass --accept-changes to go on with the change."
        )
        raise InputError(
            f"{run_dir} holds a run with other settings:\n  " + "\n  ".join(lines) + f"\n{remedy}"
        )
