"""Many sources as one sequence of samples."""

import errno
import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from hvdtrain.cluster.tensor_memory import aligned_empty
from hvdtrain.config.units import counted
from hvdtrain.data.cache import Cache
from hvdtrain.data.hold_out import split_runs
from hvdtrain.data.part import Part
from hvdtrain.errors import RunError
from hvdtrain.formats.info import FileInfo
from hvdtrain.formats.meanings.meaning import Description
from hvdtrain.formats.schema import Schema
from hvdtrain.formats.source import TEXT, Field, Rows, as_objects
from hvdtrain.formats.storage.handles import forget_handles
from hvdtrain.formats.storage.locations import shown_name
from hvdtrain.retries import retrying

T = TypeVar("T")
Take = Callable[[slice | np.ndarray], Rows]  # It returns some of the held samples, given their places.

_LASTING_ERRORS = (errno.ENOENT, errno.EACCES, errno.EISDIR)
_READ_BYTES = 8 << 20  # A read joins at most this much, so that the readers share the work.
_MOST_TASKS = 64  # Handing a task to a reader thread costs as much as a small read.
_FINGERPRINT_SAMPLES, _FINGERPRINT_BYTES = 16, 64 << 20


@dataclass(frozen=True, eq=False)
class Origin:
    """Describes where a data set comes from."""

    formats: Sequence[str] = ()
    files: Sequence[str] = ()
    linked_files: Sequence[str] = ()  # The files refer to these further files.
    encodings: list[str] = field(default_factory=list)  # These are the encodings of the text files.
    schema: Schema = field(default_factory=Schema)
    lead_in: float = 0.0  # So many bytes are inflated to reach a chunk's start, per byte of the chunk.
    mean_bytes: int = 0  # This is a sample's mean size, if fields are ragged or text.
    meanings: Description = field(default_factory=dict)  # What the first files say, once they are lined up.
    lined_up: int = 0  # So many files are turned or converted as they are read.
    # Given a part's number and a key, this returns the path and the info of the file that holds the key.
    file_of: Callable[[int, str], tuple[str, FileInfo[Any]] | None] = lambda part_number, key: None

    @property
    def axes(self) -> dict[str, list[str]]:
        """Returns the names of each key's axes, that of the samples first. Constant keys come last."""
        names = {
            key: [own.rows.name if own.rows else "file", *(axis.name for axis in own.axes)]
            for key, own in sorted(self.meanings.items(), key=lambda item: item[1].rows is None)
        }
        return {key: own for key, own in names.items() if set(own) - {"", "file"}}

    @property
    def sample_axis(self) -> str:
        """Returns the name of the samples' axis: "file" if each file is a sample, and "" if unknown."""
        return next(iter(self.axes.values()), [""])[0]

    def time_units(self, part_number: int, key: str) -> tuple[str, str] | None:
        """Returns "UNITS since DATE" and the calendar, if the key's values are dates."""
        file = self.file_of(part_number, key)
        meaning = file[1].meanings.get(key) if file else None
        return (meaning.units, meaning.calendar) if meaning and meaning.calendar else None


class Readers(ThreadPoolExecutor):
    def __init__(self, count: int) -> None:
        super().__init__(count, "reader")
        self.count = count


class _Read(NamedTuple):
    part_number: int
    samples: np.ndarray  # They rise, and are counted from the start of the part.
    places: np.ndarray  # These are the samples' places in the result.


class Dataset:
    """A sequence of all the samples of `parts`, or of the `runs` given as rows of (first sample, length)."""

    is_view = False
    has_same_epochs = True  # Every epoch has the same samples.

    def __init__(
        self,
        parts: Sequence[Part],
        fields: dict[str, Field],
        origin: Origin | None = None,
        cache: Cache | None = None,
        runs: np.ndarray | None = None,
    ) -> None:
        self.parts = parts
        self.fields = fields
        self.origin = origin or Origin()
        self.cache = cache
        self.sample_bytes = self.origin.mean_bytes or sum(found.nbytes for found in fields.values())
        self.holds_objects = any(found.holds_objects for found in fields.values())
        self._part_edges = np.cumsum([0, *(part.length for part in parts)])
        if runs is None:
            runs = np.array([[0, self._part_edges[-1]]])
        self._runs = runs[runs[:, 1] > 0]
        self._run_starts, self._run_lengths = self._runs.T
        self._run_edges = np.append(0, np.cumsum(self._run_lengths))

    def __len__(self) -> int:
        return int(self._run_edges[-1])

    @property
    def files(self) -> list[str]:
        """Returns every path that is read."""
        return [*self.origin.files, *self.origin.linked_files]

    @property
    def gathered_bytes(self) -> int:
        """Returns the size of a sample that `gather` gives.

        A sample that is only held takes `sample_bytes`, since it may share its rows with others.
        """
        return self.sample_bytes

    @property
    def basis(self) -> "Dataset":
        """Returns the data set that statistics are taken from. It has the same values, but each once."""
        return self

    def has_channels(self, key: str) -> bool | None:
        """Returns whether a key's last axis holds different quantities, or None if that is unknown."""
        return True if isinstance(self.origin.schema.columns.get(key), list) else None

    def read_factor(self, run: float) -> float:
        """Estimates how often each byte is read, if `run` neighbouring samples are read together."""
        some_parts = range(0, len(self.parts), 1 + len(self.parts) // 100)
        chunk = max(self.parts[number].chunk_length for number in some_parts)
        return 1 + (chunk - 1) / max(run, 1) + self.origin.lead_in

    @property
    def summary(self) -> str:
        """Returns a phrase such as "103 samples in 5 files (CSV in cp1251)"."""
        files = f" in {counted(len(self.origin.files), 'file')}" if self.origin.files else ""
        encodings = f" in {' and '.join(self.origin.encodings)}" if self.origin.encodings else ""
        lined_up = f"; {self.origin.lined_up:,} turned or converted" if self.origin.lined_up else ""
        return (
            f"{counted(len(self), 'sample')}{files} ({', '.join(self.origin.formats)}{encodings}{lined_up})"
        )

    def fingerprint(self) -> str:
        """Returns a digest of the parts' lengths and a few samples, which ignores where the files lie.

        Saved runs are compared with it, so the arithmetic must never change.
        """
        fitting = _FINGERPRINT_BYTES // max(self.sample_bytes, 1)
        count = max(1, min(len(self), _FINGERPRINT_SAMPLES, fitting))
        rows = self.gather(np.linspace(0, len(self) - 1, count).astype(np.int64))
        digest = hashlib.sha256(self._part_edges.tobytes() + self._runs.tobytes())
        for key in sorted(rows) if self.origin.files else rows:
            digest.update(_content(rows[key]))
        return digest.hexdigest()[:16]

    def split(self, fraction: float, seed: int) -> tuple["Dataset", "Dataset"]:
        """Returns the kept samples, and a share held out in short runs spread evenly over all files."""
        kept, held = split_runs(len(self), fraction, seed)
        return self.subset(kept), self.subset(held)

    def subset(self, runs: np.ndarray) -> "Dataset":
        """Returns the samples in `runs`: rising rows of (first sample, length), counted in this data set."""
        starts, stops = runs[:, 0], runs[:, 0] + runs[:, 1]
        edges = np.unique(np.concatenate([starts, stops, self._run_edges]))
        is_kept = np.searchsorted(starts, edges[:-1], "right") > np.searchsorted(stops, edges[:-1], "right")
        pieces = np.column_stack([self.stored(edges[:-1][is_kept]), np.diff(edges)[is_kept]])
        return Dataset(self.parts, self.fields, self.origin, self.cache, pieces)

    def block_edges(self, block: int) -> np.ndarray:
        """Returns the edges of blocks of about `block` samples, which hold whole chunks of one part."""
        starts_by_part = zip(self.parts, map(int, self._part_edges), strict=False)
        stored = np.fromiter(
            (first + start for part, first in starts_by_part for start in part.block_starts(block)), np.int64
        )
        # A block that starts between two runs starts with the next run.
        run = np.maximum(np.searchsorted(self._run_starts, stored, side="right") - 1, 0)
        into_run = np.clip(stored - self._run_starts[run], 0, self._run_lengths[run])
        edges = np.append(self._run_edges[run] + into_run, len(self))
        return edges[np.diff(edges, prepend=-1) > 0]

    @property
    def stored_length(self) -> int:
        return int(self._part_edges[-1])

    def stored(self, samples: np.ndarray) -> np.ndarray:
        """Returns the numbers that these samples have among all the samples of the parts."""
        run = np.searchsorted(self._run_edges, samples, side="right") - 1
        return samples - self._run_edges[run] + self._run_starts[run]

    def stored_rows(self, samples: np.ndarray) -> np.ndarray:
        """Returns the stored row that stands for each sample, for example to look up its id."""
        return self.stored(samples)

    def positions(self, samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns, for each sample, the number of its part and its number within that part."""
        stored = self.stored(samples)
        part_numbers = np.searchsorted(self._part_edges, stored, side="right") - 1
        return part_numbers, stored - self._part_edges[part_numbers]

    def places_in_files(self, samples: np.ndarray) -> tuple[list[str], list[int]]:
        part_numbers, within = self.positions(samples)
        names = {number: shown_name(self.parts[number].name) for number in set(part_numbers.tolist())}
        return [names[number] for number in part_numbers.tolist()], within.tolist()

    def captions(self, samples: np.ndarray) -> dict[str, list[str]]:
        """Returns what tells the samples' predictions apart, such as their times. Only rank 0 calls it."""
        return {}

    def locate(self, sample: int, epoch: int = 0) -> str:
        (name,), (within,) = self.places_in_files(np.array([sample]))
        return f"sample {within} of {' and '.join([name, *self.further_files(sample)])}"

    def further_files(self, sample: int) -> list[str]:
        """Returns the files that hold the rest of a sample, such as an image's mask."""
        part = int(self.positions(np.array([sample]))[0][0])
        files = filter(None, (self.origin.file_of(part, key) for key in self.fields))
        return list(dict.fromkeys(shown_name(path) for path, _ in files if path != self.parts[part].name))

    def hold(self, samples: np.ndarray, readers: Executor | None, epoch: int) -> Take:
        """Reads the samples now, and returns a function that takes a few of them at a time."""
        return taking_from(self.gather(samples, readers))

    def gather(self, samples: np.ndarray, readers: Executor | None = None) -> Rows:
        """Returns the given samples in the given order, fetched with few and large reads."""
        out = {key: room_for(len(samples), found) for key, found in self.fields.items()}
        fetch_in_tasks(list(self._plan_reads(samples)), partial(self._fetch_each, out), readers)
        return out

    def _plan_reads(self, samples: np.ndarray) -> Iterator[_Read]:
        places = np.argsort(samples, kind="stable")
        part_numbers, within = self.positions(samples[places])
        part_changes = np.flatnonzero(np.diff(part_numbers, prepend=-1))
        for first, stop in itertools.pairwise([*part_changes, len(samples)]):
            number = int(part_numbers[first])
            breaks = first + self._read_breaks(number, within[first:stop])
            for begin, end in itertools.pairwise([first, *breaks, stop]):
                yield _Read(number, within[begin:end], places[begin:end])

    def _read_breaks(self, part_number: int, samples: np.ndarray) -> np.ndarray:
        """Returns where new reads begin among rising samples of one part, which is never inside a chunk."""
        if len(samples) == 1:
            return np.empty(0, np.int64)
        part = self.parts[part_number]
        longest = max(1, _READ_BYTES // max(self.sample_bytes, 1))
        enters_chunk = np.diff(part.chunk_of(samples)) > 0
        skips_samples = np.diff(samples) > 1
        is_long = np.diff(part.chunk_of(samples - samples % longest)) > 0
        return np.flatnonzero(enters_chunk & (skips_samples | is_long)) + 1

    def _fetch_each(self, out: Rows, reads: list[_Read]) -> None:
        for read in reads:
            part = self.parts[read.part_number]
            what = f"samples {read.samples[0]} to {read.samples[-1]} of {part.name}"
            with_retries(partial(self._fetch, part, read, out), what)

    def _fetch(self, part: Part, read: _Read, out: Rows) -> None:
        samples, places = read.samples, read.places
        start, stop = int(samples[0]), int(samples[-1]) + 1
        takes_all = _is_consecutive(samples)
        if self.cache is not None:
            part_key = (self.origin, read.part_number)
            rows = self.cache.read(part, part_key, start, stop, self.sample_bytes)
        elif takes_all and _is_consecutive(places) and not self.holds_objects:
            target = slice(places[0], places[-1] + 1)
            part.source.read_into(start, stop, {key: values[target] for key, values in out.items()})
            return
        else:
            rows = dict(part.source.read(start, stop))
        for key, values in out.items():
            taken = rows[key] if takes_all else rows[key][samples - start]
            values[places] = as_objects(taken) if self.fields[key].is_ragged else taken


def fetch_in_tasks(
    reads: list[T], fetch_each: Callable[[list[T]], None], readers: Executor | None, in_a_row: int = 1
) -> None:
    """Shares the reads among the readers, in tasks of `in_a_row` reads, or fewer if a reader would idle."""
    if readers is None or len(reads) <= 1:
        fetch_each(reads)
    else:
        share = len(reads) // readers.count if isinstance(readers, Readers) else 1
        size = max(1 + len(reads) // _MOST_TASKS, min(in_a_row, share))
        list(readers.map(fetch_each, [reads[start : start + size] for start in range(0, len(reads), size)]))


def _may_pass(error: Exception) -> bool:
    """Returns whether an error may be temporary.

    Object stores and network file systems raise errors of every number, so only a few count as lasting.
    """
    return isinstance(error, OSError) and error.errno not in _LASTING_ERRORS


def with_retries(read: Callable[[], T], what: str) -> T:
    def read_once() -> T:
        try:
            return read()
        except OSError as error:
            if not _may_pass(error):
                raise RunError(
                    f"Reading {what} failed: {error}. Check the storage, then run the same command to resume."
                ) from error
            forget_handles()
            raise

    return retrying(read_once, f"Reading {what}", _may_pass)


def taking_from(rows: Rows) -> Take:
    return lambda places: {key: values[places] for key, values in rows.items()}


def runs_where(is_kept: np.ndarray) -> np.ndarray:
    """Returns the runs in which `is_kept` is true, as rows of (first sample, length)."""
    starts, stops = np.flatnonzero(np.diff(is_kept, prepend=False, append=False)).reshape(-1, 2).T
    return np.column_stack([starts, stops - starts])


def room_for(count: int, found: Field) -> np.ndarray:
    if found.is_ragged:
        return np.empty(count, object)
    if found.dtype == TEXT:
        return np.empty((count, *found.shape), object)
    return aligned_empty((count, *found.shape), found.dtype)


def _content(values: np.ndarray) -> bytes:
    if values.dtype != object:
        return values.tobytes()
    return b"".join(
        item.tobytes() if isinstance(item, np.ndarray) else ascii(item).encode() for item in values.flat
    )


def _is_consecutive(numbers: np.ndarray) -> bool:
    return len(numbers) == 1 or bool((np.diff(numbers) == 1).all())
