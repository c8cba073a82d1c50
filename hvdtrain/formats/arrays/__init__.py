"""Files of named arrays: HDF5, NetCDF, Zarr, NumPy and IDX."""
