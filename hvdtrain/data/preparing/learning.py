"""Working out a run's `Preparation` from its settings and its training data."""

import json
import warnings
from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Literal

import numpy as np

from hvdtrain.cluster.ranks import Ranks
from hvdtrain.config.data_settings import DataConfig
from hvdtrain.data.dataset import Dataset
from hvdtrain.data.feeding.loader import Loader
from hvdtrain.data.last_axes import MOST_CHANNELS
from hvdtrain.data.preparing.preparation import Encoding, Numbers, Preparation, Scale
from hvdtrain.data.preparing.statistics import Cut, measure, medians
from hvdtrain.data.preparing.words import FIRST_TOKEN_ID, category_of, in_order, tokens_of
from hvdtrain.errors import InputError
from hvdtrain.formats.selection import WORDS, Selection, grouped, leaves, role_of
from hvdtrain.formats.source import TEXT, Field

SETTINGS = ("missing", "categorical", "text", "tokens", "normalize", "channels", "pad")
_MOST_ONE_HOT = 1000


def is_needed(config: DataConfig) -> bool:
    return bool(config.handles_missing or config.word_columns or config.normalize or config.pads)


def settings_of(config: DataConfig, raw: Mapping[str, Field]) -> str:
    """Returns what a preparation depends on, as JSON. A saved one serves as long as this stays the same."""
    shapes = {key: len(found.shape) for key, found in raw.items()}
    return json.dumps([config.model_dump(include={"x", "y", *SETTINGS}), shapes])


def require_same_settings(preparation: Preparation, config: DataConfig) -> None:
    """Refuses to score or predict with other settings than in training. Other names only get a warning."""
    trained, _ = json.loads(preparation.settings)
    now = json.loads(json.dumps(config.model_dump(include=set(trained))))
    changed = [key for key in trained if trained[key] != now[key]]
    if refused := [key for key in changed if key in SETTINGS]:
        raise InputError(
            f"data.{refused[0]}: the run was trained with {json.dumps(trained[refused[0]])}, and its weights "
            "mean nothing otherwise. Leave this key as it was."
        )
    if changed and preparation.changes_values:
        warnings.warn(
            f"data.{changed[0]} was {json.dumps(trained[changed[0]])} in training, and is prepared in the "
            "same way now. That is right if the new names hold the same quantities, in the same order.",
            stacklevel=2,
        )


def _input_names(config: DataConfig, dataset: Dataset) -> dict[str, str | list[str]]:
    if config.x is None:
        return {"x": [name for name in config.word_columns if name not in leaves(config.y)]}
    if dataset.origin.schema.columns or config.time:
        return grouped("x", config.x)
    return dict(Selection(config.model_copy(update={"categorical": [], "text": []}), targets=False).arrays())


def _encoding(
    key: str, names: str | list[str], config: DataConfig, raw: Mapping[str, Field]
) -> Encoding | None:
    """Returns how an input is made from its columns of words, or None. A transform may have removed some."""
    columns = [name for name in leaves(names) if WORDS + name in raw]
    if not columns:
        return None
    kind: Literal["one_hot", "id", "tokens"] = "id" if isinstance(names, str) else "one_hot"
    if text := [name for name in columns if name in config.text]:
        if key in raw or len(columns) > 1:
            raise InputError(
                f'data.text: "{text[0]}" needs an input of its own, as in x: {text[0]} or '
                f"x: {{text: {text[0]}, others: [A, B]}}."
            )
        if raw[WORDS + text[0]] != Field((), TEXT):
            raise InputError(
                f'data.text: "{text[0]}" holds {raw[WORDS + text[0]]}, not one text for each sample.'
            )
        kind = "tokens"
    elif key in raw and (raw[key].is_ragged or raw[key].shape[:-1] != raw[WORDS + columns[0]].shape):
        raise InputError(
            f'data.categorical: "{columns[0]}" cannot stand beside numbers of the shape {raw[key].shape}. '
            f"Give it an input of its own, as in x: {{a: [A, B], b: [{columns[0]}]}}."
        )
    return Encoding(kind=kind, columns=columns)


def _inputs_and_encodings(loader: Loader) -> tuple[list[str], dict[str, Encoding]]:
    config, raw = loader.config, loader.raw_fields
    stored = [key for key in raw if role_of(key) == "x"]
    if not config.word_columns:
        return stored, {}
    named = _input_names(config, loader.dataset)
    targets = leaves(config.y) if loader.dataset.origin.schema.classes else []
    if idle := set(config.word_columns) - {*leaves(named), *targets}:
        key = "data.text" if min(idle) in config.text else "data.categorical"
        raise InputError(f'{key}: "{min(idle)}" is no input. List it in data.x, or remove it here.')
    found = {key: _encoding(key, names, config, raw) for key, names in named.items()}
    encodings = {key: encoding for key, encoding in found.items() if encoding}
    inputs = [key for key in dict.fromkeys([*named, *stored]) if key in raw or key in encodings]
    return inputs, encodings


def _is_an_inputs_extent(key: str, raw: Mapping[str, Field]) -> bool:
    """Returns whether a key has an input's shape less its channels, as a mask has beside its image."""
    shape = raw[key].shape
    return len(shape) > 1 and any(
        role_of(other) == "x" and found.shape[:-1] == shape for other, found in raw.items()
    )


def _channels(key: str, loader: Loader) -> int:
    """Returns how many means a key gets: one for each channel, or a single one."""
    shape = loader.raw_fields[key].shape
    if not shape or shape[-1] is None:
        return 1
    is_known = loader.config.channels
    if is_known is None and loader.dataset.fields.get(key, Field((), "")).shape[-1:] == shape[-1:]:
        is_known = loader.dataset.has_channels(key)
    if is_known is None and _is_an_inputs_extent(key, loader.raw_fields):
        is_known = False
    if is_known is None:
        is_known = len(shape) == 1 or (
            shape[0] != shape[1] if len(shape) == 2 else shape[-1] <= MOST_CHANNELS
        )
    return shape[-1] if is_known else 1


def _scaled_keys(loader: Loader, scales_targets: bool) -> list[str]:
    wanted = loader.config.normalize
    has_classes = bool(loader.dataset.origin.schema.classes)
    roles = ("x",) if has_classes else ("x", "y")
    numeric = [key for key in loader.raw_fields if role_of(key) in roles]
    if isinstance(wanted, bool):
        keys = [key for key in numeric if wanted and (role_of(key) == "x" or scales_targets)]
    else:
        keys = [key for key in numeric if key in wanted or role_of(key) in wanted]
        if unknown := set(wanted) - {*keys, *map(role_of, keys)}:
            raise InputError(
                f'data.normalize: "{min(unknown)}" is no input or target of numbers. There are: '
                f"{', '.join(numeric) or 'none'}."
            )
    if complex_keys := [key for key in keys if "complex" in loader.raw_fields[key].dtype]:
        raise InputError(f'data.normalize: "{complex_keys[0]}" is complex. Split it in data.transform.')
    return keys


def _as_numbers(values: np.ndarray | list[float]) -> Numbers:
    listed = np.asarray(values, np.float64).tolist()
    return listed[0] if len(listed) == 1 else listed


def _require_some_values(key: str, counts: np.ndarray, dataset: Dataset) -> None:
    if counts.all():
        return
    place = int(counts.argmin())
    names = leaves(dataset.origin.schema.columns.get(key))
    what = f'the column "{names[place]}"' if len(names) == len(counts) else f'channel {place} of "{key}"'
    raise InputError(f"data.train: {what} has no value at all. Leave it out of data.{role_of(key)}.")


def _vocabulary(column: str, counts: Counter[str], encoding: Encoding, config: DataConfig) -> list[str]:
    if not counts:
        raise InputError(f'data.train: the column "{column}" is empty throughout. Leave it out of data.x.')
    if encoding.kind == "tokens":
        by_count = sorted(counts, key=lambda token: (-counts[token], token))
        return by_count[: config.tokens.vocabulary - FIRST_TOKEN_ID]
    if encoding.kind == "one_hot" and len(counts) > _MOST_ONE_HOT:
        raise InputError(
            f'data.categorical: "{column}" has {len(counts):,} categories, too many for a column each. Leave '
            "it out, or make it an input of its own, which gives ids for an Embedding: x: "
            f"{{a: [A, B], b: {column}}}."
        )
    return in_order(counts)


def _cut(encoding: Encoding, config: DataConfig) -> Cut:
    if encoding.kind == "tokens":
        return partial(tokens_of, split=config.tokens.split, most=config.tokens.length)
    return lambda cell: [category_of(cell)]


def learn(loader: Loader, scales_targets: bool, ranks: Ranks) -> Preparation:
    """Works out the preparation from the training data, with the same bits on all ranks.

    `loader` gives the training data as it would be scored.
    """
    config, raw, dataset = loader.config, loader.raw_fields, loader.dataset
    inputs, encodings = _inputs_and_encodings(loader)
    scaled = _scaled_keys(loader, scales_targets)
    filled = [key for key in raw if role_of(key) == "x" and config.handles_missing]
    needs_means = [*scaled, *(filled if isinstance(config.missing, str) else [])]
    channels = {key: _channels(key, loader) for key in needs_means}
    cuts = {column: _cut(encoding, config) for encoding in encodings.values() for column in encoding.columns}
    moments, counts = measure(loader, channels, cuts, ranks)
    for key, found in moments.items():
        _require_some_values(key, found.size, dataset)

    fills: dict[str, Numbers]
    if config.missing == "median":
        middle = ranks.from_chief(lambda: medians(loader, {key: channels[key] for key in filled}, ranks.tick))
        fills = {
            key: _as_numbers(np.where(np.isnan(own), moments[key].mean, own)) for key, own in middle.items()
        }
    elif isinstance(config.missing, str):
        fills = {key: _as_numbers(moments[key].mean) for key in filled}
    else:
        fills = dict.fromkeys(filled, config.missing)
    if config.handles_missing and "weight" in raw:
        fills["weight"] = 0  # A sample without a weight does not count.
    masks_targets = config.handles_missing and config.missing != "drop"
    return Preparation(
        settings=settings_of(config, raw),
        raw=raw,
        inputs=inputs,
        fills=fills,
        scales={
            key: Scale(mean=_as_numbers(moments[key].mean), deviation=_as_numbers(moments[key].deviation))
            for key in scaled
        },
        masked=[key for key in raw if role_of(key) == "y" and masks_targets],
        has_classes=bool(dataset.origin.schema.classes),
        encodings=encodings,
        vocabularies={
            column: _vocabulary(column, counts[column], encoding, config)
            for encoding in encodings.values()
            for column in encoding.columns
        },
        token_split=config.tokens.split,
        most_tokens=config.tokens.length,
        pad=config.pad,
    )
