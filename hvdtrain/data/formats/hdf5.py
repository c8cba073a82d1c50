"""HDF5 and NetCDF-4. h5py holds one lock for all threads, so the common layouts are read around it."""

import itertools
import math
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from hvdtrain.data.formats.handles import hdf5_dataset, open_hdf5
from hvdtrain.data.formats.info import FileInfo, common_length, missing
from hvdtrain.data.formats.raw import ArrayFile, RawArray, raw_layout
from hvdtrain.data.selection import Selection
from hvdtrain.data.source import field_of, require_numbers
from hvdtrain.errors import InputError

_SHUFFLE, _DEFLATE = h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_DEFLATE
_PACKING_ATTRIBUTES = ("scale_factor", "add_offset", "_FillValue", "missing_value")


def _contents(file: h5py.File) -> dict[str, Any]:
    held: dict[str, Any] = {}
    file.visititems(
        lambda name, item: held.update({name: item.shape}) if isinstance(item, h5py.Dataset) else None
    )
    return held


def _require_stored(dataset: h5py.Dataset, what: str) -> None:
    """HDF5 quietly gives the fill value for data that was never written, or whose source is gone."""
    if dataset.is_virtual:
        for source in dataset.virtual_sources():
            if (
                source.file_name != "."
                and not (Path(dataset.file.filename).parent / source.file_name).exists()
            ):
                raise InputError(f"{what} is virtual, and its source {source.file_name} is missing.")
    elif dataset.size and not dataset.external:
        grid = math.prod(
            -(-size // chunk) for size, chunk in zip(dataset.shape, dataset.chunks or (), strict=False)
        )
        if dataset.id.get_num_chunks() < grid if dataset.chunks else not dataset.id.get_storage_size():
            raise InputError(
                f"{what} has parts that were never written. Was its writer cut off? Write it whole."
            )


def _layout(file: h5py.File, dataset: h5py.Dataset, name: str, what: str) -> dict[str, Any]:
    creation = dataset.id.get_create_plist()
    filters = [creation.get_filter(index)[0] for index in range(creation.get_nfilters())]
    for code in filters:
        if not h5py.h5z.filter_avail(code):
            raise InputError(
                f"{what} needs HDF5 filter {code}. Point HDF5_PLUGIN_PATH at it, or use h5repack."
            )
    layout: dict[str, Any] = {"name": name, "method": "library"}
    # An external link leads to another file, and an unusual number type needs the library to convert it.
    is_usual = dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype, logical=True)
    if is_usual and dataset.id.fileno == file.id.fileno:
        if dataset.chunks is None and (offset := dataset.id.get_offset()) is not None:
            layout = {"method": "raw", **raw_layout(dataset.shape, dataset.dtype, offset)}
        elif dataset.chunks and filters in ([], [_DEFLATE], [_SHUFFLE, _DEFLATE]):
            layout |= {
                "method": "chunks",
                "filters": filters,
                "chunks": dataset.chunks,
                "dtype": dataset.dtype.str,
            }
    attributes = dataset.attrs if len(dataset.attrs) else {}
    packing = {key: np.ravel(attributes[key]).tolist() for key in _PACKING_ATTRIBUTES if key in attributes}
    if "_Netcdf4Coordinates" in attributes or "_Netcdf4Dimid" in attributes:
        # NetCDF fills unwritten floats with this, and says so in no attribute.
        packing.setdefault("_FillValue", [9.969209968386869e36] if dataset.dtype.kind == "f" else [])
    return layout | {"packing": packing, "what": what}


def _is_scaled(packing: Mapping[str, Any]) -> bool:
    return "scale_factor" in packing or "add_offset" in packing


def _unpacked_dtype(stored: np.dtype, packing: Mapping[str, Any]) -> np.dtype:
    return np.result_type(stored, np.float32) if _is_scaled(packing) else stored


class _ThroughLibrary:
    def __init__(self, path: str, layout: Mapping[str, Any]) -> None:
        self._path, self._layout = path, layout

    def read(self, start: int, stop: int) -> np.ndarray:
        try:
            return hdf5_dataset(self._path, self._layout["name"])[start:stop]
        except OSError as error:
            if "filter returned failure" in str(error):
                raise self._damaged(start, error) from None
            raise

    def read_into(self, start: int, stop: int, out: np.ndarray) -> None:
        out[...] = self.read(start, stop)

    def _damaged(self, sample: int, error: Exception) -> InputError:
        return InputError(
            f"{self._layout['what']} is damaged near sample {sample} ({error}). Copy the file again."
        )


class _Chunks(_ThroughLibrary):
    """Asks h5py only for the stored bytes of a chunk, so that threads inflate side by side."""

    def _decode(self, dataset: h5py.Dataset, corner: tuple[int, ...]) -> np.ndarray:
        with h5py._objects.phil:  # h5py omits its lock here, and HDF5 crashes when two threads are in it.
            skipped, content = dataset.id.read_direct_chunk(corner)
        dtype, shape = np.dtype(self._layout["dtype"]), self._layout["chunks"]
        for index, code in reversed(list(enumerate(self._layout["filters"]))):
            if skipped >> index & 1:
                continue
            if code == _DEFLATE:
                try:
                    content = zlib.decompress(content, bufsize=math.prod(shape) * dtype.itemsize)
                except zlib.error as error:
                    raise self._damaged(corner[0], error) from None
            else:
                planes = np.frombuffer(content, np.uint8).reshape(dtype.itemsize, -1)
                content = np.stack(list(planes), axis=1)
        return np.frombuffer(content, dtype).reshape(shape)

    def read_into(self, start: int, stop: int, out: np.ndarray) -> None:
        dataset = hdf5_dataset(self._path, self._layout["name"])
        rows, *sides = self._layout["chunks"]
        axes = [range(0, size, side) for size, side in zip(out.shape[1:], sides, strict=True)]
        for first, *corner in itertools.product(range(start // rows * rows, stop, rows), *axes):
            begin = max(first, start)
            inner = (slice(edge, edge + side) for edge, side in zip(corner, sides, strict=True))
            target = out[(slice(begin - start, first + rows - start), *inner)]
            target[...] = self._decode(dataset, (first, *corner))[begin - first :][
                tuple(map(slice, target.shape))
            ]

    def read(self, start: int, stop: int) -> np.ndarray:
        shape = hdf5_dataset(self._path, self._layout["name"]).shape[1:]
        out = np.empty((stop - start, *shape), self._layout["dtype"])
        self.read_into(start, stop, out)
        return out


class _Unpacked(_ThroughLibrary):
    """NetCDF's conventions: stored integers stand for scaled values, and some mean 'missing'."""

    def __init__(self, stored: Any, layout: Mapping[str, Any]) -> None:
        self._stored, self._layout = stored, layout

    def read(self, start: int, stop: int) -> np.ndarray:
        values, packing = self._stored.read(start, stop), self._layout["packing"]
        for marker in (*packing.get("_FillValue", ()), *packing.get("missing_value", ())):
            if (found := values == np.asarray(marker).astype(values.dtype)).any():
                raise InputError(
                    f"{self._layout['what']} has a missing value ({marker:g}) in sample "
                    f"{start + np.argwhere(found)[0][0]}. Fill it in, or read the file with your own Source."
                )
        if not _is_scaled(packing):
            return values
        scaled = values * np.float64(packing.get("scale_factor", [1])[0]) + packing.get("add_offset", [0])[0]
        return scaled.astype(_unpacked_dtype(values.dtype, packing))


class Hdf5File(ArrayFile):
    @staticmethod
    def probe(path: str, compression: str | None, selection: Selection) -> FileInfo:
        fields, layouts, shapes, chunks = {}, {}, {}, [(0, 1)]
        linked = False
        with open_hdf5(path) as file:
            for key, name in selection.arrays().items():
                dataset, what = file.get(name), f'{path}: "{name}"'
                if not isinstance(dataset, h5py.Dataset) or dataset.shape is None:
                    raise missing(key, "dataset", name, path, _contents(file))
                require_numbers(dataset.dtype, what)
                _require_stored(dataset, what)
                linked |= bool(dataset.is_virtual or dataset.external or dataset.id.fileno != file.id.fileno)
                layouts[key], shapes[name] = _layout(file, dataset, name, what), dataset.shape
                fields[key] = field_of(
                    dataset.shape[1:], _unpacked_dtype(dataset.dtype, layouts[key]["packing"])
                )
                chunks.append((fields[key].nbytes, dataset.chunks[0] if dataset.chunks else 1))
        # Blocks follow the chunks of the dataset with the most bytes.
        return FileInfo(common_length(shapes, path), fields, max(chunks)[1], layout=layouts, linked=linked)

    def _open(self, layout: Mapping[str, Any]) -> Any:
        reader: Any = {"raw": RawArray, "chunks": _Chunks, "library": _ThroughLibrary}[layout["method"]]
        stored = reader(self.path, layout)
        return _Unpacked(stored, layout) if any(layout["packing"].values()) else stored
