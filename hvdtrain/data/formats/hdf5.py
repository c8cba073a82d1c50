"""HDF5 files, among them NetCDF-4 and MATLAB v7.3."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import h5py

from hvdtrain.data.formats import matlab, netcdf
from hvdtrain.data.formats.handles import open_hdf5
from hvdtrain.data.formats.hdf5_arrays import OWN_FILTERS, ChunkedArray, ChunkLayout, LibraryArray
from hvdtrain.data.formats.hdf5_storage import trace_storage
from hvdtrain.data.formats.info import FileInfo, FileSource, Probe, common_length, missing
from hvdtrain.data.formats.raw import RawArray, RawLayout, describe_dtype
from hvdtrain.data.source import Rows, field_of, require_numbers
from hvdtrain.data.stamps import stamp_of
from hvdtrain.errors import InputError


@dataclass
class DatasetLayout:
    """With neither `raw` nor `chunked`, the dataset is read through h5py."""

    name: str
    raw: RawLayout | None = None
    chunked: ChunkLayout | None = None
    is_transposed: bool = False
    conventions: netcdf.Conventions | None = None


Layouts = dict[str, DatasetLayout]


def _contents(file: h5py.File) -> dict[str, Any]:
    held = {}

    def note(name: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset):
            held[name] = item.shape and matlab.shape_in_matlab(item)

    file.visititems(note)
    return held


def _find(file: h5py.File, key: str, name: str, path: str) -> tuple[str, h5py.Dataset]:
    """The name under which the dataset is stored, and the dataset."""
    group, slash, last = name.rpartition("/")
    shadowed = f"{group}{slash}{netcdf.SHADOWED_PREFIX}{last}"
    stored_name = shadowed if shadowed in file else name
    dataset = file.get(stored_name)
    if not isinstance(dataset, h5py.Dataset) or dataset.shape is None:
        link = file.get(name, getlink=True) if dataset is None else None
        if isinstance(link, h5py.ExternalLink):
            raise InputError(f'{path}: "{name}" links to "{link.path}" in {link.filename}, which is missing.')
        raise missing(key, "dataset", name, path, _contents(file))
    what = f'{path}: "{name}"'
    if matlab.is_matlab_array(dataset):
        matlab.require_matlab_numbers(dataset, what)
    require_numbers(dataset.dtype, what)
    return stored_name, dataset


def _filters(dataset: h5py.Dataset, what: str) -> list[int]:
    creation = dataset.id.get_create_plist()
    filters = [creation.get_filter(number)[0] for number in range(creation.get_nfilters())]
    for code in filters:
        if not h5py.h5z.filter_avail(code):
            raise InputError(
                f"{what} needs HDF5 filter {code}. Point HDF5_PLUGIN_PATH at it, or use h5repack."
            )
    return filters


def _layout(file: h5py.File, dataset: h5py.Dataset, name: str, what: str, transpose: bool) -> DatasetLayout:
    filters = _filters(dataset, what)
    # An external link leads to another file, and an unusual number type needs the library to convert it.
    is_usual = dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype, logical=True)
    if transpose or not is_usual or dataset.id.fileno != file.id.fileno:
        return DatasetLayout(name, is_transposed=transpose)
    if dataset.chunks is None and (offset := dataset.id.get_offset()) is not None:
        return DatasetLayout(name, raw=RawLayout(dataset.shape, describe_dtype(dataset.dtype), offset))
    if dataset.chunks and filters in OWN_FILTERS:
        chunked = ChunkLayout(dataset.shape[1:], dataset.chunks, dataset.dtype.str, filters)
        return DatasetLayout(name, chunked=chunked)
    return DatasetLayout(name)


def _describe(file: h5py.File, probe: Probe) -> FileInfo[Layouts]:
    path, selection = probe.path, probe.selection
    found = {key: _find(file, key, name, path) for key, name in selection.arrays().items()}
    info: FileInfo[Layouts] = FileInfo(0, {}, {})
    in_matlab_order = False
    if any(matlab.is_matlab_array(dataset) for _, dataset in found.values()):
        in_matlab_order = matlab.has_samples_first(file, dict(found.values()), selection)
        if not in_matlab_order:
            info.warnings.append(matlab.SAMPLES_LAST)

    shapes = {}
    bytes_and_chunks = [(0, 1)]
    for key, (name, dataset) in found.items():
        what = f'{path}: "{name}"'
        storage = trace_storage(file, name, what)
        info.linked_files |= {linked: stamp_of(linked) for linked in sorted(storage.files)}
        if storage.has_gaps:
            info.warnings.append(
                f'"{name}" is virtual, and parts of it have no source or one that was never written. '
                "They are read as the fill value."
            )
        transpose = in_matlab_order and matlab.is_matlab_array(dataset)
        layout = info.layout[key] = _layout(file, dataset, name, what, transpose)
        layout.conventions, warnings = netcdf.conventions_of(dataset, name, path, selection)
        info.warnings += warnings
        shapes[name] = dataset.shape[::-1] if transpose else dataset.shape
        dtype = layout.conventions.dtype if layout.conventions else dataset.dtype
        info.fields[key] = field_of(shapes[name][1:], dtype)
        if dataset.chunks is None:
            bytes_and_chunks.append((info.fields[key].nbytes, 1))
        else:
            bytes_and_chunks.append((info.fields[key].nbytes, dataset.chunks[-1 if transpose else 0]))
    info.length = common_length(shapes, path)
    _, info.chunks = max(bytes_and_chunks)  # Blocks follow the chunks of the dataset with the most bytes.
    return info


class Hdf5File(FileSource[Layouts]):
    layout_type = Layouts

    @staticmethod
    def probe(probe: Probe) -> FileInfo[Layouts]:
        with open_hdf5(probe.path) as file:
            return _describe(file, probe)

    def __init__(self, path: str, info: FileInfo[Layouts], class_numbers: Mapping[str, int]) -> None:
        super().__init__(path, info, class_numbers)
        self._arrays = {key: self._open(layout) for key, layout in self.layout.items()}

    def _open(self, layout: DatasetLayout) -> RawArray | ChunkedArray | LibraryArray:
        if layout.raw:
            return RawArray(self.path, layout.raw)
        if layout.chunked:
            return ChunkedArray(self.path, layout.name, layout.chunked)
        return LibraryArray(self.path, layout.name, layout.is_transposed)

    def _read(self, key: str, start: int, stop: int) -> Any:
        stored = self._arrays[key].read(start, stop)
        layout = self.layout[key]
        if layout.conventions is None:
            return stored
        return layout.conventions.unpack(stored, f'{self.path}: "{layout.name}"', start)

    def read(self, start: int, stop: int) -> Rows:
        return {key: self._read(key, start, stop) for key in self._arrays}

    def read_into(self, start: int, stop: int, out: Rows) -> None:
        for key, array in self._arrays.items():
            if self.layout[key].conventions is None:
                array.read_into(start, stop, out[key])
            else:
                out[key][...] = self._read(key, start, stop)
