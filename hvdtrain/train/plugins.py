"""Makes the hooks and reporters that a config names."""

from typing import TypeVar

from hvdtrain.config.references import construct, resolve
from hvdtrain.config.settings import Named
from hvdtrain.errors import InputError

T = TypeVar("T")


def plugins(entries: list[Named], kind: type[T], key: str) -> list[T]:
    made = []
    for entry in entries:
        plugin = resolve(entry.name, key)
        if callable(plugin) and not isinstance(plugin, kind):
            plugin = construct(plugin, entry.arguments, key)
        if not isinstance(plugin, kind):
            raise InputError(f"{key}: {entry.name} should be a hvdtrain.{kind.__name__}, or return one.")
        made.append(plugin)
    return made
