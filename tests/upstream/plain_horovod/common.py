"""Shared by the scripts here, which run on 3 ranks as a user's would: without hvdtrain."""

import itertools
import json
import sys
import time
import traceback
from pathlib import Path

import horovod.tensorflow as hvd
import numpy as np
import tensorflow as tf
from tensorflow import keras

RANKS, BATCH, STEPS = 3, 12, 4
_random = np.random.default_rng(0)
X = _random.normal(size=(STEPS * BATCH, 5)).astype("float32")
Y = _random.normal(size=(STEPS * BATCH, 2)).astype("float32")
WORDS = _random.integers(0, 9, size=(STEPS * BATCH, 3))
_turns = itertools.count()


def set_weights(model, seed):
    random = np.random.default_rng(seed)
    for variable in model.trainable_weights:
        variable.assign(0.5 * random.normal(size=variable.shape).astype("float32"))
    return model


def dense(seed=0, middle=()):
    layers = [keras.layers.Dense(4, activation="tanh"), *middle, keras.layers.Dense(2)]
    return set_weights(keras.Sequential([keras.Input((5,)), *layers]), seed)


def embedding(seed=0):
    layers = [keras.layers.Embedding(9, 4), keras.layers.Flatten(), keras.layers.Dense(2)]
    return set_weights(keras.Sequential([keras.Input((3,), dtype="int64"), *layers]), seed)


def own(values):
    """This rank's third of each big batch."""
    return values[hvd.rank() :: RANKS]


def fit(model, optimizer, x, y, batch_size, compiled=None, **options):
    if optimizer is not None:
        model.compile(optimizer=optimizer, loss="mse", **(compiled or {}))
    model.fit(x, y, batch_size=batch_size, shuffle=False, verbose=0, **options)
    return model


def fit_share(model, optimizer, x=X, y=Y, passes=1, **options):
    return fit(model, optimizer, own(x), own(y), BATCH // RANKS // passes, **options)


def fit_whole(model, optimizer, x=X, y=Y, **options):
    return fit(model, optimizer, x, y, BATCH, **options)


def batches(x=X, y=Y):
    return zip(np.split(own(x), STEPS), np.split(own(y), STEPS), strict=True)


def loss_of(model, x, y):
    return tf.reduce_mean(tf.square(model(x, training=True) - y))


def flat(variables):
    return np.concatenate([np.asarray(variable, "float64").ravel() for variable in variables])


def assert_same_on_all_ranks(variables):
    first, *others = hvd.allgather_object(flat(variables))
    for other in others:
        np.testing.assert_array_equal(other, first)


def assert_like(model, reference, tolerance=2e-5):
    """All ranks hold the same bits, close to those of `reference()`.

    The ranks take turns to compute it. That saves time, and gives their later layers different names.
    """
    is_my_turn = next(_turns) % RANKS == hvd.rank()
    assert_same_on_all_ranks(model.weights)
    if is_my_turn:
        np.testing.assert_allclose(flat(model.weights), flat(reference().weights), atol=tolerance, rtol=0)


def run_checks(namespace):
    """Runs each `check_*`, or those named after the folder, and leaves a line for each in the folder."""
    folder, *chosen = sys.argv[1:]
    assert hvd.size() == RANKS and "hvdtrain" not in sys.modules
    with Path(folder, f"rank{hvd.rank()}.jsonl").open("w") as results:
        for name, check in list(namespace.items()):
            if name.startswith("check_") and (not chosen or name in chosen):
                started, error = time.monotonic(), None
                try:
                    check()
                except BaseException:
                    error = traceback.format_exc()
                outcome = {"check": name, "error": error, "seconds": round(time.monotonic() - started, 1)}
                print(json.dumps(outcome), file=results, flush=True)
