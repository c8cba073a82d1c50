"""Writing a prediction as a scan, a map or a picture, with the geometry of the file that it was made for."""

from pathlib import Path

import numpy as np
import tifffile
from isal import igzip
from PIL import Image

from hvdtrain.errors import InputError
from hvdtrain.formats.encoded.sample_bytes import SampleBytes
from hvdtrain.formats.images.nifti import SPATIAL_AXES, read_header
from hvdtrain.formats.images.pixel_encoding import GDAL_NODATA
from hvdtrain.formats.storage.handles import read_at
from hvdtrain.formats.storage.locations import open_binary
from hvdtrain.formats.storage.streams import compression_of
from hvdtrain.upstream.extras import import_extra

# The pixel's size, the tie points, the transformation, the three lists of keys, and rational polynomials.
_GEOTIFF_TAGS = (33550, 33922, 34264, 34735, 34736, 34737, 50844)


def write_scan(path: Path, values: np.ndarray, source: str) -> None:
    """Writes a NIfTI file with the geometry of `source`.

    The rest of the header is not copied, since it describes the scan's values or its patient.
    """
    nibabel = import_extra("nibabel", "nifti", source)
    theirs, _ = read_header(SampleBytes(source, compression_of(read_at(source, 0, 4))))
    axes = min(len(theirs.get_data_shape()), SPATIAL_AXES)
    if values.ndim > axes and values.shape[axes:] == (1,):
        values = values[..., 0]
    if values.ndim > axes:  # Channels lie on the fourth axis, also beside a single slice.
        values = np.expand_dims(values, tuple(range(axes, SPATIAL_AXES)))
    kind = nibabel.Nifti2Image if isinstance(theirs, nibabel.Nifti2Header) else nibabel.Nifti1Image
    image = kind(values, None, dtype=np.uint8 if values.dtype == bool else values.dtype)
    for name in theirs:
        if name.startswith(("qform", "sform", "quatern", "qoffset", "srow", "xyzt")):
            image.header[name] = theirs[name]
    steps = 1 + (values.ndim if values.shape == theirs.get_data_shape() else SPATIAL_AXES)
    image.header["pixdim"][:steps] = theirs["pixdim"][:steps]
    # nibabel would go by the whole ending, which a draft lacks.
    with igzip.open(path, "wb") if path.suffix.lower() == ".gz" else path.open("wb") as file:
        file.write(image.to_bytes())


def write_map(path: Path, values: np.ndarray, source: str | None) -> None:
    """Writes a TIFF file, with the GeoTIFF tags of `source` if the sizes match.

    A flat image has its bands last. A stack has a page for each place on its first axis.
    """
    tags, is_stack = [], False
    if source:
        with open_binary(source) as binary, tifffile.TiffFile(binary) as file:
            page = file.pages.first
            is_stack = values.shape[1:3] == (page.imagelength, page.imagewidth) and len(file.pages) > 1
            has_its_size = values.shape[:2] == (page.imagelength, page.imagewidth)
            if page.is_geotiff and not (has_its_size or is_stack):
                raise InputError(
                    f"{source} has {page.imagelength} x {page.imagewidth} pixels, and its prediction is "
                    f"{values.shape}, so that cannot take its place on the map. Use data.patch instead of "
                    "resizing, or write an .h5 file."
                )
            if has_its_size:
                tags = [
                    (tag.code, tag.dtype, tag.count, tag.value, True)
                    for tag in page.tags
                    if tag.code in _GEOTIFF_TAGS
                ]
    if tags and values.dtype.kind == "f":
        tags.append((GDAL_NODATA, tifffile.DATATYPE.ASCII, 0, "nan", True))
    if values.shape[-1] == 1:
        values = values[..., 0]
    bands = "contig" if values.ndim > 2 + is_stack else None
    tifffile.imwrite(
        path, values, photometric="minisblack", planarconfig=bands, compression="zlib", extratags=tags
    )


def write_picture(path: Path, values: np.ndarray) -> None:
    Image.fromarray(values[..., 0] if values.shape[2:] == (1,) else values).save(path)
