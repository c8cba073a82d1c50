"""Telling formats apart by content, whatever the files are called."""

import csv
import importlib
import re
import struct
import zipfile
from typing import Any

from hvdtrain.data.formats.csv_dialect import encoding_of
from hvdtrain.data.formats.handles import read_at
from hvdtrain.data.formats.info import FileInfo
from hvdtrain.data.formats.streams import compression_of, open_stream
from hvdtrain.data.formats.tfrecord import TfRecordFile, is_record_header
from hvdtrain.data.selection import Selection
from hvdtrain.errors import InputError

# Imported on demand: h5py, Arrow and Pillow each take a while to load.
_READERS = {
    "HDF5": ("hdf5", "Hdf5File"),
    "npy": ("numpy_files", "NpyFile"),
    "npz": ("numpy_files", "NpzFile"),
    "IDX": ("numpy_files", "IdxFile"),
    "TFRecord": ("tfrecord", "TfRecordFile"),
    "Parquet": ("parquet", "ParquetFile"),
    "image": ("images", "ImageFile"),
    "CSV": ("csv_file", "CsvFile"),
}
_SIGNATURES = {
    "HDF5": rb"\x89HDF",
    "npy": rb"\x93NUMPY",
    "npz": rb"PK\x03\x04",
    "IDX": rb"\x00\x00[\x08\x09\x0b-\x0e][\x01-\x08]",
    "Parquet": rb"PAR1\x15",
    "image": rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|BM.{4}\x00{4}|II\*\x00|MM\x00\*|RIFF.{4}WEBP|P[56]\s[\d#]",
}
_STREAMABLE = ("npy", "IDX", "TFRecord", "CSV")
_REFUSED = {
    rb"CDF[\x01\x02\x05]": "is NetCDF-3. Convert it: nccopy -k nc4 IN OUT",
    rb"\xd0\xcf\x11\xe0": "is an Excel file. Save it as CSV",
    rb"\x80[\x02-\x05]": "is a pickle, which is never loaded. Save the arrays with np.savez",
    rb"BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd": "is compressed with bzip2, xz or zstd. Unpack it, or use gzip",
    rb"version https://git-lfs": "is a Git LFS pointer. Fetch the data: git lfs pull",
}


def reader_of(format_name: str) -> Any:
    module, name = _READERS[format_name]
    return getattr(importlib.import_module(f"hvdtrain.data.formats.{module}"), name)


def _format_of(head: bytes) -> str | None:
    if is_record_header(head):
        return "TFRecord"
    return next(
        (name for name, signature in _SIGNATURES.items() if re.match(signature, head, re.DOTALL)), None
    )


def _detect(path: str) -> tuple[str, str | None]:
    head, compression = read_at(path, 0, 4100), None
    if not head:
        raise InputError(f"{path} is empty. Remove it, or write it again.")
    found = _format_of(head)
    # MATLAB's HDF5 files start with a user block.
    if found is None and any(head[512 << power :].startswith(b"\x89HDF") for power in range(4)):
        found = "HDF5"
    if found is None and (compression := compression_of(head)):
        head = next(open_stream(path, compression, marks=[512]).pieces(), b"")
        found = _format_of(head)
    for signature, advice in _REFUSED.items():
        if found is None and re.match(signature, head):
            raise InputError(f"{path} {advice}.")
    if found is None and encoding_of(head[:512]) is None:
        raise InputError(
            f"{path} is in no known format ({', '.join(_READERS)}). Leave it out with a glob such as "
            f"FOLDER/*.h5, or read it with your own Source."
        )
    if compression and (found or "CSV") not in _STREAMABLE:
        raise InputError(f"{path} is {found} inside {compression}, which cannot be read in place. Unpack it.")
    return found or "CSV", compression


def probe(path: str, selection: Selection, previous: FileInfo | None = None) -> FileInfo:
    """Look at a file once. `previous` is the file before it, which may spare reading this one."""
    found = "data"
    try:
        found, compression = _detect(path)
        info = None
        if previous is not None and found == previous.format == "TFRecord":
            info = TfRecordFile.probe_like(path, compression, previous)
        info = info or reader_of(found).probe(path, compression, selection)
    except (
        OSError,
        ValueError,
        TypeError,
        LookupError,
        struct.error,
        zipfile.BadZipFile,
        csv.Error,
    ) as error:
        raise InputError(
            f"{path} cannot be read as {found}: {error}. Check that it is whole and readable."
        ) from error
    info.format = found
    return info
