"""Tells what an argument of a command stands for."""

from pathlib import Path

from hvdtrain.errors import InputError

_PICTURE_KINDS = ("png", "jpg", "pdf", "svg")


class Default(str):
    """An option's value that the user did not give. A site's file may replace it."""


def is_script(word: str | Path) -> bool:
    return str(word).endswith(".py") and ("=" not in str(word) or Path(word).is_file())


def picture_kind(path: Path, option: str) -> str:
    """Returns the format that the file's ending asks for, or refuses it."""
    if (kind := path.suffix.lower().removeprefix(".")) not in _PICTURE_KINDS:
        raise InputError(f"{option}: end the name in one of .{', .'.join(_PICTURE_KINDS)}.")
    return kind
