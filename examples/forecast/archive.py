"""Lays the simulation out as a grown archive is: the older years in Zarr, the newer in NetCDF files."""

from importlib.resources import files
from pathlib import Path

import xarray as xr

FOLDER = Path(__file__).parents[2] / "data" / "forecast"


def simulation() -> xr.Dataset:
    return xr.open_dataset(str(files("iris_sample_data") / "sample_data" / "A1B_north_america.nc"))


if __name__ == "__main__":
    FOLDER.mkdir(parents=True, exist_ok=True)
    years = simulation()[["air_temperature"]].drop_encoding()
    years.isel(time=slice(0, 120)).to_zarr(FOLDER / "1860.zarr", mode="w", consolidated=False)
    years.isel(time=slice(120, 200)).to_netcdf(FOLDER / "1980.nc", format="NETCDF3_64BIT")
    years.isel(time=slice(200, None)).to_netcdf(FOLDER / "2060.nc")
