"""The walk's models through `fit` on a pool of ranks, stopped and resumed, beside Keras in one process."""

import warnings

import hvdtrain  # isort: skip
import keras
import numpy as np
import pytest

from tests.train.walk import layers, scores

BATCH = 7


def _layers(names):
    known = layers.REPEATABLE | layers.ON_WHOLE_BATCHES
    cases = [known.get(name) or layers.random_case(name) for name in names]
    model = layers.model_of(cases)
    model.compile(keras.optimizers.SGD(0.02), "mse")
    return model, *layers.data_for(cases, 2 * BATCH)


def _problem(kind, loss, optimizer=None, metrics=None):
    x, y, build = scores.problem(kind)
    model = build()
    model.compile(optimizer or keras.optimizers.SGD(0.01), loss, metrics=metrics)
    return model, x, y


def _made(part, name):
    keras.utils.set_random_seed(0)
    if part == "layers":
        return _layers(name)
    if part == "optimizers":
        return _problem("real", "mse", getattr(keras.optimizers, name)(**scores.OPTIMIZERS[name]))
    if part == "metrics":
        given = dict(scores.METRICS[name])
        if "R2Score" in given:  # Keras's own fit cannot trace the adjusted score.
            given["R2Score"] = given["R2Score"] | {"num_regressors": 0}
        metrics = [getattr(keras.metrics, own)(**given[own], name=own) for own in given]
        return _problem(
            name, "sparse_categorical_crossentropy" if name == "labels" else "mse", metrics=metrics
        )
    kind, arguments = {"losses": scores.LOSSES, "losses across samples": scores.ACROSS_SAMPLES}[part][name]
    return _problem(kind, getattr(keras.losses, name)(**arguments))


def _found(model, history):
    found = {f"weight {place}": np.ravel(weight).tolist() for place, weight in enumerate(model.get_weights())}
    return found | {name: np.ravel(values).tolist() for name, values in history.history.items()}


def ours_and_keras(part, name, folder):
    """Rank 0 returns the weights and the history of both."""

    def arguments():
        model, x, y = _made(part, name)
        validation = {"validation_data": (x, y)} if part == "metrics" else {}
        return model, {"x": x, "y": y, "batch_size": BATCH, "epochs": 2, "verbose": 0, **validation}

    model, given = arguments()
    with pytest.raises(hvdtrain.Stopped):
        hvdtrain.fit(model, **given, run_dir=folder, tensorboard=False, stop={"step": 1})
    model, given = arguments()
    ours = _found(model, hvdtrain.fit(model, **given, run_dir=folder, tensorboard=False))
    if hvdtrain.init().rank:
        return None
    model, given = arguments()
    with warnings.catch_warnings(action="ignore"):
        return ours, _found(model, model.fit(**given))
