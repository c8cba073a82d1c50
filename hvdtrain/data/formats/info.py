"""What the index knows of a file."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from hvdtrain.data.selection import config_key
from hvdtrain.data.source import Field, Source
from hvdtrain.errors import InputError, did_you_mean


@dataclass
class FileInfo:
    """Holds JSON values only, since it is cached and sent between ranks."""

    length: int
    fields: dict[str, Field]
    chunks: int | list[int] = 1  # Samples per chunk, or the first sample of each.
    sequential: bool = False  # One deflate stream, which can be entered only at marks.
    labels: list[str] = field(default_factory=list)  # Class names that occur in y.
    layout: dict[str, Any] = field(default_factory=dict)  # The format's own notes.
    linked: bool = False  # It refers to files beside it, so a copy elsewhere would not work.
    format: str = ""

    def __post_init__(self) -> None:
        self.fields = {key: Field(tuple(shape), dtype) for key, (shape, dtype) in self.fields.items()}


class FileSource(Source):
    """A format: `probe` looks at a file once, and an instance reads it."""

    def __init__(self, path: str, info: FileInfo, classes: Mapping[str, int]) -> None:
        self.path, self.info, self.classes = path, info, classes

    def __len__(self) -> int:
        return self.info.length


def missing(key: str, kind: str, name: str, path: str, held: Mapping[str, Any] | Iterable[str]) -> InputError:
    """The error for a name that a file lacks. `held` has the file's names, with shapes if known."""
    names = list(held)
    shown = [f"{found} {held[found]}" if isinstance(held, Mapping) else found for found in names[:30]]
    listing = ", ".join(shown) + (", ..." if len(names) > 30 else "") or "nothing"
    return InputError(
        f'{config_key(key)}: no {kind} "{name}" in {path}. It holds: {listing}.{did_you_mean(name, names)}'
    )


def common_length(shapes: Mapping[str, tuple[int, ...]], path: str) -> int:
    """The number of samples of arrays that belong together."""
    if len({shape[:1] for shape in shapes.values()}) != 1 or () in shapes.values():
        listing = ", ".join(f"{name} {shape}" for name, shape in shapes.items())
        raise InputError(
            f"{path}: the first axis must count the samples and be equal, but it holds {listing}."
        )
    return int(next(iter(shapes.values()))[0])
