"""WebDataset shards: tar files, plain or gzipped, in which the members that share a name are a sample."""

import base64
import itertools
import zlib
from array import array
from collections import deque
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from hvdtrain.errors import InputError
from hvdtrain.formats.encoded.sample_file import reads_literally
from hvdtrain.formats.info import FileInfo, FileSource, Inventory, Probe, missing
from hvdtrain.formats.records.record_values import ValueReader, ValueSurvey, chosen_names, note_surveys
from hvdtrain.formats.records.tar_members import (
    ApartError,
    Member,
    Samples,
    gathered,
    neighbours,
    whole_neighbours,
)
from hvdtrain.formats.records.tar_values import IMAGES, Address, find, member_value
from hvdtrain.formats.selection import Selection
from hvdtrain.formats.source import Rows
from hvdtrain.formats.storage.streams import open_stream

_CHUNK_BYTES = 128 << 10  # It is part of the order.
_LONGEST_SKIP = 64 << 10  # Members that are further apart are read apart.
_DEFAULT_INPUTS = ("x", "input", "image", ";".join(IMAGES), "npy", "nii", "npz")
_DEFAULT_TARGETS = ("y", "cls", "output", "target", "label")
_ABSENT = (0, 0, -1)


@dataclass
class TarLayout:
    compression: str | None
    readers: dict[str, ValueReader] = field(default_factory=dict)
    addresses: list[Address] = field(default_factory=list)
    # For each sample and key, this has the member's offset, its size and the number of its address. It is
    # packed, since every rank holds it for all shards.
    places: str = ""


def _names(selection: Selection, extensions: Collection[str]) -> dict[str, str]:
    x = next((name for name in _DEFAULT_INPUTS if find(name, extensions)), None)
    y = next((name for name in _DEFAULT_TARGETS if find(name, extensions)), "cls")
    return chosen_names(selection, x or "jpg", y, has_default_x=x is not None)


class _ShardSurvey:
    """Finds out what the members hold in all samples of a shard, and where they lie."""

    def __init__(self, path: str, selection: Selection, first: Mapping[str, Member]) -> None:
        self._path = path
        self._selection = selection
        self._held = sorted(first)
        names = _names(selection, first)
        self._surveys = {key: ValueSurvey(key, name, selection) for key, name in names.items()}
        self._addresses: dict[Address, int] = {}
        self._places = array("q")
        self._found_keys: set[str] = set()

    def _is_word(self, key: str, content: bytes) -> bool:
        """Returns whether a member is read as a word. A class may have a number for its name."""
        if self._surveys[key].kind in ("label", "category", "text"):
            return True
        classes = self._selection.config.classes or []
        return key == "y" and (self._selection.text_targets or content.strip().decode("latin-1") in classes)

    def add(self, sample: str, members: Mapping[str, Member]) -> None:
        for key, survey in self._surveys.items():
            where = f'{self._path}: "{survey.name}" of sample "{sample}"'
            address = find(survey.name, members)
            if address is None and not self._selection.config.handles_missing:
                raise InputError(
                    f'{self._path}: sample "{sample}" has no "{survey.name}", only {", ".join(members)}. '
                    "Name extensions in data.x and data.y, keep a sample's members in one shard, or set "
                    "data.missing."
                )
            value = None
            if address is None:
                self._places.extend(_ABSENT)
            else:
                offset, content = members[address.extension]
                number = self._addresses.setdefault(address, len(self._addresses))
                self._places.extend((offset, len(content), number))
                value = member_value(content, address, self._is_word(key, content), key == "y", where)
            if value is not None:
                self._found_keys.add(key)
            survey.add_value(value, where)

    def note_in(self, info: FileInfo[TarLayout]) -> None:
        for key, survey in self._surveys.items():
            if key not in self._found_keys:
                raise missing(key, "member", survey.name, self._path, self._held)
        layout = info.layout
        layout.readers = {key: survey.reader() for key, survey in self._surveys.items()}
        layout.addresses = list(self._addresses)
        layout.places = base64.b64encode(zlib.compress(np.array(self._places, "<i8").tobytes())).decode()
        info.fields = {key: reader.stored for key, reader in layout.readers.items()}
        note_surveys(info, self._surveys)


def _no_samples(path: str) -> InputError:
    return InputError(f"{path} has no members named like 0001.jpg. Remove it, or unpack it.")


def _describe(samples: Samples, probe: Probe) -> FileInfo[TarLayout]:
    info = FileInfo(0, {}, TarLayout(probe.compression), is_compressed_stream=bool(probe.compression))
    survey = None
    starts = [0]
    chunk_offset = 0
    for name, members in samples:
        survey = survey or _ShardSurvey(probe.path, probe.selection, members)
        survey.add(name, members)
        offset = next(iter(members.values())).offset
        if info.length and offset - chunk_offset >= _CHUNK_BYTES:
            starts.append(info.length)
            chunk_offset = offset
        info.length += 1
    if survey is None:
        raise _no_samples(probe.path)
    survey.note_in(info)
    if probe.compression:
        info.chunks = starts
    return info


class TarShard(FileSource[TarLayout]):
    layout_type = TarLayout

    @classmethod
    def probe(cls, probe: Probe) -> FileInfo[TarLayout]:
        stream = open_stream(probe.path, probe.compression)
        if reads_literally(probe.selection.schema.rules):
            return _describe(neighbours(stream), probe)
        samples = whole_neighbours(stream)
        with suppress(ApartError):
            try:
                return _describe(samples, probe)
            except InputError:
                deque(samples, maxlen=0)  # What a sample lacks may be yet to come.
                raise
        info = _describe(gathered(stream), probe)
        if probe.compression:
            info.chunks = [0]
        return info

    @classmethod
    def inventory(cls, probe: Probe) -> Inventory:
        stream = open_stream(probe.path, probe.compression)
        try:
            samples = whole_neighbours(stream)
            first = next(samples, None)
            deque(samples, maxlen=0)  # More of the first sample's members may be yet to come.
        except ApartError:
            first = next(gathered(stream))
        if first is None:
            raise _no_samples(probe.path)
        _, members = first
        return Inventory(sorted(members))

    def __init__(self, path: str, info: FileInfo[TarLayout], class_numbers: Mapping[str, int]) -> None:
        super().__init__(path, info, class_numbers)
        places = np.frombuffer(zlib.decompress(base64.b64decode(self.layout.places)), "<i8")
        self._places = places.reshape(info.length, -1, 3)
        starts = [] if isinstance(info.chunks, int) else info.chunks[1:]
        firsts = ([offset for offset, *_ in self._places[start].tolist() if offset] for start in starts)
        self._stream = open_stream(
            path, self.layout.compression, marks=[min(some) for some in firsts if some]
        )
        self.streams = [self._stream]

    def _contents(self, places: np.ndarray) -> dict[int, bytes]:
        """Returns the members' bytes by their offsets.

        Neighbours are fetched in one read. In a compressed stream, one read fetches all the members.
        """
        spans = sorted(
            {(offset, offset + size) for offset, size, _ in places.reshape(-1, 3).tolist() if offset}
        )
        runs = [spans[:1]]
        for before, span in itertools.pairwise(spans):
            if span[0] - before[1] > _LONGEST_SKIP and not self.layout.compression:
                runs.append([])
            runs[-1].append(span)
        contents: dict[int, bytes] = {}
        for run in filter(None, runs):
            first = run[0][0]
            fetched = self._stream.read(first, run[-1][1] - first)
            contents |= {start: fetched[start - first : stop - first].tobytes() for start, stop in run}
        return contents

    def _rows(self, key: str, places: np.ndarray, contents: Mapping[int, bytes], start: int) -> np.ndarray:
        reader = self.layout.readers[key]

        def where(row: int) -> str:
            return f'{self.path}: "{reader.name}" of sample {start + row} (counting from 0)'

        is_word = reader.kind not in ("numbers", "image")
        values = [
            member_value(contents[offset], self.layout.addresses[number], is_word, False, where(row))
            if offset
            else None
            for row, (offset, _, number) in enumerate(places.tolist())
        ]
        return reader.rows(values, where, self.class_numbers)

    def read(self, start: int, stop: int) -> Rows:
        places = self._places[start:stop]
        contents = self._contents(places)
        return {
            key: self._rows(key, places[:, number], contents, start)
            for number, key in enumerate(self.layout.readers)
        }
