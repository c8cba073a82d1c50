"""The parts of a data set of files, made when they are asked for, since there may be millions."""

import dataclasses
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from hvdtrain.cluster.ranks import Ranks
from hvdtrain.data.files.index import Index
from hvdtrain.data.files.pairing import Groups
from hvdtrain.data.files.staging import stage, staged_path
from hvdtrain.data.lining.lined_up import open_file
from hvdtrain.data.part import Part
from hvdtrain.errors import InputError
from hvdtrain.formats.casts import first_changed, keeps_every_value
from hvdtrain.formats.info import FileInfo, FileSource
from hvdtrain.formats.source import TEXT, Box, EncodedBox, Fetched, Field, Rows, Source, as_objects
from hvdtrain.formats.storage.stamps import Stamp, WatchedFile
from hvdtrain.formats.storage.streams import Deflated

# A compressed stream is cut into chunks at marks, each of which takes 40 KB. These are part of the order.
_MOST_MARKS = 2048
_MARK_BYTES = 512 << 10
_MOST_KEPT_OPEN = 50_000


class _FolderClass(FileSource[Any]):
    def read(self, start: int, stop: int) -> Rows:
        return {"y": np.array([self.class_numbers[self.info.folder]], np.int32)}


class Files(Source):
    """Reads the files of one part side by side, and refuses what was read if a file has changed."""

    def __init__(
        self, sources: list[FileSource[Any]], watched: list[WatchedFile], fields: Mapping[str, Field]
    ) -> None:
        self._sources = sources
        self._watched = watched
        self._fields = fields
        stored = {key: found.dtype for source in sources for key, found in source.info.fields.items()}
        self._doubtful_casts = {
            key
            for key, dtype in stored.items()
            if dtype != fields[key].dtype and not keeps_every_value(dtype, fields[key].dtype)
        }

    def __len__(self) -> int:
        return len(self._sources[0])

    @property
    def compressed_streams(self) -> list[Deflated]:
        streams = (stream for source in self._sources for stream in source.streams)
        return [stream for stream in streams if isinstance(stream, Deflated)]

    @contextmanager
    def _watching(self) -> Iterator[None]:
        """Checks that no file has changed, also after a failed read, whose likely cause is a change."""
        try:
            yield
        finally:
            for file in self._watched:
                file.require_unchanged()

    def read(self, start: int, stop: int) -> Rows:
        rows: Rows = {}
        with self._watching():
            for source in self._sources:
                for key, values in source.read(start, stop).items():
                    rows[key] = self._cast(key, values, source.path, start)
        for key, values in rows.items():
            # Ragged samples are not copied into a batch before a transform gets them, and it may write.
            if self._fields[key].is_ragged and not values.flags.writeable:
                rows[key] = values.copy()
        return rows

    def read_into(self, start: int, stop: int, out: Rows) -> None:
        if self._doubtful_casts:
            super().read_into(start, stop, out)
            return
        with self._watching():
            for source in self._sources:
                source.read_into(start, stop, out)

    def _cast_box(self, key: str, values: np.ndarray, path: str, sample: int) -> np.ndarray:
        return self._cast(key, values[None], path, sample)[0, ...]

    def read_box(self, sample: int, boxes: Mapping[str, Box]) -> Rows:
        with self._watching():
            return {
                key: self._cast_box(key, values, source.path, sample)
                for source in self._sources
                for key, values in source.read_box(sample, boxes).items()
            }

    def fetch_box(self, sample: int, boxes: Mapping[str, Box]) -> Fetched:
        """Fetches the boxes. An encoded box is not cast, since the data set's dtype holds all of uint8."""
        if self._doubtful_casts:
            return self.read_box(sample, boxes)
        with self._watching():
            return {
                key: own if isinstance(own, EncodedBox) else self._cast_box(key, own, source.path, sample)
                for source in self._sources
                for key, own in source.fetch_box(sample, boxes).items()
            }

    def _cast(self, key: str, values: np.ndarray, path: str, start: int) -> np.ndarray:
        dtype = self._fields[key].dtype
        if dtype == TEXT:
            return values
        if values.dtype == object:
            if all(item.dtype == dtype for item in values):
                return values
            samples = enumerate(values, start)
            return as_objects(self._cast(key, item[None], path, at)[0, ...] for at, item in samples)
        if key in self._doubtful_casts and (changed := first_changed(values, dtype)):
            row, value = changed
            raise InputError(
                f'{path}: "{key}" of sample {start + row} is {value}, which {dtype} cannot hold, and '
                f"other files need {dtype}. Store it with one dtype in all files."
            )
        return values.astype(dtype, copy=False)


def _thinned(starts: list[int], gap: int) -> list[int]:
    kept = starts[:1]
    for start in starts:
        if start - kept[-1] >= gap:
            kept.append(start)
    return kept


def _staged(index: Index, folder: str, ranks: Ranks) -> Path:
    """Copies the files to `folder`, but for those with links, and returns where the copies lie."""
    infos = {path: index.info(file) for file, path in enumerate(index.paths)}
    movable = [path for path, info in infos.items() if not info.linked_files]
    members = {path: info.members for path, info in infos.items() if info.members is not None}
    return stage(movable, members, folder, ranks)


class FileParts(Sequence[Part]):
    """A part for each group of files. With a `stage_folder`, the ranks first copy the files there."""

    def __init__(
        self,
        index: Index,
        groups: Groups,
        fields: Mapping[str, Field],
        class_numbers: Mapping[str, int],
        stage_folder: str | None,
        ranks: Ranks,
    ) -> None:
        self._index = index
        self._groups = groups
        self._fields = fields
        self._class_numbers = class_numbers
        self._stage = _staged(index, stage_folder, ranks) if stage_folder else None
        self._in_use_since = time.time_ns()
        self._watched_since = 0 if ranks.rank == 0 else time.time_ns()
        self._opened: dict[int, Files] = {}
        self._chunks_by_infos: dict[tuple[int, ...], int | list[int]] = {}
        least_bytes = sum(found.nbytes for found in fields.values())
        sample_bytes = max(1, least_bytes, *(info.mean_bytes for info in index.infos))
        infos = (index.infos[number] for number in index.info_numbers)
        compressed_samples = sum(info.length for info in infos if info.is_compressed_stream)
        self._mark_samples = max(1, _MARK_BYTES // sample_bytes, compressed_samples // _MOST_MARKS)

    def __len__(self) -> int:
        return len(self._groups)

    def __getitem__(self, number: Any) -> Any:
        number = range(len(self))[number]
        group = self._groups[number]
        infos = [self._index.info(file) for file in group]
        return Part(
            self._index.paths[group[0]],
            infos[0].length,
            self._chunks(group),
            partial(self.open, number),
            fields={key: found for info in infos for key, found in info.fields.items()},
            tiles={key: tile for info in infos for key, tile in info.tiles.items()},
        )

    def file_of(self, number: int, key: str) -> tuple[str, FileInfo[Any]] | None:
        files = (file for file in self._groups[number] if key in self._index.info(file).fields)
        return next(((self._index.paths[file], self._index.info(file)) for file in files), None)

    def _chunks(self, group: list[int]) -> int | list[int]:
        numbers = tuple(self._index.info_numbers[file] for file in group)
        if numbers not in self._chunks_by_infos:
            infos = [self._index.infos[number] for number in numbers]
            chunks = max(infos, key=lambda info: info.sample_bytes).chunks
            if any(info.is_compressed_stream for info in infos):
                gap = self._mark_samples
                chunks = max(chunks, gap) if isinstance(chunks, int) else _thinned(chunks, gap)
            self._chunks_by_infos[numbers] = chunks
        return self._chunks_by_infos[numbers]

    def with_marks(self) -> list[int]:
        """Returns the numbers of the parts that have a compressed stream of more than one chunk."""
        if not any(info.is_compressed_stream for info in self._index.infos):
            return []
        return [number for number in range(len(self)) if self._has_marks(number)]

    def _has_marks(self, number: int) -> bool:
        if not any(self._index.info(file).is_compressed_stream for file in self._groups[number]):
            return False
        part = self[number]
        return part.chunk_length < part.length

    def stamps(self, number: int) -> list[tuple[str, Stamp]]:
        return [(self._index.paths[file], self._index.stamp(file)) for file in self._groups[number]]

    def _open_file(self, file: int, chunks: int | list[int]) -> tuple[FileSource[Any], list[WatchedFile]]:
        """Returns the reader of a file or of its staged copy, and the files that must not change."""
        path, info = self._index.paths[file], self._index.info(file)
        if info.chunks != chunks:
            info = dataclasses.replace(info, chunks=chunks)
        copies = None if info.linked_files else self._stage
        is_staged = copies is not None
        if copies is not None:
            path = staged_path(path, copies)
        watched = []
        if info.members is not None:  # A folder's reader watches the files that it reads.
            info = dataclasses.replace(info, in_use_since=self._in_use_since, is_staged=is_staged)
        else:
            watched.append(WatchedFile(path, self._index.stamp(file), self._watched_since, is_staged))
        for linked, stamp in info.linked_files.items():
            watched.append(WatchedFile(linked, stamp, self._watched_since, is_linked=True))
        return open_file(path, info, self._class_numbers), watched

    def open(self, number: int) -> Files:
        if number in self._opened:
            return self._opened[number]
        group = self._groups[number]
        chunks = self._chunks(group)
        sources, watched = [], []
        for file in group:
            source, its_files = self._open_file(file, chunks)
            sources.append(source)
            watched += its_files
            if source.info.folder and source.info.labels:
                sources.append(_FolderClass(source.path, source.info, self._class_numbers))
        files = Files(sources, watched, self._fields)
        # An open stream remembers its marks. Keeping millions of small files open would only take memory.
        if len(self) <= _MOST_KEPT_OPEN or self._has_marks(number):
            self._opened[number] = files
        return files
