"""What every format provides: a probe that tells the index about a file, and a reader."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from hvdtrain.errors import InputError, did_you_mean
from hvdtrain.formats.meanings.meaning import Description
from hvdtrain.formats.schema import Columns
from hvdtrain.formats.selection import Selection, config_key
from hvdtrain.formats.source import Field, Source
from hvdtrain.formats.storage.side_files import SideFiles
from hvdtrain.formats.storage.stamps import Stamp
from hvdtrain.formats.storage.streams import Stream

Layout = TypeVar("Layout")
EVENING_OUT = "Even them out with data.pad, data.patch or data.transform."


@dataclass
class FileInfo(Generic[Layout]):
    """What a probe has found out about a file.

    It is cached and sent between ranks as JSON. It holds no path, so that files that are alike can share it.
    """

    length: int
    fields: dict[str, Field]
    layout: Layout  # The format's own record of where the values lie.
    chunks: int | list[int] = 1  # Samples per chunk, or the first sample of each.
    is_compressed_stream: bool = False  # Such a file can be entered only at marks.
    labels: list[str] = field(default_factory=list)  # Class names that occur in y.
    class_order: list[str] = field(default_factory=list)  # All class names, if the file numbers them.
    image_keys: list[str] = field(default_factory=list)  # These hold encoded images.
    columns: Columns = field(default_factory=dict)  # Only tables have these.
    long_integers: list[str] = field(default_factory=list)  # Keys with values that no float can hold.
    # For a file of one array: each key's word in the names of the files that make up a sample.
    pairing_words: dict[str, str] = field(default_factory=dict)
    is_unnamed: bool = False  # Its name has none of those words, so it is an input unless others have one.
    is_one_sample: bool = False  # The whole file is one sample.
    folder: str = ""  # The name of such a file's folder, which is its class unless a file holds its target.
    affine: list[float] = field(default_factory=list)  # It maps a volume's indices to places in the world.
    members: list[str] | None = None  # If it is a folder, the folders in it that are read. "" is all of it.
    in_use_since: int = 0  # In nanoseconds, for a folder's reader to tell which of its files have changed.
    is_staged: bool = False  # Such a folder is a copy, which another job may make again.
    linked_files: dict[str, Stamp] = field(default_factory=dict)  # Other files that it takes values from.
    side_files: SideFiles = field(default_factory=dict)  # This info holds only while these stay the same.
    # Settings that were worked out: those that the content proves, and those that it left open.
    proven: dict[str, str] = field(default_factory=dict)
    assumed: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)  # Each is shown after the file's name.
    faults: list[str] = field(default_factory=list)  # These go to `ReadingRules.refuse`, after the name too.
    # This is the mean size of a sample as it is read, if fields are ragged or text. It is part of the order.
    mean_bytes: int = 0
    tiles: dict[str, list[int]] = field(default_factory=dict)  # See `Part.tiles`.
    meanings: Description = field(default_factory=dict)  # It has the keys that the format describes.
    encoding: str = ""  # Only a text file has one.
    format: str = ""

    @property
    def sample_bytes(self) -> int:
        return self.mean_bytes or sum(found.nbytes for found in self.fields.values())

    def to_json(self) -> str:
        return json.dumps(self, default=vars)


@dataclass(frozen=True)
class Probe:
    """A request to look at a file."""

    path: str
    compression: str | None  # "gzip" or "zlib", around the whole file.
    selection: Selection
    previous: FileInfo[Any] | None  # The file before it, if it has the same format.
    root: str = ""  # The start of the path that all the files share, in which no word counts.
    keys: Mapping[str, str] | None = None  # For a file that a table lists: its keys, and their column.


class Inventory(NamedTuple):
    """The arrays, columns or features of a file that `data.x` and `data.y` may name."""

    names: list[str]
    is_plain_table: bool = False  # Each is a column with one number or one text in a row.


class FileSource(Source, Generic[Layout]):
    """The base class of a format: `probe` looks at a file once, and an instance reads that file."""

    layout_type: ClassVar[Any]  # A dataclass of JSON values, or a dict of them.
    reshaping_advice: ClassVar[str] = EVENING_OUT  # It is shown if files differ in their samples' shape.
    streams: Sequence[Stream] = ()  # An instance reads from these.

    @classmethod
    def probe(cls, probe: Probe) -> FileInfo[Any]:
        raise NotImplementedError

    @classmethod
    def inventory(cls, probe: Probe) -> Inventory | None:
        """Lists what a file holds, or returns None if its values have no names."""
        return None

    def __init__(self, path: str, info: FileInfo[Layout], class_numbers: Mapping[str, int]) -> None:
        self.path = path
        self.info = info
        self.layout = info.layout
        self.class_numbers = class_numbers

    def __len__(self) -> int:
        return self.info.length


def missing(key: str, kind: str, name: str, path: str, held: Mapping[str, Any] | Iterable[str]) -> InputError:
    """Returns the error for a name that a file lacks. `held` has the file's names, with shapes if known."""
    names = list(held)
    shown = [f"{found} {held[found]}" if isinstance(held, Mapping) else found for found in names[:30]]
    if len(names) > len(shown):
        shown.append("...")
    listing = ", ".join(shown) or "nothing"
    return InputError(
        f'{config_key(key)}: no {kind} "{name}" in {path}. It holds: {listing}.{did_you_mean(name, names)}'
    )


def have_one_length(shapes: Iterable[tuple[int, ...]]) -> bool:
    first_axes = {shape[:1] for shape in shapes}
    return len(first_axes) == 1 and () not in first_axes


def common_length(shapes: Mapping[str, tuple[int, ...]], path: str) -> int:
    """Returns the number of samples in arrays that belong together, and refuses unequal first axes."""
    if not have_one_length(shapes.values()):
        listing = ", ".join(f"{name} {shape}" for name, shape in shapes.items())
        raise InputError(
            f"{path}: the first axis must count the samples and be equal, but it holds {listing}. If the "
            "file is one sample, set data.per_file: true."
        )
    return int(next(iter(shapes.values()))[0])
