"""Files for `benchmarks.views`."""

from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pandas as pd
import xarray as xr
from PIL import Image, ImageFilter

VARIABLES, GRID = ["t2m", "u10"], (64, 128)


def write_weather(folder: Path, kind: str, files: int, rows: int, chunk: int) -> Path:
    """Each file goes on from the one before. The values are rounded, so that they compress."""
    folder.mkdir()
    rng = np.random.default_rng(0)
    values = {name: rng.normal(size=(rows, *GRID)).round(1).astype("f4") for name in VARIABLES}
    times = pd.date_range("2000-01-01", periods=files * rows, freq="h")
    for number in range(files):
        fields = {name: (("time", "lat", "lon"), own) for name, own in values.items()}
        data = xr.Dataset(fields, {"time": times[number * rows :][:rows]})
        if kind == "Zarr":
            chunks = {name: {"chunks": (chunk, *GRID)} for name in VARIABLES}
            data.to_zarr(folder / f"{number:03}.zarr", encoding=chunks, consolidated=False)
        else:
            packing = {
                name: {"chunksizes": (chunk, *GRID), "zlib": True, "complevel": 1} for name in VARIABLES
            }
            data.to_netcdf(folder / f"{number:03}.nc", encoding=packing)
    return folder


def write_volumes(folder: Path, kind: str, files: int, side: int, chunk: int) -> Path:
    folder.mkdir()
    values = np.random.default_rng(0).integers(0, 4096, (side, side, side), np.uint16)
    arrays: dict[str, Any] = {"x": values, "y": (values % 4).astype(np.uint8)}
    for number in range(files):
        if kind == "Zarr":
            data = xr.Dataset({name: (("i", "j", "k"), own) for name, own in arrays.items()})
            chunks = {name: {"chunks": (chunk,) * 3} for name in arrays}
            data.to_zarr(folder / f"{number:03}.zarr", encoding=chunks, consolidated=False)
        else:
            with h5py.File(folder / f"{number:03}.h5", "w") as file:
                for name, own in arrays.items():
                    file.create_dataset(name, data=own, chunks=(chunk,) * 3)
    return folder


def write_photos(folder: Path, count: int) -> Path:
    """Of ImageNet's usual size, and at about 110 KB of its usual weight."""
    rng = np.random.default_rng(0)
    noise = Image.fromarray(rng.integers(0, 256, (1000, 1000, 3), np.uint8))
    texture = noise.filter(ImageFilter.GaussianBlur(0.7))
    for number in range(count):
        left, top = rng.integers(0, 400, 2).tolist()
        width, height = (500, 375) if number % 3 else (375, 500)
        (folder / str(number % 10)).mkdir(parents=True, exist_ok=True)
        photo = texture.crop((left, top, left + width, top + height))
        photo.save(folder / str(number % 10) / f"{number}.jpg", quality=92)
    return folder
