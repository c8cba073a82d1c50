"""Many sources as one sequence of samples."""

import errno
import hashlib
import itertools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from hvdtrain.config.units import counted
from hvdtrain.data.formats.handles import forget_handles
from hvdtrain.data.seeds import Purpose, derive, scramble
from hvdtrain.data.source import Field, Rows, Source
from hvdtrain.errors import InputError, RunError
from hvdtrain.system.memory import aligned_empty

RETRY_PAUSES = (0.1, 1.0, 5.0, 20.0)
_LASTING_ERRORS = (errno.ENOENT, errno.EACCES, errno.EISDIR)
_READ_BYTES = 8 << 20  # The most that one read joins, so that readers share the work.
_HOLD_OUT_RUNS = 4096


@dataclass
class Part:
    """A source, opened when it is first read, and where its chunks begin."""

    name: str
    length: int
    chunks: int | Sequence[int]  # Samples per chunk, or the first sample of each.
    open: Callable[[], Source]

    @cached_property
    def source(self) -> Source:
        return self.open()

    def cuts(self, block: int) -> np.ndarray:
        """The first samples of blocks of whole chunks, about `block` samples each."""
        if isinstance(self.chunks, int):
            return np.arange(0, self.length, max(1, block // self.chunks) * self.chunks)
        starts = np.asarray(self.chunks, np.int64)
        return starts[np.unique(starts // block, return_index=True)[1]]

    def chunk_of(self, samples: np.ndarray) -> np.ndarray:
        if isinstance(self.chunks, int):
            return samples // self.chunks
        return np.searchsorted(self.chunks, samples, side="right") - 1

    def span(self, chunk: int) -> tuple[int, int]:
        if isinstance(self.chunks, int):
            return chunk * self.chunks, min((chunk + 1) * self.chunks, self.length)
        return self.chunks[chunk], self.chunks[chunk + 1] if chunk + 1 < len(self.chunks) else self.length


@dataclass
class Cache:
    """Decoded blocks, kept until the room is used up. Evicting gains nothing under shuffling."""

    room: int
    blocks: dict[tuple[int, int, int], Rows] = field(default_factory=dict)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def reserve(self, size: int) -> bool:
        with self._lock:
            fits = size <= self.room
            self.room -= size * fits
            return fits


class Dataset:
    """All the samples of `parts`, or the `runs` of them given as (first sample, length) rows."""

    def __init__(
        self,
        parts: list[Part],
        fields: dict[str, Field],
        about: dict[str, Any],
        cache: Cache | None = None,
        runs: np.ndarray | None = None,
    ) -> None:
        self.parts, self.fields, self.cache = parts, fields, cache
        self.about = about  # Classes, columns, formats and the number of files, where they apply.
        self.sample_bytes = sum(found.nbytes for found in fields.values())
        self._part_edges = np.cumsum([0, *(part.length for part in parts)])
        self._runs = np.array([[0, self._part_edges[-1]]]) if runs is None else runs[runs[:, 1] > 0]
        self._run_edges = np.concatenate([[0], np.cumsum(self._runs[:, 1])])

    def __len__(self) -> int:
        return int(self._run_edges[-1])

    @property
    def files(self) -> list[str]:
        """Every path that is read."""
        return self.about.get("paths", [])

    @property
    def summary(self) -> str:
        """Such as "103 samples in 5 files (HDF5)"."""
        files = f" in {counted(self.about['files'], 'file')}" if "files" in self.about else ""
        return f"{counted(len(self), 'sample')}{files} ({', '.join(self.about['formats'])})"

    def split(self, fraction: float, seed: int) -> tuple["Dataset", "Dataset"]:
        """The rest, and a held-out share taken in short runs spread evenly over all the files."""
        held = round(len(self) * fraction)
        if not 0 < held < len(self):
            raise InputError(f"data.valid_fraction: {fraction} of {len(self)} samples leaves one side empty.")
        count = min(held, len(self) - held, _HOLD_OUT_RUNS)
        marks = np.arange(count + 1)
        lengths, spare = np.diff(marks * held // count), np.diff(marks * (len(self) - held) // count)
        offsets = scramble(derive(seed, Purpose.SPLIT), marks[1:]) % (spare + 1).astype(np.uint64)
        starts = np.cumsum(lengths + spare) - (lengths + spare) + offsets.astype(np.int64)
        rest = np.concatenate([[0], starts + lengths])
        sides = (rest, np.concatenate([starts, [len(self)]]) - rest), (starts, lengths)
        train, valid = (
            Dataset(self.parts, self.fields, self.about, self.cache, np.stack(side, axis=1)) for side in sides
        )
        return train, valid

    def block_edges(self, block: int) -> np.ndarray:
        """Edges of blocks of about `block` samples, which hold whole chunks of one file."""
        cuts = np.concatenate(
            [part.cuts(block) + first for part, first in zip(self.parts, self._part_edges, strict=False)]
        )
        run = np.maximum(np.searchsorted(self._runs[:, 0], cuts, side="right") - 1, 0)
        edges = self._run_edges[run] + np.clip(cuts - self._runs[run, 0], 0, self._runs[run, 1])
        edges = np.append(edges, len(self))
        return edges[np.diff(edges, prepend=-1) > 0]

    def empty(self, count: int) -> Rows:
        return {key: aligned_empty((count, *found.shape), found.dtype) for key, found in self.fields.items()}

    def _stored(self, samples: np.ndarray) -> np.ndarray:
        """Their numbers among all the samples of the parts."""
        run = np.searchsorted(self._run_edges, samples, side="right") - 1
        return samples - self._run_edges[run] + self._runs[run, 0]

    def locate(self, sample: int) -> str:
        part, samples, _ = next(self._plan_reads(self._stored(np.array([sample]))))
        return f"sample {samples[0]} of {part.name}"

    def gather(self, samples: np.ndarray, readers: Executor | None = None) -> Rows:
        """The given samples, in the given order, fetched with few and large reads."""
        out = self.empty(len(samples))
        reads = list(self._plan_reads(self._stored(samples)))
        groups = [
            reads[start : start + 1 + len(reads) // 64]
            for start in range(0, len(reads), 1 + len(reads) // 64)
        ]

        def fetch(group: list[tuple[Part, np.ndarray, np.ndarray]]) -> None:
            for read in group:
                self._fetch_with_retries(*read, out)

        list(readers.map(fetch, groups) if readers and len(groups) > 1 else map(fetch, groups))
        return out

    def _plan_reads(self, stored: np.ndarray) -> Iterator[tuple[Part, np.ndarray, np.ndarray]]:
        """Each read's part, its rising samples there, and their places in the result."""
        places = np.argsort(stored, kind="stable")
        rising = stored[places]
        owners = np.searchsorted(self._part_edges, rising, side="right") - 1
        most = max(1, _READ_BYTES // max(self.sample_bytes, 1))
        for first, stop in itertools.pairwise([*np.flatnonzero(np.diff(owners, prepend=-1)), len(rising)]):
            part = self.parts[owners[first]]
            samples = rising[first:stop] - self._part_edges[owners[first]]
            apart = (np.diff(samples) > 1) & (np.diff(part.chunk_of(samples)) > 0)
            stretch = part.chunk_of(samples // most * most)
            starts = (
                np.flatnonzero(apart | (np.diff(stretch) > 0) & (np.diff(part.chunk_of(samples)) > 0)) + 1
            )
            for begin, end in itertools.pairwise([0, *starts, len(samples)]):
                yield part, samples[begin:end], places[first + begin : first + end]

    def _fetch_with_retries(self, part: Part, samples: np.ndarray, places: np.ndarray, out: Rows) -> None:
        for pause in (*RETRY_PAUSES, None):
            try:
                return self._fetch(part, samples, places, out)
            except OSError as error:
                if pause is None or error.errno in _LASTING_ERRORS:
                    raise RunError(
                        f"Reading samples {samples[0]} to {samples[-1]} of {part.name} failed: {error}. "
                        f"Check the storage, then run the same command to resume."
                    ) from error
                forget_handles()
                time.sleep(pause)

    def _fetch(self, part: Part, samples: np.ndarray, places: np.ndarray, out: Rows) -> None:
        start, stop = int(samples[0]), int(samples[-1]) + 1
        if self.cache is not None:
            rows = self._read_cached(self.cache, part, start, stop)
        elif stop - start == len(places) and (len(places) == 1 or (np.diff(places) == 1).all()):
            part.source.read_into(start, stop, {key: out[key][places[0] : places[-1] + 1] for key in out})
            return
        else:
            rows = dict(part.source.read(start, stop))
        for key, target in out.items():
            target[places] = rows[key] if stop - start == len(places) else rows[key][samples - start]

    def _read_cached(self, cache: Cache, part: Part, start: int, stop: int) -> Rows:
        first, last = (int(chunk) for chunk in part.chunk_of(np.array([start, stop - 1])))
        # Cache lines are whole chunks, and at least some 64 KB.
        line = max(1, (64 << 10) // max(self.sample_bytes * part.span(0)[1], 1))
        final = int(part.chunk_of(np.array([part.length - 1]))[0])
        pieces = []
        for chunk in range(first // line * line, last + 1, line):
            begin, end = part.span(chunk)[0], part.span(min(chunk + line - 1, final))[1]
            rows = cache.blocks.get((id(part), begin, end))
            if rows is None and cache.reserve((end - begin) * self.sample_bytes):
                rows = cache.blocks[id(part), begin, end] = dict(part.source.read(begin, end))
            if rows is None:
                pieces.append(part.source.read(max(begin, start), stop))
                break
            pieces.append({key: rows[key][max(start - begin, 0) : stop - begin] for key in rows})
        return {key: np.concatenate([piece[key] for piece in pieces]) for key in self.fields}

    def fingerprint(self) -> str:
        """Tells data sets apart by their parts' lengths and a few samples, wherever the files lie."""
        count = max(1, min(len(self), 16, (64 << 20) // max(self.sample_bytes, 1)))
        digest = hashlib.sha256(self._part_edges.tobytes() + self._runs.tobytes())
        for values in self.gather(np.linspace(0, len(self) - 1, count).astype(np.int64)).values():
            digest.update(values.tobytes())
        return digest.hexdigest()[:16]
