"""HDF5 files, among them NetCDF-4 and MATLAB v7.3."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import PurePosixPath
from typing import Any

import h5py

from hvdtrain.errors import InputError
from hvdtrain.files import is_url
from hvdtrain.formats.arrays import matlab
from hvdtrain.formats.arrays.coordinates import Find
from hvdtrain.formats.arrays.hdf5_arrays import OWN_FILTERS, ChunkedArray, ChunkLayout, LibraryArray
from hvdtrain.formats.arrays.hdf5_storage import gaps_fault, is_written, require_no_links, trace_storage
from hvdtrain.formats.arrays.named_arrays import VariableFile, VariableLayout, describe_variables
from hvdtrain.formats.arrays.netcdf import Variable, conventions_of
from hvdtrain.formats.arrays.raw import RawArray, RawLayout, describe_dtype
from hvdtrain.formats.arrays.stored_array import StoredArray
from hvdtrain.formats.info import FileInfo, Inventory, Probe, missing
from hvdtrain.formats.roles import roles_of_group
from hvdtrain.formats.source import require_numbers
from hvdtrain.formats.storage.handles import open_hdf5
from hvdtrain.formats.storage.stamps import stamp_of
from hvdtrain.formats.tables.hdf5_table import describe_table, find_table, table_inventory

_VARIABLE_SIGNS = ("_Netcdf4Coordinates", "_Netcdf4Dimid")
_FILE_SIGNS = ("_NCProperties", "_nc3_strict")
_SHADOWED_PREFIX = "_nc4_non_coord_"  # NetCDF puts this before a variable that is named like a dimension.
_BARE_DIMENSION = b"This is a netCDF dimension but not"


@dataclass
class DatasetLayout(VariableLayout):
    """Says how to read a dataset. With neither `raw` nor `chunked`, it is read through h5py."""

    raw: RawLayout | None = None
    chunked: ChunkLayout | None = None
    is_transposed: bool = False


Layouts = dict[str, DatasetLayout]


def _holds_values(item: Any) -> bool:
    if not isinstance(item, h5py.Dataset):
        return False
    name = item.attrs.get("NAME")
    return not (isinstance(name, bytes) and name.startswith(_BARE_DIMENSION))


def _contents(file: h5py.File) -> dict[str, Any]:
    held = {}

    def note(name: str, item: Any) -> None:
        if _holds_values(item):
            held[name] = item.shape and matlab.shape_in_matlab(item)

    file.visititems(note)
    return held


def _find(file: h5py.File, key: str, name: str, path: str) -> tuple[str, h5py.Dataset]:
    """Returns the name under which the dataset is stored, and the dataset."""
    what = f'{path}: "{name}"'
    if is_url(path):
        require_no_links(file, name, what)
    group, slash, last = name.rpartition("/")
    shadowed = f"{group}{slash}{_SHADOWED_PREFIX}{last}"
    stored_name = shadowed if shadowed in file else name
    dataset = file.get(stored_name)
    if not _holds_values(dataset) or dataset.shape is None:
        link = file.get(name, getlink=True) if dataset is None else None
        if isinstance(link, h5py.ExternalLink):
            raise InputError(f'{path}: "{name}" links to "{link.path}" in {link.filename}, which is missing.')
        raise missing(key, "dataset", name, path, _contents(file))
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
    if transpose or not is_usual or not dataset.shape or dataset.id.fileno != file.id.fileno:
        return DatasetLayout(name=name, is_transposed=transpose)
    if dataset.chunks is None and (offset := dataset.id.get_offset()) is not None:
        return DatasetLayout(name=name, raw=RawLayout(dataset.shape, describe_dtype(dataset.dtype), offset))
    if dataset.chunks and filters in OWN_FILTERS:
        chunked = ChunkLayout(dataset.shape, dataset.chunks, dataset.dtype.str, filters)
        return DatasetLayout(name=name, chunked=chunked)
    return DatasetLayout(name=name)


def _is_netcdf(dataset: h5py.Dataset) -> bool:
    if any(sign in dataset.attrs for sign in _VARIABLE_SIGNS):
        return True
    return "DIMENSION_LIST" in dataset.attrs and any(sign in dataset.file.attrs for sign in _FILE_SIGNS)


def _axes(dataset: h5py.Dataset) -> list[str]:
    """Returns a name for each axis: that of its coordinate, or else its label, which may be empty."""
    names = []
    for number, axis in enumerate(dataset.dims):
        try:
            scale = dataset if number == 0 and dataset.is_scale else next(iter(axis.values()), None)
            names.append(axis.label if scale is None else (scale.name or "").rpartition("/")[2])
        except (RuntimeError, OSError, KeyError):  # Copying a dataset alone leaves it with stale references.
            names.append("")
    return names


def _variable(dataset: h5py.Dataset, name: str, transpose: bool) -> Variable:
    order = slice(None, None, -1 if transpose else 1)
    chunk = dataset.chunks and dataset.chunks[order]
    shape, axes = dataset.shape[order], _axes(dataset)[order]
    return Variable(
        name, shape, dataset.dtype, dataset.attrs, dataset.__getitem__, axes, chunk, _is_netcdf(dataset)
    )


def _finder(file: h5py.File, beside: str) -> Find:
    """Returns a function that looks a name up in the group of the variable `beside`, then in those above."""

    def find(name: str) -> Variable | None:
        for group in PurePosixPath("/", beside).parents:
            place = str(group / name)
            if isinstance(file.get(place, getlink=True), h5py.HardLink) and _holds_values(file[place]):
                return _variable(file[place], name, False) if file[place].shape is not None else None
        return None

    return cache(find)


def _fills_with_nan(dataset: h5py.Dataset, variable: Variable, probe: Probe) -> bool:
    conventions, *_ = conventions_of(variable, probe.path, probe.selection)
    fill = dataset.fillvalue
    return bool(fill != fill or (conventions and conventions.gives_nan and fill in conventions.markers))


def _has_missing_chunks(dataset: h5py.Dataset, variable: Variable, probe: Probe) -> bool:
    """Returns whether parts were never written, and HDF5's fill value for them will become NaN."""
    if not (probe.selection.config.handles_missing and _is_netcdf(dataset)) or is_written(dataset):
        return False
    return _fills_with_nan(dataset, variable, probe)


def _accepts_fill(dataset: h5py.Dataset, variable: Variable, probe: Probe) -> bool:
    """Returns whether the fill value counts as missing, or the user has said that it is data."""
    config = probe.selection.config
    return config.missing == "keep" or (config.handles_missing and _fills_with_nan(dataset, variable, probe))


def _describe(file: h5py.File, probe: Probe, has_samples_first: Callable[..., bool]) -> FileInfo[Layouts]:
    path = probe.path
    roles = roles_of_group(probe, lambda name: _holds_values(file.get(name)), lambda: _contents(file))
    found = {key: _find(file, key, name, path) for key, name in roles.names.items()}
    warnings, faults = [], []
    in_matlab_order = roles.is_one_sample
    if not roles.is_one_sample and any(matlab.is_matlab_array(dataset) for _, dataset in found.values()):
        in_matlab_order = has_samples_first(file, dict(found.values()), probe.selection)
        if not in_matlab_order:
            warnings.append(matlab.SAMPLES_LAST)

    variables, layouts = {}, {}
    linked_files: set[str] = set()
    for key, (name, dataset) in found.items():
        what = f'{path}: "{name}"'
        transpose = in_matlab_order and matlab.is_matlab_array(dataset)
        variables[key] = _variable(dataset, name, transpose)
        layouts[key] = _layout(file, dataset, name, what, transpose)
        if _has_missing_chunks(dataset, variables[key], probe):
            layouts[key].chunked = None
            continue
        storage = trace_storage(file, name, what)
        linked_files |= storage.files
        if storage.has_gaps and not _accepts_fill(dataset, variables[key], probe):
            faults.append(gaps_fault(name))
    info = describe_variables(variables, layouts, partial(_finder, file), roles, probe)
    info.warnings += warnings
    info.faults += faults
    info.linked_files = {linked: stamp_of(linked) for linked in sorted(linked_files)}
    return info


class Hdf5File(VariableFile[DatasetLayout]):
    layout_type = Layouts
    has_samples_first = staticmethod(matlab.has_samples_first)

    @classmethod
    def probe(cls, probe: Probe) -> FileInfo[Any]:
        with open_hdf5(probe.path) as file:
            if (table := find_table(file, probe)) is not None:
                return describe_table(table, probe)
            return _describe(file, probe, cls.has_samples_first)

    @classmethod
    def inventory(cls, probe: Probe) -> Inventory:
        with open_hdf5(probe.path) as file:
            return table_inventory(file, probe) or Inventory(list(_contents(file)))

    @classmethod
    @contextmanager
    def finding(cls, path: str, beside: str) -> Iterator[Find]:
        with open_hdf5(path) as file:
            yield _finder(file, beside)

    def open_array(self, layout: DatasetLayout) -> StoredArray:
        if layout.raw:
            return RawArray(self.path, layout.raw)
        if layout.chunked:
            return ChunkedArray(self.path, layout.name, layout.chunked)
        return LibraryArray(self.path, layout.name, layout.is_transposed)
