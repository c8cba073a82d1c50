"""The table of formats, and telling them apart by content, whatever the files are called."""

import importlib
import json
import re
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import pydantic

from hvdtrain.errors import InputError
from hvdtrain.files import is_url
from hvdtrain.formats.csv.chunks import is_text
from hvdtrain.formats.encoded import signatures
from hvdtrain.formats.info import FileInfo, FileSource, Inventory, Probe
from hvdtrain.formats.records.record_framing import is_record_header
from hvdtrain.formats.selection import Selection
from hvdtrain.formats.storage.handles import read_at
from hvdtrain.formats.storage.locations import is_zarr_store
from hvdtrain.formats.storage.streams import Cursor, compression_of, open_stream

_HEAD_BYTES = 4100
# Libraries raise these for a file that is cut short or is not what its first bytes say.
_MALFORMED = (OSError, ValueError, TypeError, LookupError, struct.error, zipfile.BadZipFile, zlib.error)


class Format(NamedTuple):
    name: str
    signature: bytes | Callable[[bytes], bool]  # A pattern for a file's first bytes, or a test of them.
    reader: str = ""  # module.Class in this package, imported on demand since libraries are slow to load.
    may_be_gzipped: bool = False
    advice: str = ""  # A format without a reader tells the user this.

    def matches(self, head: bytes) -> bool:
        if isinstance(self.signature, bytes):
            return re.match(self.signature, head, re.DOTALL) is not None
        return self.signature(head)


def _never(head: bytes) -> bool:
    return False


_ZARR = Format("Zarr", _never, "arrays.zarr_store.ZarrStore")  # A folder has no first bytes.
# The first that matches counts, so text comes last.
FORMATS = (
    Format("TFRecord", is_record_header, "records.tfrecord.TfRecordFile", may_be_gzipped=True),
    Format("WebDataset", rb".{257}ustar", "records.tar_shards.TarShard", may_be_gzipped=True),
    Format("npy", signatures.NPY, "arrays.numpy_files.NpyFile", may_be_gzipped=True),
    Format("npz", signatures.NPZ, "arrays.numpy_files.NpzFile"),
    Format("IDX", rb"\x00\x00[\x08\x09\x0b-\x0e][\x01-\x08]", "arrays.idx.IdxFile", may_be_gzipped=True),
    Format("Parquet", rb"PAR1(\x15|...\x00)", "tables.parquet.ParquetFile"),
    Format("TIFF", signatures.TIFF, "images.tiff.TiffFile"),
    Format("OME-XML", rb"(<\?xml.*)?<OME\s", "images.tiff_series.CompanionFile"),
    Format("NIfTI", signatures.NIFTI, "images.nifti.NiftiFile", may_be_gzipped=True),
    Format("image", signatures.IMAGE, "images.flat_images.ImageFile"),
    Format("TensorProto", signatures.TENSOR, "encoded.encoded_arrays.TensorFile", may_be_gzipped=True),
    Format("HDF5", rb"(|.{512}|.{1024}|.{2048}|.{4096})\x89HDF", "arrays.hdf5.Hdf5File"),
    Format("NetCDF-3", rb"CDF[\x01\x02\x05]", "arrays.netcdf3.Netcdf3File"),
    Format("HDF5 table", _never, "tables.hdf5_table.Hdf5Table"),  # HDF5's probe finds these.
    _ZARR,
    Format("half of a NIfTI pair", rb".{344}ni1\x00|.{4}ni2\x00", advice="Save it as one file: nib-convert"),
    Format("DICOM", rb".{128}DICM", advice="Convert each series to NIfTI, such as with dcm2niix"),
    Format("a MATLAB file before v7.3", rb"MATLAB 5\.0 MAT", advice="Save it with -v7.3"),
    Format("encrypted Parquet", rb"PARE(\x15|...\x00)", advice="Write it without encryption"),
    Format(
        "an Arrow file, as Hugging Face's save_to_disk writes",
        rb"ARROW1\x00\x00|\xff{4}.{4}[\x10\x14]\x00{3}",
        advice="Write it as Parquet, such as with load_from_disk(FOLDER).to_parquet(FILE)",
    ),
    Format("an Excel file", rb"\xd0\xcf\x11\xe0", advice="Save it as CSV"),
    Format("a pickle, which is never loaded", rb"\x80[\x02-\x05]", advice="Save the arrays with np.savez"),
    Format("bzip2, xz or zstd", rb"BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd", advice="Unpack it, or use gzip"),
    Format("a Git LFS pointer", rb"version https://git-lfs", advice="Fetch the data: git lfs pull"),
    Format("CSV", is_text, "csv.csv_file.CsvFile", may_be_gzipped=True),
)


@cache
def reader_of(format_name: str) -> type[FileSource[Any]]:
    reader = next(known.reader for known in FORMATS if known.name == format_name)
    module, name = reader.rsplit(".", 1)
    return getattr(importlib.import_module(f"{__package__}.{module}"), name)


@cache
def _info_parser(format_name: str) -> pydantic.TypeAdapter[Any]:
    generic: Any = FileInfo
    return pydantic.TypeAdapter(generic[reader_of(format_name).layout_type])


def info_from_json(text: str) -> FileInfo[Any]:
    values = json.loads(text)
    return _info_parser(values["format"]).validate_python(values)


def _format_of(head: bytes) -> Format | None:
    return next((known for known in FORMATS if known.matches(head)), None)


@contextmanager
def _refusing_malformed(path: str, name: str) -> Iterator[None]:
    try:
        yield
    except _MALFORMED as error:
        raise InputError(
            f"{path} cannot be read as {name}: {error}. Check that it is whole and readable."
        ) from error


def _by_content(path: str) -> tuple[Format, str | None]:
    try:
        head = read_at(path, 0, _HEAD_BYTES)
    except OSError:
        if is_zarr_store(path):
            return _ZARR, None
        raise
    # Object stores give nothing for a folder, and web servers a page about it.
    if is_url(path) and (not head or path.endswith(".zarr")) and is_zarr_store(path):
        return _ZARR, None
    if not head:
        raise InputError(f"{path} is empty. Remove it, or write it again.")
    # A TFRecord starts with a length, which may look like a compression's signature.
    compression = None if is_record_header(head) else compression_of(head)
    if compression:
        head = Cursor(open_stream(path, compression, marks=[512])).read(512)
    found = _format_of(head)
    if found is None:
        readable = ", ".join(known.name for known in FORMATS if known.reader)
        raise InputError(
            f"{path} is in no known format ({readable}). Leave it out with a glob such as "
            f"FOLDER/*.h5, or read it with your own Source."
        )
    if not found.reader:
        raise InputError(f"{path} is {found.name}. {found.advice}.")
    if compression and not found.may_be_gzipped:
        raise InputError(
            f"{path} is {found.name} inside {compression}, which cannot be read in place. Unpack it."
        )
    return found, compression


def _detect(path: str) -> tuple[Format, str | None]:
    """Returns a file's format, and the compression around it."""
    with _refusing_malformed(path, "data"):
        return _by_content(path)


def format_name(path: str) -> str:
    return _detect(path)[0].name


def inventory(path: str, selection: Selection) -> Inventory | None:
    """Lists what a file holds, or returns None if its values have no names."""
    found, compression = _detect(path)
    with _refusing_malformed(path, found.name):
        return reader_of(found.name).inventory(Probe(path, compression, selection, None))


def probe(
    path: str,
    selection: Selection,
    previous: FileInfo[Any] | None = None,
    root: str = "",
    keys: Mapping[str, str] | None = None,
) -> FileInfo[Any]:
    """Detects a file's format and describes it. `previous`, the file before, may spare reading this one."""
    found, compression = _detect(path)
    name = found.name
    alike = previous if previous is not None and previous.format == name else None
    with _refusing_malformed(path, name):
        info = selection.schema.rules.describe(
            name, reader_of(name), Probe(path, compression, selection, alike, root, keys)
        )
    info.format = info.format or name  # A format may hand a file on to another.
    if selection.config.per_file and not info.is_one_sample:
        setting = "data.per_file" if keys is None else "data.paths"
        raise InputError(
            f"{setting}: {path} is read as {info.format}, which holds a sample in each row or record. "
            f"Remove {setting}, or leave the file out."
        )
    return info
