"""A script that makes many short fits, of one model or of a new one each time."""

import json
import sys
import time
from pathlib import Path

import keras
import numpy as np

output, kind, count = sys.argv[1:]
start = time.perf_counter()
for number in range(int(count)):
    if number == 0 or kind == "new":
        model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(64, "relu"), keras.layers.Dense(2)])
        model.compile("adam", "mse")
    x = np.random.random((256, 8))
    model.fit(x, x[:, :2], verbose=0)
Path(output).write_text(json.dumps(time.perf_counter() - start))
