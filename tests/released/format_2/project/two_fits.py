import json
from pathlib import Path

import keras
import numpy as np

HERE = Path(__file__).parent
keras.utils.set_random_seed(7)
with np.load(HERE / "points.npz") as points:
    x, y = points["x"], points["y"]


class Counting(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.batches = 0

    def on_train_batch_end(self, batch, logs=None):
        self.batches += 1


body = keras.layers.Dense(6, "tanh", name="body")
model = keras.Sequential([keras.Input((3,)), body, keras.layers.Dense(1, name="head")])
counting = Counting()
common = {"batch_size": 8, "shuffle": False, "validation_split": 0.2, "verbose": 0}

body.trainable = False
model.compile(keras.optimizers.Adam(0.03), "mse", metrics=["mae"])
first = model.fit(x, y, epochs=1, callbacks=[counting], **common)

body.trainable = True
model.compile(keras.optimizers.SGD(0.05, momentum=0.5), "mse", metrics=["mae"])
callbacks = [
    counting,
    keras.callbacks.ReduceLROnPlateau(factor=0.5, patience=2, min_delta=10.0),
    keras.callbacks.EarlyStopping(patience=9, restore_best_weights=True),
    keras.callbacks.CSVLogger(str(HERE / "two_fits.csv")),
]
second = model.fit(x, y, epochs=5, callbacks=callbacks, **common)

result = {"batches": counting.batches, "first": first.history, "second": second.history}
(HERE / "two_fits.json").write_text(json.dumps(result))
