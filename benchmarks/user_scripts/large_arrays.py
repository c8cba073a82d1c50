"""A script that holds its samples in memory. It notes what all ranks hold together, less their bare size."""

import json
import os
import sys
from pathlib import Path

import keras
import numpy as np
import psutil


def held() -> int:
    return sum(rank.memory_full_info().pss for rank in psutil.Process(os.getppid()).children())


bare, peaks = held(), []
x = np.random.default_rng(0).random((50_000, 10_000), np.float32)
model = keras.Sequential([keras.Input((10_000,)), keras.layers.Dense(1)])
model.compile("sgd", "mse")
noting = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: peaks.append(held()))
model.fit(x, x[:, 0], batch_size=1024, validation_split=0.1, callbacks=[noting], verbose=0)
Path(sys.argv[1]).write_text(json.dumps((max(peaks) - bare) / x.nbytes))
