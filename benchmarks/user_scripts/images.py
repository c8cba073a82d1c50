"""A script that waits for its JPEG files. It measures its second and third epoch."""

import json
import os
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import keras
import numpy as np
import psutil
import tensorflow as tf

output, kind, folder = sys.argv[1:]
paths = sorted(map(str, Path(folder).glob("*/*.jpg")))
SIDE, BATCH = 64, 32


def load(path: Any) -> tuple[tf.Tensor, tf.Tensor]:
    image = tf.image.resize(tf.io.decode_jpeg(tf.io.read_file(path), 3), (SIDE, SIDE))
    return image, tf.strings.to_number(tf.strings.split(path, "/")[-2])


class Images(keras.utils.PyDataset):
    def __len__(self) -> int:
        return len(paths) // BATCH

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        own = paths[index * BATCH : (index + 1) * BATCH]
        images = [keras.utils.load_img(path, target_size=(SIDE, SIDE)) for path in own]
        return np.stack(images).astype("float32"), np.array([float(Path(path).parent.name) for path in own])


def made_data() -> Any:
    if kind == "PyDataset":
        return Images()
    if kind == "batches":
        flip = keras.layers.RandomFlip()
        batches = keras.utils.image_dataset_from_directory(folder, batch_size=BATCH, image_size=(SIDE, SIDE))
        return batches.map(lambda images, labels: (flip(images), labels), tf.data.AUTOTUNE).prefetch(2)
    samples = tf.data.Dataset.from_tensor_slices(paths).map(load, tf.data.AUTOTUNE)
    samples = samples.map(
        lambda image, label: (tf.image.random_flip_left_right(image), label), tf.data.AUTOTUNE
    )
    return samples.shuffle(64).batch(BATCH).prefetch(2)


def counters() -> list[float]:
    """Returns the time, the bytes sent to the other host, and the bytes that each rank has read."""
    read = {}
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if output in process.cmdline() and (rank := process.environ().get("OMPI_COMM_WORLD_RANK")):
                read[int(rank)] = process.io_counters().read_chars
    cable = psutil.net_io_counters(pernic=True).get("cable")
    return [time.perf_counter(), cable.bytes_sent if cable else 0, *(read[rank] for rank in sorted(read))]


marks: list[list[float]] = []
parts = [keras.layers.Rescaling(1 / 255), keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(1)]
model = keras.Sequential([keras.Input((SIDE, SIDE, 3)), *parts])
model.compile("sgd", "mse")
marking = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: marks.append(counters()))
model.fit(made_data(), epochs=3, callbacks=[marking], verbose=0)
seconds, sent, *read = ((np.array(marks[2]) - marks[0]) / 2).tolist()
stored = sum(map(os.path.getsize, paths))
found = {"seconds": seconds, "sent": sent / len(paths), "largest share": max(read, default=stored) / stored}
Path(output).write_text(json.dumps(found))
