"""Chooses the input and the target among a file's named arrays, or finds a series of fields there."""

import re
from contextlib import suppress
from typing import Any

from hvdtrain.cli.starter.draft import Draft, listed
from hvdtrain.cli.starter.usual_names import INPUT_WORDS, TARGET_WORDS, first_named
from hvdtrain.errors import InputError
from hvdtrain.formats.detect import probe
from hvdtrain.formats.info import FileInfo
from hvdtrain.formats.meanings.meaning import Axis
from hvdtrain.formats.selection import leaves

_HISTORY = 4
_TRAIN = re.compile(r"(?i)\btrain(ing)?[_/-]|[_-]train(ing)?$")


def _first_axis(info: FileInfo[Any]) -> Axis:
    meaning = info.meanings.get("x")
    return (meaning and meaning.rows) or Axis(None)


def _is_field_in_time(info: FileInfo[Any]) -> bool:
    axis = _first_axis(info)
    return len(info.fields["x"].shape) >= 2 and (axis.kind == "T" or axis.name.lower() == "time")


def _described(path: str, names: list[str], data: Draft) -> dict[str, FileInfo[Any]]:
    """Describes the arrays that could be inputs, the largest first. Words and single values cannot."""
    infos = {}
    for name in names:
        with suppress(InputError):
            infos[name] = probe(path, data.selection(targets=False, x=name, y=None))
    return dict(sorted(infos.items(), key=lambda item: -item[1].sample_bytes))


def _choose_fields(fields: dict[str, FileInfo[Any]], data: Draft) -> None:
    grid = next(iter(fields.values())).fields["x"].shape[-2:]
    on_grid = [name for name, info in fields.items() if info.fields["x"].shape[-2:] == grid]
    targets = leaves(data.values.pop("y", on_grid))
    inputs = list(dict.fromkeys([*targets, *leaves(data.values.pop("x", on_grid))]))
    data.suggest("x", inputs, "the fields that the model sees, with those of y first")
    data.suggest("y", targets, "the fields to forecast")
    data.suggest("time", {"history": _HISTORY, "horizon": 1}, "so many times go in, and so many come out")


def suggest_one_sample_each(path: str, names: list[str], data: Draft) -> None:
    """Takes each file as one sample if no two of its arrays have as many rows, as inputs and targets must."""
    lengths = [info.length for info in _described(path, names, data).values()]
    if len(names) > 1 and len(set(lengths)) == len(lengths):
        data.suggest("per_file", True, "each file is one sample")


def _suggest_training_arrays(names: list[str], data: Draft) -> None:
    """Chooses among arrays whose names tell their split, such as x_train and x_test."""
    by_role = {_TRAIN.sub("", name): name for name in names if _TRAIN.search(name)}
    for key, words in (("x", INPUT_WORDS), ("y", TARGET_WORDS)):
        if role := first_named(by_role, words):
            data.values.setdefault(key, by_role[role])


def choose_arrays(path: str, names: list[str], data: Draft) -> None:
    _suggest_training_arrays(names, data)
    infos = _described(path, names, data)
    coordinates = [name for name, info in infos.items() if _first_axis(info).name == name]
    names = [name for name in names if name not in coordinates]
    infos = {name: info for name, info in infos.items() if name in names}
    fields = {name: info for name, info in infos.items() if _is_field_in_time(info)}
    length = next(iter(infos.values())).length if infos else 0
    beside = [name for name in names if name not in infos or infos[name].length == length]
    target = data.values.get("y") or first_named(beside, TARGET_WORDS)
    if fields and set(leaves(target)) <= set(fields) and not first_named(fields, TARGET_WORDS):
        return _choose_fields(fields, data)

    if target is None and len(infos) == len(beside) == 2:
        target = list(infos)[1]
    others = [name for name in infos if name not in leaves(target)]
    if target is None or not others:
        raise InputError(
            f"{path} holds {listed(names, 30)}. Say which is the input and which the target: add "
            "data.x=NAME data.y=NAME to the command."
        )
    chosen = data.values.get("x") or first_named(others, INPUT_WORDS) or others[0]
    unused = [name for name in names if name not in leaves([chosen, target])]
    data.suggest("x", chosen, f"the input; left out: {listed(unused)}" if unused else "the input")
    data.suggest("y", target, "what to predict")
