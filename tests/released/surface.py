"""The public surface of the hvdtrain that is on the import path, as JSON values.

As a program, it records the part of a release's surface that its user docs show:

    PYTHONPATH=CHECKOUT python tests/released/surface.py CHECKOUT > tests/released/surface.json
"""

import dataclasses
import inspect
import json
import re
import sys
import typing
from pathlib import Path

import pydantic

import hvdtrain


def _parameters(function):
    return [
        [name, found.kind.name, None if found.default is found.empty else repr(found.default)]
        for name, found in inspect.signature(function).parameters.items()
    ]


def members(kind):
    """Each public member's parameters, or None if it is no method."""
    names = {*dir(kind), *inspect.get_annotations(kind)} - set(dir(tuple)) - set(dir(Exception))
    if dataclasses.is_dataclass(kind):
        names |= {field.name for field in dataclasses.fields(kind)}
    found = {name: getattr(kind, name, None) for name in sorted(names) if not name.startswith("_")}
    return {
        name: _parameters(value) if inspect.isroutine(value) and callable(value) else None
        for name, value in found.items()
    }


def python_api():
    described = {}
    for name in hvdtrain.__all__:
        value = getattr(hvdtrain, name)
        if not isinstance(value, type):
            described[name] = _parameters(value)
            continue
        # Users are handed a Run, and never make one.
        is_made_by_users = name != "Run" and not issubclass(value, Exception)
        described[name] = _parameters(value) if is_made_by_users else None
        described |= {f"{name}.{member}": found for member, found in members(value).items()}
    return described


def _sections_in(annotation):
    if isinstance(annotation, type) and issubclass(annotation, pydantic.BaseModel):
        return [annotation]
    return [section for inner in typing.get_args(annotation) for section in _sections_in(inner)]


def config_keys(section, prefix=""):
    """Each dotted key's default."""
    keys = {}
    for name, field in section.model_fields.items():
        inner = _sections_in(field.annotation)
        if inner:
            keys |= config_keys(inner[0], f"{prefix}{name}.")
        elif field.is_required():
            keys[prefix + name] = "required"
        else:
            keys[prefix + name] = repr(field.get_default(call_default_factory=True))
    return keys


def flags():
    """Each command's arguments, with their defaults and choices."""
    from hvdtrain.cli import parser

    described = {}
    for command, grammar in parser._commands(parser._Parser()).items():
        for action in grammar._actions:
            for spelling in action.option_strings or [action.dest]:
                described[f"{command} {spelling}"] = [repr(action.default), list(action.choices or ())]
    return described


def sweep_keys():
    return config_keys(type(hvdtrain.Sweep("base.yaml", "runs").config))


def run_keys():
    from hvdtrain.config.settings import Config

    return config_keys(Config)


def documented(checkout):
    """A name counts as shown if it stands in code or between backticks on a page for users."""
    pages = [checkout / "README.md", *(checkout / "docs").glob("*.md")]
    text = "\n".join(page.read_text() for page in pages if page.name != "architecture.md")
    words = set(re.findall(r"[\w-]+", " ".join(re.findall(r"(?s)```.*?```|`[^`\n]+`", text))))
    python = {name: found for name, found in python_api().items() if name.split(".")[-1] in words}
    shown_flags = {name: found for name, found in flags().items() if name.split()[1] in words}
    return {"python": python, "flags": shown_flags, "config": run_keys(), "sweep": sweep_keys()}


if __name__ == "__main__":
    print(json.dumps(documented(Path(sys.argv[1]))))
