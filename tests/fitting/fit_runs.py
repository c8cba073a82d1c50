"""Running the cases of `fit` on a pool of ranks. test_fit.py judges what they find."""

import inspect
import warnings
from contextlib import contextmanager
from functools import partial

import hvdtrain  # isort: skip
import keras
import numpy as np
import pytest
import tensorflow as tf

from hvdtrain.cluster.simulated_gpu import simulates_gpu
from hvdtrain.runs.folder import RunFolder
from tests.fitting import cases_across_samples, cases_of_one_process  # noqa: F401  (They add cases.)
from tests.fitting.fit_cases import CASES
from tests.helpers.leading import led

_SETTINGS = ("data", "shared_update")
_OURS_ALONE = ("for_keras", "stop_at", *_SETTINGS)
# Under XLA, plain Keras cannot run these, or draws other numbers in each process.
_NOT_FOR_XLA = {
    *("python_that_assigns_and_sets_the_rate", "tables_constants_and_a_plain_variable"),
    *("a_branch_that_calls_python_and_counts", "a_layer_that_mixes_and_a_loss_that_sorts"),
    *("random_arrays", "random_gan", "a_gradient_penalty"),
}


def made(name, folder):
    keras.utils.set_random_seed(3)
    model, arguments = CASES[name](*[folder][: len(inspect.signature(CASES[name]).parameters)])
    if simulates_gpu():
        arguments.pop("shared_update", None)
        if name in _NOT_FOR_XLA:
            model.jit_compile = False
    return model, {"epochs": 3, "shuffle": False, "verbose": 0} | arguments


def outcome(model, history):
    values = {name: np.array(values).tolist() for name, values in history.history.items()}
    weights = np.concatenate([np.ravel(weight) for weight in model.get_weights()]).tolist()
    return {"weights": weights, "history": values, "epochs": history.epoch}


@contextmanager
def reads_before_updates():
    """TensorFlow's dependency optimizer can let an update overtake a read of its weight.

    Keras then trains a critic with a linear loss to another result, in about one fit of twelve.
    """
    tf.config.optimizer.set_experimental_options({"dependency_optimization": False})
    try:
        yield
    finally:
        tf.config.optimizer.set_experimental_options({"dependency_optimization": True})


def by_keras(name, folder):
    model, arguments = made(name, folder)
    own = {key: value for key, value in arguments.items() if key not in _OURS_ALONE}
    with warnings.catch_warnings(action="ignore"), reads_before_updates():
        return outcome(model, model.fit(**own | arguments.get("for_keras", {})))


def by_us(name, folder, run, **settings):
    model, arguments = made(name, folder)
    own = {key: value for key, value in arguments.items() if key in _SETTINGS or key not in _OURS_ALONE}
    history = hvdtrain.fit(model, **own, run_dir=folder / run, tensorboard=False, **settings)
    return outcome(model, history)


def findings(name, folder, backend, is_stopped, is_repeated, is_led=False):
    """Of an unbroken fit, of one that was stopped in its second epoch, and of a call after its end.

    With `is_led`, rank 0 alone makes the call that resumes, or else one more that is unbroken.
    """
    cluster = hvdtrain.init("auto" if backend == "gloo" else backend)
    settings = {"backend": cluster.backend.name}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        warnings.simplefilter("ignore", DeprecationWarning)
        fits = {"unbroken": by_us(name, folder, "unbroken", **settings)}
        if is_stopped:
            stop = {"step": made(name, folder)[1].get("stop_at", 6)}
            with pytest.raises(hvdtrain.Stopped):
                by_us(name, folder, "stopped", stop=stop, **settings)
            resume = partial(by_us, name, folder, "stopped", **settings)
            fits["resumed"] = led(resume) if is_led else resume()
            assert [start.step for start in RunFolder(folder / "stopped").history()] == [0, stop["step"]]
        elif is_led:
            fits["led"] = led(by_us, name, folder, "led", **settings)
        if is_repeated:
            fits["again"] = by_us(name, folder, "stopped", **settings)
    found = {"fits": fits, "warnings": sorted({str(warning.message) for warning in caught})}
    if name != "a_py_dataset_that_draws" and cluster.rank == 0:
        found["keras"] = by_keras(name, folder)
    return found
