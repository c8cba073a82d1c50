"""Patches of samples that are too large for a batch."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from hvdtrain.config.view_settings import PatchConfig
from hvdtrain.data.dataset import Dataset, Take, fetch_in_tasks, room_for, taking_from, with_retries
from hvdtrain.data.order import block_samples
from hvdtrain.data.part import Part
from hvdtrain.data.seeds import Purpose, derive, scramble
from hvdtrain.data.views.grids import Grid
from hvdtrain.data.views.view import View
from hvdtrain.errors import InputError
from hvdtrain.formats.selection import role_of
from hvdtrain.formats.source import Box, EncodedBox, Fetched, Field, Rows, as_objects

_MOST_SHARED_BYTES = 64 << 20  # A chunk of several samples is read whole up to this size.
_DECODED_IN_A_ROW = 32


class _Patch(NamedTuple):
    place: int  # This is the patch's place in the result.
    sample: int  # This is the sample's number in the base.
    corner: list[int]
    part_number: int
    within: int  # The sample's number in its part.


class _Cell(NamedTuple):
    """Patches of one sample, and the box around them, which is read once for all."""

    patches: list[_Patch]
    origin: list[int]
    boxes: dict[str, Box]


def box_at(corner: Sequence[int], size: Sequence[int]) -> Box:
    return tuple(slice(start, start + side) for start, side in zip(corner, size, strict=True))


def _cut_keys(fields: Mapping[str, Field], size: list[int], where: str) -> list[str]:
    """Returns the keys to cut: the first input, and all with its extent. A label goes whole with a patch."""
    axes = len(size)
    inputs = [
        found.shape for key, found in fields.items() if role_of(key) == "x" and len(found.shape) >= axes
    ]
    if not inputs:
        raise InputError(f"data.patch.size has {axes} axes, and no input of {where} has as many.")
    extent = inputs[0][:axes]
    if None in extent:
        raise InputError(
            f"data.patch: the samples within {where} differ in size. Crop them in data.transform."
        )
    if any(side > length for side, length in zip(size, extent, strict=True)):
        raise InputError(
            f"data.patch.size is {size}, but {where} is only {extent}. Lower it, or leave that out."
        )
    for key, found in fields.items():
        if axes > 1 and len(found.shape) >= axes and found.shape[:axes] != extent:
            raise InputError(
                f'data.patch: in {where}, the input is {extent} and "{key}" is {found.shape}, so they cannot '
                "be cut alike. Give them one size."
            )
    return [key for key, found in fields.items() if found.shape[:axes] == extent]


class Patches(View):
    """Patches that cover each sample, or with a `seed` and `config.random` lie at new places each epoch."""

    def __init__(self, base: Dataset, config: PatchConfig, seed: int | None) -> None:
        self.base = base
        self.size = config.size
        self._config = config
        self._seed = seed if config.random else None
        self.cut_keys: list[str] = []
        self._grids: list[Grid] = []
        self._grid_numbers = np.empty(len(base), np.int32)
        # A sample that is read whole with its neighbours gets its chunk's number. The others keep -1.
        self._chunk_numbers = np.full(len(base), -1)
        self._survey()

        counts = np.array([config.random if self._seed is not None else len(grid) for grid in self._grids])
        self.edges = np.append(0, np.cumsum(counts[self._grid_numbers]))
        fields = {
            key: Field((*self.size, *found.shape[len(self.size) :]), found.dtype)
            if key in self.cut_keys
            else found
            for key, found in base.fields.items()
        }
        super().__init__(base, int(self.edges[-1]), list(self._chunk_starts()), fields)

    def _survey(self) -> None:
        base = self.base
        part_numbers, within = base.positions(np.arange(len(base)))
        firsts = np.flatnonzero(np.diff(part_numbers, prepend=-1)).tolist()
        known: dict[Any, int] = {}
        for first, stop in zip(firsts, [*firsts[1:], len(base)], strict=True):
            part = base.parts[part_numbers[first]]
            fields = part.fields or base.fields
            chunk_bytes = part.chunk_length * sum(found.nbytes for found in fields.values())
            if part.chunk_length > 1 and chunk_bytes <= _MOST_SHARED_BYTES:
                chunks = part.chunk_of(within[first:stop])
                self._chunk_numbers[first:stop] = first + np.unique(chunks, return_inverse=True)[1]
            layout = (*fields.items(), *(tuple(tile) for tile in part.tiles.values()))
            if layout not in known:
                known[layout] = len(self._grids)
                self._grids.append(self._grid(part, fields))
            self._grid_numbers[first:stop] = known[layout]

    def _grid(self, part: Part, fields: Mapping[str, Field]) -> Grid:
        keys = _cut_keys({key: fields[key] for key in self.base.fields}, self.size, part.name)
        self.cut_keys = self.cut_keys or keys
        if missing := set(self.cut_keys) - set(keys):
            raise InputError(f'data.patch: in {part.name}, "{min(missing)}" is not as long as the input.')
        tiles = [part.tiles[key][: len(self.size)] for key in self.cut_keys if key in part.tiles]
        tile = np.max(tiles, axis=0).tolist() if len(tiles) == len(self.cut_keys) else None
        return Grid(fields[keys[0]].shape[: len(self.size)], tile, self._config)

    def grid_of(self, sample: int) -> Grid:
        return self._grids[self._grid_numbers[sample]]

    def _chunk_starts(self) -> Iterator[int]:
        enters_chunk = np.diff(self._chunk_numbers, prepend=-1) != 0
        for sample, first in enumerate(self.edges[:-1].tolist()):
            grid = self.grid_of(sample)
            if self._chunk_numbers[sample] >= 0:
                if enters_chunk[sample]:
                    yield first
            elif grid.is_read_whole:
                yield first
            elif self._seed is None:
                yield from (first + grid.cell_starts).tolist()
            else:
                yield from range(first, int(self.edges[sample + 1]))

    @property
    def summary(self) -> str:
        where = "at random places in" if self._seed is not None else "that cover"
        return f"{len(self):,} patches of {' x '.join(map(str, self.size))} {where} {self.base.summary}"

    def has_channels(self, key: str) -> bool | None:
        is_cut_throughout = key in self.cut_keys and len(self.fields[key].shape) == len(self.size)
        return False if is_cut_throughout else super().has_channels(key)

    def block_edges(self, block: int) -> np.ndarray:
        """Returns the smallest blocks. Each chunk is read separately, so larger ones would only mix worse."""
        return super().block_edges(block_samples(len(self), self.sample_bytes, window=1))

    def samples_of(self, patches: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.edges, patches, side="right") - 1

    def places_in_files(self, samples: np.ndarray) -> tuple[list[str], list[int]]:
        return self.base.places_in_files(self.samples_of(samples))

    def further_files(self, sample: int) -> list[str]:
        return self.base.further_files(int(self.samples_of(np.array(sample))))

    def locate(self, sample: int, epoch: int = 0) -> str:
        ((patch,),) = self._reads(np.array([sample]), epoch)
        return f"the patch at {tuple(patch.corner)} of {super().locate(sample)}"

    def _reads(self, patches: np.ndarray, epoch: int) -> list[list[_Patch]]:
        axes = len(self.size)
        key = derive(self._seed or 0, Purpose.PATCHES, epoch)
        draws = scramble(key, patches[:, None] * axes + np.arange(axes)).tolist()
        reads = defaultdict(list)
        samples = self.samples_of(patches)
        rows = np.column_stack([patches, samples, *self.base.positions(samples)]).tolist()
        for place, (patch, sample, *position) in enumerate(rows):
            grid, own = self.grid_of(sample), patch - int(self.edges[sample])
            if self._seed is None:
                corner, cell = grid.corners[own].tolist(), int(grid.cells[own])
            else:
                choices = (length - side + 1 for length, side in zip(grid.shape, self.size, strict=True))
                corner = [draw % count for draw, count in zip(draws[place], choices, strict=True)]
                cell = 0 if grid.is_read_whole else own
            chunk = int(self._chunk_numbers[sample])
            reads[(sample, cell) if chunk < 0 else chunk].append(_Patch(place, sample, corner, *position))
        return list(reads.values())

    def _put(self, patch: _Patch, piece: Mapping[str, Any], origin: Sequence[int], out: Rows) -> None:
        box = box_at([start - first for start, first in zip(patch.corner, origin, strict=True)], self.size)
        for key, values in out.items():
            value = piece[key][box] if key in self.cut_keys else piece[key]
            values[patch.place : patch.place + 1] = (
                as_objects([value]) if self.fields[key].is_ragged else value
            )

    def _read_whole(self, patches: list[_Patch], out: Rows) -> None:
        samples = sorted({patch.sample for patch in patches})
        rows = self.base.gather(np.array(samples))
        for patch in patches:
            piece = {key: values[samples.index(patch.sample)] for key, values in rows.items()}
            self._put(patch, piece, [0] * len(self.size), out)

    def _cell_of(self, patches: list[_Patch]) -> _Cell:
        by_axis = list(zip(*(patch.corner for patch in patches), strict=True))
        origin = [min(starts) for starts in by_axis]
        extent = [max(starts) - min(starts) + side for starts, side in zip(by_axis, self.size, strict=True)]
        return _Cell(patches, origin, dict.fromkeys(self.cut_keys, box_at(origin, extent)))

    def _fetch_cell(self, cell: _Cell, decodes: bool) -> Fetched:
        part, within = self.base.parts[cell.patches[0].part_number], cell.patches[0].within

        def read() -> Fetched:
            return (part.source.read_box if decodes else part.source.fetch_box)(within, cell.boxes)

        return with_retries(read, f"sample {within} of {part.name}")

    def _finish(self, fetched: list[tuple[_Cell, Fetched]], out: Rows) -> None:
        pieces = [
            {key: own.decode() if isinstance(own, EncodedBox) else own for key, own in piece.items()}
            for _, piece in fetched
        ]
        for (cell, _), decoded in zip(fetched, pieces, strict=True):
            has_failed = any(values is None for values in decoded.values())
            piece = self._fetch_cell(cell, decodes=True) if has_failed else decoded
            for patch in cell.patches:
                self._put(patch, piece, cell.origin, out)

    def _read_each(self, out: Rows, reads: list[list[_Patch]]) -> None:
        """Reads the patches into `out`.

        Images are decoded several in a row, since Python that runs between two takes several times as long.
        """
        waiting: list[tuple[_Cell, Fetched]] = []
        for patches in reads:
            if self._is_read_whole(patches[0].sample):
                self._read_whole(patches, out)
                continue
            cell = self._cell_of(patches)
            waiting.append((cell, self._fetch_cell(cell, decodes=False)))
            # A box around several patches may be large, and so may one that needs no decoding.
            may_wait = len(patches) == 1 and any(
                isinstance(own, EncodedBox) for own in waiting[-1][1].values()
            )
            if not may_wait or len(waiting) == _DECODED_IN_A_ROW:
                self._finish(waiting, out)
                waiting = []
        self._finish(waiting, out)

    def _is_read_whole(self, sample: int) -> bool:
        is_cached = self.base.cache is not None and self.grid_of(sample).is_read_whole
        return is_cached or self._chunk_numbers[sample] >= 0

    def hold(self, samples: np.ndarray, readers: Executor | None, epoch: int) -> Take:
        out = {key: room_for(len(samples), found) for key, found in self.fields.items()}
        fetch_in_tasks(self._reads(samples, epoch), partial(self._read_each, out), readers, _DECODED_IN_A_ROW)
        return taking_from(out)
