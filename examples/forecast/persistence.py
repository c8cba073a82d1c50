"""Compares the output of `hvdtrain predict` with two forecasts that need no model."""

import sys

import h5py
import numpy as np
from archive import simulation  # type: ignore[import-not-found]

if __name__ == "__main__":
    temperature = simulation()["air_temperature"]
    row_at = {time.isoformat(): row for row, time in enumerate(temperature["time"].values)}
    with h5py.File(sys.argv[1]) as file:
        last_rows = np.array([row_at[time] for time in file["time"].asstr()])
        forecast = file["prediction"][..., 0]
    fields = temperature.values
    forecasts = {
        "the model": forecast,
        "persistence": fields[last_rows],
        "the mean of 8 years": np.mean([fields[last_rows - back] for back in range(8)], axis=0),
    }
    for name, values in forecasts.items():
        print(f"{name}: RMSE {np.sqrt(np.mean((values - fields[last_rows + 1]) ** 2)):.3f} K")
