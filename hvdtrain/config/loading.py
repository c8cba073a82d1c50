"""From a YAML file and `dotted.key=value` overrides to a Config."""

import copy
import glob
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from hvdtrain.config.references import split_file_reference
from hvdtrain.config.settings import PYTHON_OBJECT, Config
from hvdtrain.config.yaml_file import parse_yaml, read_yaml
from hvdtrain.errors import InputError

_PATTERN_KEYS = ("data.train", "data.valid", "data.test")
_PATH_KEYS = ("run_dir", "init_from", "init_from.path", "checkpoint.permanent.archive", "notify.mail.ca_file")
_NAMED_KEYS = ("loss", "metrics", "optimizer", "hooks", "reporters")
CODE_KEYS = ("model", "data.transform", *_NAMED_KEYS, *(f"{key}.name" for key in _NAMED_KEYS))
_SHORTHAND = {"init_from": "path"} | dict.fromkeys(_NAMED_KEYS, "name")


def _anchor(value: Any, folder: Path, key: str = "") -> Any:
    """`value` with its paths made absolute."""
    if isinstance(value, dict):
        return {name: _anchor(item, folder, f"{key}.{name}".lstrip(".")) for name, item in value.items()}
    if isinstance(value, list):
        return [_anchor(item, folder, key) for item in value]
    if not isinstance(value, str) or not value or value.startswith(PYTHON_OBJECT):
        return value
    if key in _PATH_KEYS or key in _PATTERN_KEYS:
        path = Path(os.path.expandvars(value)).expanduser()
        is_pattern = key in _PATTERN_KEYS and glob.has_magic(value) and not (folder / path).exists()
        return os.path.normpath(Path(glob.escape(str(folder)) if is_pattern else folder) / path)
    if key in CODE_KEYS and (reference := split_file_reference(value)):
        return f"{os.path.normpath(folder / reference[0].expanduser())}:{reference[1]}"
    return value


def parse_overrides(arguments: Iterable[str]) -> dict[str, Any]:
    overrides = {}
    for argument in arguments:
        key, equals, text = argument.partition("=")
        if not equals or not all(key.split(".")):
            raise InputError(f'"{argument}" is not an override. Write it like data.train=PATH or epochs=3.')
        # A leading * is a glob here, not a YAML alias.
        overrides[key] = text if text.startswith("*") else parse_yaml(text, argument)
    return overrides


def apply_overrides(values: dict[str, Any], overrides: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """A copy of `values` with the overrides, whose paths are relative to `folder`."""
    values = copy.deepcopy(values)
    for key, value in overrides.items():
        *parents, last = key.split(".")
        section = values
        for parent in parents:
            if section.get(parent) is None:
                section[parent] = {}
            elif isinstance(section[parent], str) and parent in _SHORTHAND:
                section[parent] = {_SHORTHAND[parent]: section[parent]}
            elif not isinstance(section[parent], dict):
                raise InputError(f"{key}: {parent} has no keys inside it. Give it whole: {parent}=...")
            section = section[parent]
        section[last] = _anchor(value, folder, key)
    for given, other in (("epochs", "steps"), ("steps", "epochs")):
        if overrides.get(given) is not None and other not in overrides:
            values.pop(other, None)
    return values


def read_settings(path: Path) -> dict[str, Any]:
    """A config file's keys, with paths taken relative to the file."""
    values = {"run_dir": f"runs/{path.stem}"} | read_yaml(path)
    return _anchor(values, path.absolute().parent)


def load_config(path: str | Path, overrides: Mapping[str, Any] | None = None) -> Config:
    values = apply_overrides(read_settings(Path(path)), overrides or {}, Path.cwd())
    return Config.parse(values, str(path))
