"""Pipelines over files, through a script's `fit` on a pool of ranks. Each rank counts what it reads."""

import os
import time
import warnings
from contextlib import ExitStack
from pathlib import Path

import hvdtrain  # isort: skip
import keras
import numpy as np
import psutil
import pytest
import tensorflow as tf
from keras import layers

from hvdtrain.config.fit_settings import checked_settings
from hvdtrain.fitting.call import Script
from hvdtrain.fitting.fit_sequence import _sequences
from hvdtrain.fitting.leading import worth_sharing
from hvdtrain.fitting.leading.shared_passes import passes_shared
from hvdtrain.fitting.replacement import fits_replaced
from hvdtrain.fitting.script_draws import Draws
from hvdtrain.runs.folder import RunFolder
from hvdtrain.upstream.patching import replaced
from tests.fitting.fit_runs import outcome
from tests.helpers.leading import led

IMAGES, SIDE = 48, 8
AUTO = tf.data.AUTOTUNE
PADDING = 1 << 20  # Bytes after each image's end, so that reading it stands out from all else.


def write_images(folder):
    rng = np.random.default_rng(0)
    with tf.io.TFRecordWriter(str(folder / "all.tfrecord")) as records:
        for number in range(IMAGES):
            content = tf.io.encode_jpeg(rng.integers(255, size=(SIDE, SIDE, 3), dtype="uint8")).numpy()
            path = folder / "images" / str(number % 2) / f"{number:02}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content + bytes(PADDING))
            example = tf.train.Example()
            example.features.feature["image"].bytes_list.value.append(content)
            example.features.feature["label"].int64_list.value.append(number % 2)
            records.write(example.SerializeToString())


def decoded(content):
    return tf.cast(tf.ensure_shape(tf.io.decode_jpeg(content), [SIDE, SIDE, 3]), tf.float32)


def from_files(folder, parallel=AUTO):
    numbers = layers.StringLookup(vocabulary=["0", "1"], num_oov_indices=0)

    def load(path):
        return decoded(tf.io.read_file(path)), numbers(tf.strings.split(path, os.sep)[-2])

    return tf.data.Dataset.list_files(str(folder / "images/*/*.jpg"), shuffle=False).map(load, parallel)


def shuffled_after_decoding(folder):
    data = from_files(folder, None).shuffle(4).batch(6)
    next(iter(data))  # As for a plot. It moves the shuffling on.
    return {"x": data, "class_weight": {0: 2.0, 1: 1.0}}  # Before 3.16, Keras needs the last class.


def from_a_directory(folder):
    train, valid = keras.utils.image_dataset_from_directory(
        folder / "images", batch_size=6, image_size=(SIDE, SIDE), seed=1, validation_split=0.25, subset="both"
    )
    return {"x": train, "validation_data": valid}


def mixed_within_batches(folder):
    def mixed(images, labels):
        return (images + tf.roll(images, 1, 0)) / 2, labels

    return {"x": from_files(folder).repeat().batch(8).map(mixed), "steps_per_epoch": 6}


def files_that_only_the_lead_has(folder):
    """The name leads to a descriptor of the process that opens it."""
    own = f"/proc/self/fd/{os.dup2(os.open(folder, os.O_RDONLY), 999)}"
    return {"x": from_files(Path(own)).batch(7)}


def records(folder):
    features = {"image": tf.io.FixedLenFeature([], tf.string), "label": tf.io.FixedLenFeature([], tf.int64)}
    names = tf.data.Dataset.from_tensors(str(folder / "all.tfrecord"))
    parsed = names.interleave(tf.data.TFRecordDataset).map(
        lambda one: tf.io.parse_single_example(one, features)
    )
    return {"x": parsed.map(lambda own: (decoded(own["image"]), own["label"]), AUTO).shuffle(9).batch(7)}


def one_series_of_draws(folder):
    return {"x": from_files(folder).map(lambda x, y: (tf.image.random_brightness(x, 50), y)).batch(7)}


class Files(keras.utils.PyDataset):
    def __init__(self, folder):
        super().__init__()
        self.paths = sorted(folder.glob("images/*/*.jpg"))

    def __len__(self):
        return IMAGES // 8

    def __getitem__(self, index):
        time.sleep(0.5 * (index == 0))  # The first batch tells whether sharing pays.
        paths = self.paths[8 * index : 8 * index + 8]
        return np.stack([decoded(path.read_bytes()) for path in paths]), [
            int(own.parent.name) for own in paths
        ]

    def on_epoch_end(self):
        self.paths = self.paths[5:] + self.paths[:5]


def a_py_dataset(folder):
    class Labelled(Files):
        def __getitem__(self, index):
            images, labels = super().__getitem__(index)
            return images * shared["scale"], np.array(labels)

        def on_epoch_end(self):
            super().on_epoch_end()
            shared["scale"] *= 0.9

    shared = {"scale": 1.0}
    return {"x": Labelled(folder)}


def a_py_dataset_that_changes_itself(folder):
    class Fading(Files):
        faded = False

        def __getitem__(self, index):
            images, labels = super().__getitem__(index)
            self.faded |= index == 3
            return images / (1 + (self.faded and index > 3)), np.array(labels)

    return {"x": Fading(folder), "shuffle": False}


def _bytes_read():
    return psutil.Process().io_counters().read_chars


def _trained(make, folder, run=None, **settings):
    """Without a run, it is Keras's."""
    keras.utils.set_random_seed(3)
    arguments = make(folder)
    parts = [layers.Rescaling(1 / 255), layers.Flatten(), layers.Dense(2, "softmax")]
    model = keras.Sequential([keras.Input((SIDE, SIDE, 3)), *parts])
    model.compile(keras.optimizers.SGD(0.01), "sparse_categorical_crossentropy")
    if run is None:
        history = model.fit(**arguments, epochs=3, verbose=0)
    else:
        _sequences.clear()
        settings |= {"run_dir": str(folder / run), "tensorboard": False}
        with fits_replaced(Script(folder / "all.tfrecord", [], settings, 0.0, 3, Draws(3))):
            history = model.fit(**arguments, epochs=3, verbose=0)
    afterwards = next(iter(arguments["x"]))[1] if isinstance(arguments["x"], tf.data.Dataset) else []
    if hasattr(arguments["x"], "paths"):  # The script's own object must still have its own methods.
        assert type(arguments["x"]).__getitem__.__globals__ is globals()
    return outcome(model, history) | {"afterwards": np.ravel(afterwards).tolist()}


def _stopped_and_resumed(make, folder):
    with pytest.raises(hvdtrain.Stopped):
        _trained(make, folder, "stopped", stop={"step": 8})
    found = _trained(make, folder, "stopped")
    assert [start.step for start in RunFolder(folder / "stopped").history()] == [0, 8]
    return found


def findings(name, folder):
    make, before = globals()[name], _bytes_read()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        found = {"unbroken": led(_trained, make, folder, "unbroken")}
        found["images read"] = (_bytes_read() - before) // PADDING
        found["resumed"] = led(_stopped_and_resumed, make, folder)
    found["warnings"] = [str(own.message) for own in caught if own.category is UserWarning]
    if hvdtrain.init().rank == 0:
        with warnings.catch_warnings(action="ignore"):
            found["keras"] = _trained(make, folder)
    return found


def _predicted_and_evaluated(folder, is_shared):
    keras.utils.set_random_seed(3)
    images = keras.Input((SIDE, SIDE, 3))
    hidden = layers.Dropout(0.3)(layers.Flatten()(images / 255), training=True)
    model = keras.Model(images, layers.Dense(2, "softmax")(hidden))
    model.compile(loss="sparse_categorical_crossentropy", metrics=["accuracy"])
    data, heard = from_files(folder).shuffle(4).batch(7), []
    unsized, arrays = data.unbatch().batch(5), np.random.random((9, SIDE, SIDE, 3))
    listening = keras.callbacks.LambdaCallback(
        on_test_batch_end=lambda batch, logs: heard.append(logs["loss"])
    )
    with ExitStack() as patches:
        if is_shared:
            patches.enter_context(passes_shared(checked_settings({})))
            for name in ("LEAST_FOR_A_BATCH", "LEAST_FOR_A_CALL"):
                patches.enter_context(replaced(worth_sharing, name, 0))
        found = [
            model.predict(data, verbose=0),
            model.evaluate(data, verbose=0, callbacks=[listening]),
            heard,
        ]
        read = _bytes_read()
        found += [model.predict(unsized, verbose=0), model.predict(data, steps=2, verbose=0)]
        found += [model.predict(arrays, 4, 0), next(iter(data))[1]]
        noise, same = layers.GaussianNoise(1), keras.Model(images, layers.Dense(1)(images))
        noisy = from_files(folder).map(lambda x, y: noise(x, training=True), AUTO).batch(7)
        found.append(np.array_equal(*(same.predict(noisy, steps=1, verbose=0) for _ in range(2))))
    return [np.array(own, float).tolist() for own in found], read


def passes(folder):
    before = _bytes_read()
    ours, read = led(_predicted_and_evaluated, folder, True) or (None, _bytes_read())
    theirs = ours and _predicted_and_evaluated(folder, False)[0]
    return ours, theirs, (read - before) // PADDING


def augmented(folder):
    """All images are equal, so they differ only by the draws. Each has a mask that is flipped with it."""
    flips = [layers.RandomFlip("horizontal", seed=7) for _ in range(2)]

    def augment(image, label):
        sloped = image * 0 + tf.range(float(SIDE))[:, None]
        image, mask = (flip(sloped) for flip in flips)
        return tf.stack([tf.random.uniform([]), image[0, 0, 0], mask[0, 0, 0]])

    def again(drawn):
        return tf.concat(
            [drawn, flips[0](tf.ones([1, SIDE, 1]) * tf.range(float(SIDE))[:, None])[0, 0]], 0
        ), 0

    return from_files(folder).map(augment, AUTO).map(again, AUTO).batch(7)


def draws_seen(folder, run, stop_at=None):
    class Noting(keras.Model):
        def __init__(self):
            super().__init__()
            self.seen = self.add_weight(shape=(2 * IMAGES, 4), initializer="zeros", trainable=False)

        def train_step(self, data):
            self.seen.assign(tf.concat([self.seen, data[0]], 0)[-2 * IMAGES :])
            return {}

    def fit(**settings):
        keras.utils.set_random_seed(3)
        _sequences.clear()
        (model := Noting()).compile()
        settings |= {"run_dir": str(folder / run), "tensorboard": False}
        with fits_replaced(Script(folder / "all.tfrecord", [], settings, 0.0, 3, Draws(3))):
            model.fit(augmented(folder), epochs=2, verbose=0)
        return model.seen.numpy().tolist()

    if stop_at:
        with pytest.raises(hvdtrain.Stopped):
            fit(stop={"step": stop_at})
    return fit()


def draws_seen_on_all_ranks(folder):
    return led(draws_seen, folder, "shared", 9)
